"""Examines a server's replies: the stage that turns ids into text, whole replies, and streams."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritok.check.findings import Finding
from tritok.check.known_errors import WHOLE
from tritok.check.server.client import Exchange, Reference, Report, Triton, failure, into
from tritok.check.server.models import ModelConfig, Pipeline, beam_fields
from tritok.check.server.prompts import TEXT
from tritok.contract.messages import Generate, as_parameters
from tritok.contract.releases import DISPUTED_NAMES, Version

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Enough for the last words of TEXT, and its two long characters.
_STREAMED_IDS = 10
# What any vocabulary can spell.
_PLAIN_WORDS = "low tide"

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


def check_decoding(
    triton: Triton,
    report: Report,
    stage: ModelConfig,
    ids: Sequence[int],
    reference: Reference | None,
    is_known_to_work: bool,
) -> bool:
    """`ids` are those of TEXT, or none. False if no reply can pass this stage."""
    answer = _decode(triton, stage, ids or [0])
    if answer.error and is_known_to_work:
        report.skip(stage.name, "its text", f"it turned a direct request down: {answer.error}")
        return True
    report.looked_at(stage.name, "an answer")
    if answer.error:
        report.add(failure(f"{stage.name} fails a plain request", answer, reference))
        return False
    if not ids:
        report.skip(stage.name, "its text", "there are no right ids to send it. Pass --model")
    elif stage.is_ours and stage.parameters.get("plugin"):
        report.skip(stage.name, "its text", "a plugin may change each reply")
    else:
        report.looked_at(stage.name, "text")
        right, whose = _PLAIN_WORDS, "preprocessing's"
        if reference:
            right, whose = reference.decode(list(ids)).strip(), f"that of {reference.name}"
        if right not in _text(answer):
            found = f"{stage.name} turns ids into the wrong text. Its tokenizer is not {whose}, or it decodes wrongly."
            fix = f"Set tokenizer_dir to one checkpoint in both stages. {into(reference)}"
            report.add(Finding("wrong-text", found, f"{TEXT!r}.", fix, sent=answer.sent, received=repr(_text(answer))))
    return True


def decodes_each_chunk(pipeline: Pipeline) -> bool:
    """Whether a stream's steps reach the last stage one by one, as in NVIDIA's ensemble and its BLS model."""
    if pipeline.front is None or not pipeline.streams:
        return False
    if "accumulate_tokens" in pipeline.front.parameters:
        return not pipeline.front.is_on("accumulate_tokens")
    return pipeline.is_wired


def check_chunks(
    triton: Triton, report: Report, pipeline: Pipeline, ids: Sequence[int], reference: Reference | None
) -> bool:
    """Plays a stream to the last stage, so the result does not depend on what the model writes. False if it cannot."""
    if pipeline.last is None or not ids:
        return False
    tail = list(ids[-_STREAMED_IDS:])
    answers = []
    for chunk in [tail, *([token] for token in tail)]:
        answers.append(_decode(triton, pipeline.last, chunk))
        if answers[-1].error:
            return False
    whole, *pieces = map(_text, answers)
    sent = f"{pipeline.last.name}/infer, with one id in each request, as a stream has them: {tail}"
    return compare_stream(report, pipeline, pieces, whole, sent, reference)


def compare_stream(
    report: Report, pipeline: Pipeline, pieces: list[str], whole: str, sent: str, reference: Reference | None
) -> bool:
    """False if the two are different replies, so that nothing follows from them."""
    assert pipeline.front
    name, joined = pipeline.front.name, "".join(pieces)
    # Some models send the whole text so far in each event.
    if whole.strip() in (joined.strip(), pieces[-1].strip()):
        return True
    faults = []
    if _plain(joined).replace(" ", "") != _plain(whole).replace(" ", ""):
        return False
    if _wide(joined) != _wide(whole):
        found = f"Streams of {name} break each character that spans tokens."
        fix = f"A stage that sees one chunk at a time cannot hold half a character back. {WHOLE}"
        faults.append(("stream-breaks-characters", found, fix))
    if _plain(joined).strip().count(" ") < _plain(whole).strip().count(" "):
        faults.append(("stream-loses-spaces", f"Streams of {name} lose the spaces between words.", into(reference)))
    # With our two stages in NVIDIA's ensemble, this is a documented limit.
    level = "error"
    if pipeline.last and pipeline.last.is_ours and not pipeline.is_ours:
        level = "warning"
    for code, found, fix in faults:
        report.add(Finding(code, found, f"pieces that join to {whole!r}.", fix, level, sent, repr(pieces)))
    return bool(faults)


def _plain(text: str) -> str:
    return "".join(letter for letter in text if letter.isascii())


def _wide(text: str) -> str:
    return "".join(letter for letter in text if not letter.isascii() and letter != _BROKEN)


def has_long_character(text: str) -> bool:
    """Whether it has one that vocabularies cut into bytes."""
    return any(ord(letter) > 0xFFFF for letter in text)


def _decode(triton: Triton, stage: ModelConfig, ids: Sequence[int]) -> Exchange:
    values: dict[str, list[Any]] = {"TOKENS_BATCH": list(ids)}
    if "SEQUENCE_LENGTH" in stage.inputs:
        values["SEQUENCE_LENGTH"] = [len(ids)]
    return triton.infer(stage, values, ["OUTPUT"])


def _text(answer: Exchange) -> str:
    return "".join(map(str, answer.responses[0].get("OUTPUT", {}).get("data", ())))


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
