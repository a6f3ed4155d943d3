"""One reply's ids -> text. A whole reply is one `feed` and `finish`, so there is no second code path."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass

from tritok.checkpoint.tokenizer.token_bytes import Detokenizer
from tritok.formats.calls import ToolCall
from tritok.postprocessing import reasoning
from tritok.postprocessing.decoder import make_decoder
from tritok.postprocessing.holdback import Scanner
from tritok.postprocessing.tool_calls import ToolCallParser
from tritok.prompt import ReplyPlan


@dataclass(slots=True)
class Delta:
    """What is new in a reply. The last one has a `finish_reason`, and the counts and calls."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str = ""
    # OpenAI's list of calls, as JSON; empty for none.
    tool_calls: str = ""
    num_input_tokens: int = 0
    num_output_tokens: int = 0

    def join(self, later: Delta) -> Delta:
        """One delta that says what this and `later` do. It reuses `later`."""
        later.text, later.reasoning = self.text + later.text, self.reasoning + later.reasoning
        return later


class Reader:
    def __init__(self, vocabulary: Detokenizer, plan: ReplyPlan) -> None:
        self._plan = plan
        self._stops = Scanner(plan.stop_strings) if plan.stop_strings else None
        self._reasoning = reasoning.ReasoningParser(plan.reasoning) if plan.reasoning else None
        self._tools = ToolCallParser(plan) if plan.tool_parser or plan.forced_call else None
        keep = [reasoning.OPEN, reasoning.CLOSE] if self._reasoning else []
        keep += self._tools.markers if self._tools else ()
        self._decoder = make_decoder(vocabulary, plan.skip_special_tokens, plan.continues_text, keep)
        self._preamble = plan.preamble
        self._count = 0
        self._ended_by = ""

    @property
    def ended(self) -> bool:
        """Whether the reply has all its text. Further ids are ignored; call `finish`."""
        return bool(self._ended_by)

    def feed(self, ids: Iterable[int]) -> Delta:
        """Ids count one by one, so those after a stop are no part of the usage. Nor is a stop id."""
        plan, pieces = self._plan, []
        for token in ids:
            if self._ended_by:
                break
            if token < 0:
                continue
            if token in plan.stop_ids and (self._count or token != plan.opening_id):
                self._ended_by = "id"
                break
            self._count += 1
            pieces.append(self._filter(self._decoder.feed(token)))
            if self._count >= plan.max_tokens and not self._ended_by:
                self._ended_by = "length"
        return self._parse("".join(pieces))

    def finish(self) -> Delta:
        """Flushes each stage in turn. ToolCall it once, however the reply ended."""
        text = ""
        if self._ended_by != "string":
            text = self._filter(self._decoder.finish())
            text += self._stops.finish() if self._stops else ""
        delta = self._parse(text, final=True)
        delta.finish_reason = "length" if self._ended_by == "length" else "stop"
        if self._tools:
            text, calls = self._tools.finish(cut=self._ended_by == "length")
            delta.text += text
            if calls:
                delta.tool_calls = _as_openai(calls)
                delta.finish_reason = "length" if self._ended_by == "length" else "tool_calls"
        delta.num_input_tokens, delta.num_output_tokens = self._plan.num_input_tokens, self._count
        return delta

    def _filter(self, text: str) -> str:
        if not (self._stops and text):
            return text
        text, stop, _ = self._stops.feed(text)
        if stop:
            self._ended_by = "string"
        return text + stop if self._plan.include_stop_string else text

    def _parse(self, text: str, final: bool = False) -> Delta:
        thought = ""
        if self._reasoning:
            thought, text = self._reasoning.feed(text)
            if final:
                last_thought, last_text = self._reasoning.finish()
                thought, text = thought + last_thought, text + last_text
        if self._tools:
            text = self._tools.feed(text)
        if self._preamble:
            text, self._preamble = self._preamble + text, ""
        return Delta(text, thought)


def whole_reply(vocabulary: Detokenizer, plan: ReplyPlan, ids: Iterable[int]) -> Delta:
    reply = Reader(vocabulary, plan)
    return reply.feed(ids).join(reply.finish())


def _as_openai(calls: list[ToolCall]) -> str:
    def call_id() -> str:
        """Mistral's templates insist on nine letters and digits."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    entries = [{"id": call_id(), "type": "function", "function": call._asdict()} for call in calls]
    return json.dumps(entries, ensure_ascii=False)
