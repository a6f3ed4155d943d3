"""Examines the stage that turns ids into text, and whether a stream's pieces add up to the whole."""

from collections.abc import Sequence
from typing import Any

from tritok.check.findings import Finding
from tritok.check.known_errors import WHOLE
from tritok.check.server.client import Exchange, Triton
from tritok.check.server.models import ModelConfig, Pipeline
from tritok.check.server.prompts import TEXT
from tritok.check.server.report import Reference, Report, failure, into

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Enough for the last words of TEXT, and its two long characters.
_STREAMED_IDS = 10
# What any vocabulary can spell.
_PLAIN_WORDS = "low tide"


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
