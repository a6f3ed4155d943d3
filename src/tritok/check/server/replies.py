"""Examines whole requests, as a client sends them: streams, stop words and seeds."""

import re
from dataclasses import dataclass
from typing import Any

from tritok.check.findings import Finding
from tritok.check.known_errors import WHOLE
from tritok.check.server.client import Exchange, Triton
from tritok.check.server.decoding import compare_stream, has_long_character
from tritok.check.server.models import ModelConfig, Pipeline, beam_fields
from tritok.check.server.report import Reference, Report
from tritok.contract.messages import Generate, as_parameters
from tritok.contract.releases import DISPUTED_NAMES, Version

# A model that goes on from here writes words, and a character of several tokens.
_PROMPT = "Count: one 🦩 two 🦩 three 🦩 four"
_TOKENS = 24
_ENGINE_SEEDS = {"seed", "random_seed"}
_SAMPLED = {"top_k": 50, "top_p": 1.0, "temperature": 1.5, "max_tokens": 12}
# Once the engine is known to answer, a request is given this many times as long.
_PATIENCE = 3
# Each field's names on NVIDIA's ensembles, and on its model for the LLM API.
_SPELLINGS = {
    "seed": ("seed", "random_seed", "sampling_param_seed"),
    "stream": ("stream", "streaming"),
    "stop_words": ("stop_words", "sampling_param_stop"),
    "exclude_input_in_output": ("exclude_input_in_output", "sampling_param_exclude_input_from_output"),
}


class _NoReplyError(Exception):
    """A request after the first has failed, so its subject was not examined."""

    def __init__(self, answer: Exchange) -> None:
        self.answer = answer


@dataclass(frozen=True)
class _Reply:
    sent: str
    pieces: list[str]
    # Without the prompt.
    text: str


class ReplyCheck:
    def __init__(
        self, triton: Triton, report: Report, pipeline: Pipeline, front: ModelConfig, reference: Reference | None
    ) -> None:
        self._triton, self._report, self._pipeline = triton, report, pipeline
        self._front, self._reference = front, reference

    def can_bound_replies(self) -> bool:
        return bool(self._spelling("max_tokens"))

    def first_request(self) -> Exchange:
        return self._send({"max_tokens": 2}, patience=1)

    def first_request_again(self) -> Exchange:
        return self._send({"max_tokens": 2}, _PATIENCE)

    def run(self, streams_are_examined: bool, engine_version: Version | None) -> Exchange | None:
        """Returns the first request that fails, if one does."""
        name = self._front.name
        if beam_fields(self._pipeline):
            self._report.skip(name, "streams, stop words and seeds", "its engine takes only beam searches")
            return None
        subjects = ["streams", "stop words", "seeds"]
        try:
            whole = self._reply()
            can_stream = self._pipeline.streams and self._spelling("stream")
            if can_stream and not streams_are_examined:
                self._check_stream(whole)
            elif not can_stream and not self._pipeline.is_ours:
                self._report.skip(name, "streams", "it does not stream")
            subjects.remove("streams")
            if self._pipeline.settings.get("plugin"):
                self._report.skip(name, "stop words and seeds", "a plugin may change each request and reply")
                return None
            self._check_stop_word(whole)
            subjects.remove("stop words")
            self._check_seed(whole, engine_version)
        except _NoReplyError as error:
            self._report.skip(name, ", ".join(subjects), f"a request got: {error.answer.error}")
            return error.answer
        return None

    def _spelling(self, field: str) -> str:
        """Empty if the model has no such input."""
        names = _SPELLINGS.get(field, (field, f"sampling_param_{field}"))
        return next((name for name in names if name in self._front.inputs), "")

    def _send(self, fields: dict[str, Any], patience: float) -> Exchange:
        plain: dict[str, Any] = {"text_input": _PROMPT, "max_tokens": _TOKENS, "top_k": 1}
        plain |= {"exclude_input_in_output": True, **beam_fields(self._pipeline)}
        if self._pipeline.settings.get("request_defaults"):
            plain |= {"stream": False, "min_tokens": 0}
        body = {self._spelling(name): value for name, value in (plain | fields).items() if self._spelling(name)}
        if self._pipeline.settings or self._front.is_ours:
            body |= as_parameters(Generate())
        return self._triton.generate(self._front, body, self._pipeline.streams, patience)

    def _reply(self, **fields: Any) -> _Reply:
        answer = self._send(fields, _PATIENCE)
        if answer.error:
            raise _NoReplyError(answer)
        pieces = [_first(response.get("text_output", "")) for response in answer.responses]
        text, engine = "".join(pieces), self._pipeline.engine
        leaves_prompt_out = self._spelling("exclude_input_in_output") or (
            engine and engine.is_on("exclude_input_in_output")
        )
        if not leaves_prompt_out and not fields.get("stream") and _PROMPT in text:
            text = text.partition(_PROMPT)[2]
        return _Reply(answer.sent, pieces, text)

    def _check_stream(self, whole: _Reply) -> None:
        name, streamed = self._front.name, self._reply(stream=True)
        if not whole.text.strip():
            self._report.skip(name, "streams", "the reply was empty")
        elif not compare_stream(
            self._report, self._pipeline, streamed.pieces, whole.text, streamed.sent, self._reference
        ):
            self._report.skip(name, "streams", "two greedy replies differed, which a busy GPU can cause")
        else:
            self._report.looked_at(name, "streams")
            if not has_long_character(whole.text):
                self._report.skip(name, "characters that span tokens", "the reply had none")

    def _check_stop_word(self, whole: _Reply) -> None:
        name, word = self._front.name, _choose_stop_word(whole.text)
        if not self._spelling("stop_words"):
            self._report.skip(name, "stop words", "it takes none")
            return
        if not word:
            self._report.skip(name, "stop words", "the reply had no word to stop at")
            return
        bare = self._reply(stop_words=[word])
        if not _runs_past(bare.text, word):
            self._report.looked_at(name, "stop words")
            return
        # Inside a text, a word's first token has the space before it.
        spaced = self._reply(stop_words=[f" {word}"])
        self._report.looked_at(name, "stop words")
        needed = f"a reply that ends at {word!r}."
        if _runs_past(spaced.text, word):
            code, level, found = "stop-words-ignored", "error", f"In {name}, a stop word does not stop the reply."
            fix = f"tritok's `ensemble` matches them on text. {WHOLE}"
            if self._pipeline.is_wired and self._pipeline.first and "stop_words_list" not in self._pipeline.feeds:
                fix = f"Map preprocessing's STOP_WORDS_IDS to the engine's stop_words_list. Or: {WHOLE}"
        else:
            code, level = "stop-words-by-ids", "warning"
            found = f"In {name}, a stop word stops only as the same tokens: ' {word}' does, and '{word}' does not."
            fix = f"Send each word with and without a space before it. Or: {WHOLE}"
        self._report.add(Finding(code, found, needed, fix, level, bare.sent, repr(bare.text)))

    def _check_seed(self, greedy: _Reply, engine_version: Version | None) -> None:
        name = self._front.name
        if not self._spelling("seed"):
            self._check_seed_is_offered()
            return
        one, again, other = (self._reply(**_SAMPLED, seed=seed) for seed in (1, 1, 2))
        if one.text != again.text:
            # What else runs on a GPU can tip one choice, so a single difference is no proof.
            if other.text != self._reply(**_SAMPLED, seed=2).text:
                found = f"{name} ignores the seed: the same one gives different replies."
                self._seed_ignored(found, one, f"{one.text!r}, then {again.text!r}")
        elif one.text == other.text == self._reply(**_SAMPLED, seed=3).text:
            if not greedy.text.startswith(one.text.rstrip("\N{REPLACEMENT CHARACTER}")):
                found = f"{name} ignores the seed: it samples, and the seeds 1, 2 and 3 give the same reply."
                self._seed_ignored(found, one, repr(one.text))
            elif why := self._why_no_seed_arrives(engine_version):
                self._seed_ignored(f"{name} ignores the seed: {why}.", one, f"{one.text!r}, for the seeds 1, 2 and 3")
            else:
                self._report.skip(name, "seeds", "its replies are the same with and without sampling")
                return
        self._report.looked_at(name, "seeds")

    def _check_seed_is_offered(self) -> None:
        name, engine = self._front.name, self._pipeline.engine
        if not engine or not _ENGINE_SEEDS & engine.inputs.keys():
            self._report.skip(name, "seeds", "it takes none")
            return
        self._report.looked_at(name, "seeds")
        found = f"{name} has no input for a seed, so Triton accepts a request's seed and drops it."
        fix = f"Declare the input in {name}/config.pbtxt, and map it to the engine's. Or: {WHOLE}"
        needed = f"a seed that reaches {engine.name}."
        self._report.add(Finding("seed-ignored", found, needed, fix, "warning", f"{name}/config", "no such input"))

    def _why_no_seed_arrives(self, version: Version | None) -> str:
        """What the configs show, where the replies show nothing. Empty if they are sound."""
        engine = self._pipeline.engine
        if engine is None:
            return ""
        for step in self._front.steps:
            if step.model == engine.name and not _ENGINE_SEEDS & step.inputs.keys():
                return f"it maps none to {engine.name}"
        if version is None or engine.is_ours or version.release == DISPUTED_NAMES or version.is_preview:
            return ""
        read, unread = "seed", "random_seed"
        if version.release < DISPUTED_NAMES:
            read, unread = unread, read
        if unread in engine.inputs and read not in engine.inputs:
            return f"{engine.name} gets it as {unread}, which TensorRT-LLM {version} does not read"
        return ""

    def _seed_ignored(self, found: str, reply: _Reply, received: str) -> None:
        fix = (
            "The engine reads random_seed before 0.20 and seed from then on, and drops the other. Use the name of your "
            f"release in the configs of the engine and the ensemble. Or: {WHOLE}"
        )
        needed = "the same reply for one seed, and another for another."
        self._report.add(Finding("seed-ignored", found, needed, fix, sent=reply.sent, received=received))


def _first(value: object) -> str:
    """Several beams or sequences come as a list."""
    if isinstance(value, list):
        return "".join(map(str, value[:1]))
    return str(value)


def _choose_stop_word(text: str) -> str:
    """A word between spaces that the text has nowhere before, and runs on from."""
    for match in re.finditer(r"(?<= )[A-Za-z]{2,}(?= )", text):
        if text.index(match[0]) == match.start() and _runs_past(text, match[0]):
            return match[0]
    return ""


def _runs_past(text: str, word: str) -> bool:
    return bool(text.partition(word)[2].strip())
