"""One reply's ids -> text. A whole reply is one `feed` and `finish`, so there is no second code path."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from tritok.checkpoint.tokenizer.token_bytes import Detokenizer
from tritok.contract.prompt import ReplyPlan
from tritok.formats.cursor import End
from tritok.formats.parser import ReplyParser
from tritok.formats.stop_strings import StopStrings
from tritok.plugins import Plugin, ReplyFilter
from tritok.postprocessing.call_stream import CallPart, CallStream
from tritok.postprocessing.reasoning import ReasoningTokens
from tritok.postprocessing.tokens import Score, ScoredToken, ScoredTokens, make_decoder

# Each closing costs a request to the engine. A model that opens yet another block has its reply ended.
_MOST_CLOSINGS = 3


@dataclass(slots=True)
class Delta:
    """What is new in a reply. The last one has the finish reason, the calls and the counts."""

    text: str = ""
    reasoning: str = ""
    # `stop`, `length` or `tool_calls`; empty until the end.
    finish_reason: str = ""
    # In OpenAI's shape, where the arguments are JSON in a string.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    num_input_tokens: int = 0
    num_output_tokens: int = 0
    # Of the output tokens, those between the markers of reasoning.
    num_reasoning_tokens: int = 0
    # The rest are for tritok's own servers.
    call_parts: Sequence[CallPart] = field(default=(), compare=False, repr=False)
    logprobs: Sequence[ScoredToken] = field(default=(), compare=False, repr=False)
    stop_string: str = field(default="", compare=False, repr=False)
    # With calls: how much of the whole text precedes the first. None where a filter may have changed that.
    text_before_calls: int | None = field(default=None, compare=False, repr=False)
    num_unread_calls: int = field(default=0, compare=False, repr=False)
    num_unexplained_tokens: int = field(default=0, compare=False, repr=False)
    # For `return_token_ids`. The prompt's are in a reply's first delta.
    token_ids: Sequence[int] = field(default=(), compare=False, repr=False)
    prompt_ids: Sequence[int] = field(default=(), compare=False, repr=False)

    def followed_by(self, later: Delta) -> Delta:
        """One delta that says what both do."""
        return joined([self, later])


def joined(deltas: Sequence[Delta]) -> Delta:
    texts, thoughts = [], []
    call_parts: list[CallPart] = []
    logprobs: list[ScoredToken] = []
    token_ids: list[int] = []
    prompt_ids: Sequence[int] = ()
    for delta in deltas:
        texts.append(delta.text)
        thoughts.append(delta.reasoning)
        call_parts += delta.call_parts
        logprobs += delta.logprobs
        token_ids += delta.token_ids
        prompt_ids = prompt_ids or delta.prompt_ids
    last = deltas[-1]
    return Delta(
        text="".join(texts),
        reasoning="".join(thoughts),
        finish_reason=last.finish_reason,
        tool_calls=last.tool_calls,
        num_input_tokens=last.num_input_tokens,
        num_output_tokens=last.num_output_tokens,
        num_reasoning_tokens=last.num_reasoning_tokens,
        call_parts=call_parts,
        logprobs=logprobs,
        stop_string=last.stop_string,
        text_before_calls=last.text_before_calls,
        num_unread_calls=last.num_unread_calls,
        num_unexplained_tokens=last.num_unexplained_tokens,
        token_ids=token_ids,
        prompt_ids=prompt_ids,
    )


class _Ending(Enum):
    STOP_ID = auto()
    STOP_STRING = auto()
    LENGTH = auto()
    # The reasoning has been closed at its budget. Unless the reply is resumed, it ends for its length.
    BUDGET = auto()


class Reader:
    """Turns one reply's ids into text, reasoning and calls. `Processor.reader` makes one, and has an example.

    However the ids are split between calls of `feed`, the reply is the same.
    """

    def __init__(self, vocabulary: Detokenizer, plan: ReplyPlan, filters: Sequence[Plugin] = ()) -> None:
        self._plan = plan
        self._stops = StopStrings(plan) if plan.stop_strings else None
        self._answer_filter = ReplyFilter(filters, "answer")
        self._answer_filter.begin()
        self._parser: ReplyParser | None = None
        self._reasoning: ReasoningTokens | None = None
        markers: Sequence[str] = ()
        if plan.format:
            self._parser = ReplyParser(plan, self._stops, ReplyFilter(filters, "reasoning"))
            markers = self._parser.format.tokens
            if plan.reasoning_start:
                self._reasoning = ReasoningTokens(self._parser)
        self._decoder = make_decoder(vocabulary, plan.skip_special_tokens, plan.continues_text, markers)
        self._calls = CallStream(plan, filters)
        self._scored = ScoredTokens(vocabulary)
        self._preamble = plan.preamble
        self._count = 0
        self._ids: list[int] = []
        # For `return_token_ids`: the position at which each id ends, and how many have been given out.
        self._id_ends: list[int] = []
        self._ids_given = 0
        self._prompt_ids = plan.prompt_ids
        # The position at which each forced closing of the reasoning ends.
        self._closings: list[int] = []
        # The length of the decoded text, and the end of it that has not been parsed yet.
        self._length = 0
        self._unread: list[str] = []
        self._ending: _Ending | None = None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._last = Delta()

    @property
    def ended(self) -> bool:
        """Whether a stop id, a stop string, the token limit or the budget has been reached. Further ids are ignored."""
        return self._ending is not None

    @property
    def is_at_budget(self) -> bool:
        """Whether it has ended only because it closed the reasoning, so that `resume` can go on with the answer."""
        return self._ending is _Ending.BUDGET

    @property
    def ids(self) -> list[int]:
        """The ids that have been counted, with any that closed the reasoning."""
        return self._ids[: self._count]

    @property
    def reasoning_count(self) -> int:
        return self._reasoning.count() if self._reasoning else 0

    @property
    def count(self) -> int:
        """The reply's tokens so far."""
        return self._count

    @property
    def reply(self) -> Delta:
        """All the deltas so far as one. After `finish`, that is the whole reply."""
        whole = replace(self._last, text="".join(self._texts), reasoning="".join(self._thoughts))
        if self._plan.returns_ids:
            whole.token_ids, whole.prompt_ids = self._ids[: self._ids_given], self._plan.prompt_ids
        return whole

    def resume(self) -> None:
        """Takes ids again after the budget. They must follow on from `ids`."""
        if self.is_at_budget:
            self._ending = None

    def score_prompt(self, ids: Sequence[int], scores: Sequence[Score]) -> None:
        """Call it before the first `feed`."""
        self._scored.add_prompt(ids, scores, self._plan.skip_special_tokens)

    def feed(self, ids: Iterable[int], scores: Sequence[Score] = ()) -> Delta:
        """Takes the next ids, as a list or as one row of an array, and gives the text that is now certain.

        A stop id, and whatever follows a stop, is not counted. Among the first `min_tokens` tokens, a stop id is a
        token like any other. Negative ids are padding.
        """
        if hasattr(ids, "reshape"):
            ids = _row_of(ids)
        if self._ending:
            return Delta()
        plan, count = self._plan, self._count
        has_budget = plan.reasoning_budget is not None
        if has_budget and self._close_if_spent():
            ids = ()
        for place, token in enumerate(ids):
            if self._count >= plan.min_tokens and (token in plan.stop_ids or self._stops_answer(token)):
                self._ending = _Ending.STOP_ID
                if scores and plan.scores_prompt:
                    self._scored.add(token, "", scores[place])
                break
            if token < 0:
                continue
            if self._reasoning:
                self._reasoning.starts.append(self._length)
            self._add(token, scores[place] if scores else None)
            if self._ending or (has_budget and self._close_if_spent()):
                break
        if self._count == count:
            return Delta()
        delta = self._read(self._take_unread())
        delta.text = self._answer_filter.feed(delta.text)
        if plan.logprobs:
            self._scored.release(self._certain_length())
        return self._recorded(delta)

    def finish(self, *, cut: bool | None = None) -> Delta:
        """Gives what was held back, the finish reason and the calls. Call it at the end, however the reply ended.

        `cut` says that the engine ended the reply for its length, which it may do before `max_tokens`. False says
        that the model ended it, for an engine that does not pass the stop id on.
        """
        if self._last.finish_reason:
            return Delta()
        if self.is_at_budget or (cut and not self._ending):
            self._ending = _Ending.LENGTH
        delta = Delta()
        if self._ending is not _Ending.STOP_STRING:
            tail = self._decoder.finish()
            self._length += len(tail)
            self._scored.add_tail(tail)
            delta = self._read(tail, self._end(cut))
        cut_at = None
        if self._stops:
            delta.text += self._stops.finish()
            delta.stop_string = self._stops.found
            if self._stops.found:
                cut_at = self._stops.released
        self._scored.finish(cut_at)
        delta.text = self._answer_filter.finish(delta.text)
        delta.tool_calls = self._calls.whole_calls
        delta.num_input_tokens, delta.num_output_tokens = self._plan.num_input_tokens, self._count
        delta.num_reasoning_tokens = self.reasoning_count
        if parser := self._parser:
            delta.num_unread_calls, delta.num_unexplained_tokens = parser.unread_calls, parser.unexplained_tokens
            if delta.tool_calls and not self._answer_filter.plugins:
                delta.text_before_calls = len(self._plan.preamble) + parser.answer_before_calls

        delta.finish_reason = "stop"
        if self._ending is _Ending.LENGTH:
            delta.finish_reason = "length"
        elif delta.tool_calls:
            delta.finish_reason = "tool_calls"
        self._ending = self._ending or _Ending.STOP_ID
        self._last = delta
        return self._recorded(delta)

    def _add(self, token: int, score: Score | None) -> None:
        self._count += 1
        self._ids.append(token)
        decoded = self._decoder.feed(token)
        self._unread.append(decoded)
        self._length += len(decoded)
        if self._stops:
            self._stops.add_token(self._length)
            self._id_ends.append(self._length)
        if score:
            self._scored.add(token, decoded, score)
        if self._count >= self._plan.max_tokens:
            self._ending = _Ending.LENGTH

    def _close_if_spent(self) -> bool:
        """Writes the closing marker for the model, if its reasoning has reached the budget. That ends the feeding."""
        plan, budget = self._plan, self._plan.reasoning_budget
        if not self._reasoning or not self._parser or budget is None or self._count < budget:
            return False
        # The parser takes a marker for whole only once more text has come.
        if self._closings and self._closings[-1] == self._length:
            return False
        self._parser.add(self._take_unread())
        if self._stops and self._stops.found:
            return False
        if not self._reasoning.must_close(budget, self._length, self._decoder.is_mid_character()):
            return False
        if len(self._closings) == _MOST_CLOSINGS:
            self._ending = _Ending.LENGTH
            return True
        self._ending = _Ending.BUDGET
        for token in plan.reasoning_closers[bool(self._closings)][: plan.max_tokens - self._count]:
            # No other token could have come in its place.
            self._add(token, Score(0.0, [(token, 0.0)][: plan.top_logprobs]) if plan.logprobs else None)
        self._closings.append(self._length)
        return True

    def _stops_answer(self, token: int) -> bool:
        """Whether `token` is a stop string, and comes outside reasoning and calls."""
        if token not in self._plan.answer_stop_ids or not self._parser:
            return False
        self._parser.add(self._take_unread())
        return self._parser.in_answer

    def _take_unread(self) -> str:
        text = "".join(self._unread)
        self._unread.clear()
        return text

    def _read(self, text: str, end: End | None = None) -> Delta:
        """Splits decoded text into the reply's parts, and cuts the answer at a stop string. `end` marks the last."""
        delta = Delta(text)
        if parser := self._parser:
            delta.reasoning, delta.text, pieces = parser.finish(end, text) if end else parser.feed(text)
            if self._plan.tool_names:
                delta.call_parts = self._calls.feed(pieces, parser.sure_calls, may_draft=parser.is_sure and not end)
            if parser.has_ended and self._plan.stop_ids:
                self._ending = _Ending.STOP_ID
        elif self._stops:
            delta.text = self._stops.feed(text, self._length)
        if self._stops and self._stops.found:
            self._ending, self._count = _Ending.STOP_STRING, self._stops.token_count
        return delta

    def _certain_length(self) -> int:
        """How much of the decoded text no stop string can cut off any more."""
        if not self._stops or (self._parser and self._parser.in_reasoning):
            return self._length
        return self._stops.released

    def _end(self, cut: bool | None) -> End:
        if self._ending is _Ending.LENGTH:
            return End.CUT
        if self._ending is _Ending.STOP_ID or cut is False:
            return End.DONE
        return End.UNKNOWN

    def _recorded(self, delta: Delta) -> Delta:
        """Adds a delta to the reply. The first also gets the plan's preamble."""
        delta.text = self._preamble + delta.text
        self._preamble = ""
        if self._plan.logprobs:
            delta.logprobs = self._scored.take()
        if self._plan.returns_ids:
            delta.token_ids = self._take_certain_ids()
            delta.prompt_ids, self._prompt_ids = self._prompt_ids, ()
        self._texts.append(delta.text)
        self._thoughts.append(delta.reasoning)
        return delta

    def _take_certain_ids(self) -> list[int]:
        """The new ids that no stop string can take out of the count any more."""
        certain = self._count
        if self._stops and not self._last.finish_reason:
            certain = min(certain, bisect_right(self._id_ends, self._certain_length()))
        new = self._ids[self._ids_given : certain]
        self._ids_given += len(new)
        return new


class Postprocessor:
    """Makes readers. It keeps only each token's bytes, so a process that never encodes can drop the tokenizer."""

    def __init__(self, vocabulary: Detokenizer, plugins: Sequence[Plugin] = ()) -> None:
        self.vocabulary = vocabulary
        self.filters = [plugin for plugin in plugins if plugin.defines("reply_filter")]

    def reader(self, plan: ReplyPlan) -> Reader:
        return Reader(self.vocabulary, plan, self.filters)


def whole_reply(vocabulary: Detokenizer, plan: ReplyPlan, ids: Iterable[int], filters: Sequence[Plugin] = ()) -> Delta:
    reader = Reader(vocabulary, plan, filters)
    reader.feed(ids)
    reader.finish(cut=False)
    return reader.reply


def _row_of(array: Any) -> list[int]:
    """The ids in a numpy array or a torch tensor."""
    if any(size != 1 for size in array.shape[:-1]):
        raise ValueError(f"The ids have the shape {tuple(array.shape)}. A reader takes one reply, so feed it one row.")
    return list(array.reshape(-1).tolist())
