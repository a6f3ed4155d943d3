"""Examines the stage that turns text into ids."""

import difflib
from dataclasses import dataclass
from typing import Any

from tritok.check.findings import Finding
from tritok.check.known_errors import WHOLE
from tritok.check.server.client import Exchange, Reference, Report, Triton, failure, into, right_ids
from tritok.check.server.models import ModelConfig, Pipeline, beam_fields
from tritok.support.parsing import parse_boolean
from tritok.triton.probe import parse_json

# Vocabularies differ in how they cut digits and accents, and nearly all cut the last two characters into bytes.
TEXT = "At 6:45 the café has low tide 龘🦩"
_STOP_WORD = "ebb"
_WANTED = ("input_ids", "end_id", "pad_id", "stop_words_list")
# Below this likeness, the ids spell another text altogether.
_SAME_TEXT = 0.7


@dataclass(frozen=True)
class Outcome:
    # No request can pass this stage.
    is_broken: bool = False
    # What it made of TEXT.
    ids: tuple[int, ...] = ()


class PromptCheck:
    def __init__(
        self, triton: Triton, report: Report, pipeline: Pipeline, stage: ModelConfig, reference: Reference | None
    ) -> None:
        self._triton, self._report, self._pipeline = triton, report, pipeline
        self._stage, self._reference = stage, reference
        self._answer = Exchange("")

    def run(self, is_known_to_work: bool) -> Outcome:
        name = self._stage.name
        self._answer = answer = self._ask(TEXT)
        if answer.refused or (answer.error and is_known_to_work):
            self._report.skip(name, "its ids", f"it turned a direct request down: {answer.error}")
            return Outcome()
        self._report.looked_at(name, "an answer")
        if answer.error:
            self._report.add(failure(f"{name} fails a plain request", answer, self._reference))
            self._report.skip(name, "its ids", "it gave none")
            return Outcome(is_broken=True)
        self._report.looked_at(name, "types and shapes")
        # Each is reported, so this is no `all` that would stop at the first.
        well_formed = [self._check_form(tensor) for tensor in _WANTED]
        if not all(well_formed):
            self._report.skip(name, "the values of its ids", "their form is wrong")
            return Outcome(is_broken=not is_known_to_work)

        self._check_end_is_sent()
        if why_not := self._why_not_comparable():
            self._report.skip(name, "its ids, BOS and stop ids", why_not)
        elif self._reference and self._check_ids(self._reference):
            self._check_stop_ids(self._reference)
            self._check_stop_word(self._reference)
            self._check_written_tokens(self._reference)
        else:
            self._report.skip(name, "its BOS and stop ids", "it has another vocabulary")
        return Outcome(ids=tuple(self._data("input_ids")))

    def _ask(self, text: str) -> Exchange:
        values: dict[str, list[Any]] = {"text_input": [text], "max_tokens": [1], "stop_words": [_STOP_WORD]}
        takes, feeds = self._pipeline.takes, self._pipeline.feeds
        inputs = {takes[field]: value for field, value in values.items() if field in takes}
        if "BEAM_WIDTH" in self._stage.inputs and (beams := beam_fields(self._pipeline)):
            inputs["BEAM_WIDTH"] = [beams["beam_width"]]
        return self._triton.infer(self._stage, inputs, [feeds[name] for name in _WANTED if name in feeds])

    def _output(self, engine_input: str) -> dict[str, Any]:
        """Empty if the engine gets none from this stage."""
        output: dict[str, Any] = self._answer.responses[0].get(self._pipeline.feeds.get(engine_input, ""), {})
        return output

    def _data(self, engine_input: str) -> list[int]:
        return list(self._output(engine_input).get("data", ()))

    def _add(self, code: str, found: str, needed: str, fix: str, tensor: str, level: str = "error") -> None:
        output = self._output(tensor)
        received = f"no {tensor} for the engine"
        if output:
            received = f"{output['name']} {output['datatype']} {output['shape']}: {output['data'][:48]}"
        self._report.add(Finding(code, found, needed, fix, level, self._answer.sent, received))

    def _cure(self) -> str:
        if self._stage.is_ours:
            return "Write the repository again with `tritok init`, for the checkpoint that the engine was built from."
        return into(self._reference)

    def _check_form(self, tensor: str) -> bool:
        output, name = self._output(tensor), self._stage.name
        if not output.get("data"):
            if tensor == "input_ids":
                self._add("ids-missing", f"{name} gives no ids.", "the prompt's ids.", self._cure(), tensor)
            return tensor != "input_ids"
        kind, rank = "INT32", 2 + (tensor == "stop_words_list")
        if self._pipeline.engine and (declared := self._pipeline.engine.inputs.get(tensor)):
            kind, rank = declared.type, len(declared.dims)
        what = f"{name} gives {output['name']}"
        texts = [value for value in output["data"] if isinstance(value, str) and not value.lstrip("-").isdecimal()]
        if texts:
            needed = "the token's id, as an integer."
            if self._reference:
                needed = right_ids(self._reference)
            self._add("token-text-as-id", f"{what} as a token's text, {texts[0]!r}.", needed, self._cure(), tensor)
        elif output["datatype"] != kind or not all(type(value) is int for value in output["data"]):
            self._add("tensor-type", f"{what} as {output['datatype']}.", f"integers, as {kind}.", self._cure(), tensor)
        elif len(output["shape"]) != rank:
            needed = f"{rank}-D, with the batch axis first: ids as [1, length], and one id as [1, 1]."
            self._add("tensor-shape", f"{what} as {len(output['shape'])}-D.", needed, self._cure(), tensor)
        else:
            return True
        return False

    def _why_not_comparable(self) -> str:
        settings = self._pipeline.settings
        if self._reference is None:
            return "there is no checkpoint to compare with. Pass --model"
        if settings.get("plugin"):
            return "a plugin may change each request"
        defaults = parse_json(settings.get("request_defaults", ""))
        if isinstance(defaults, dict) and (
            changing := defaults.keys() & {"add_special_tokens", "ignore_eos", "end_id"}
        ):
            return f"--request-defaults sets {min(changing)}"
        return ""

    def _check_end_is_sent(self) -> None:
        """The backend reads no tokenizer. Without an end id, it writes on to the limit."""
        front = self._pipeline.front
        if front is None or not self._pipeline.is_wired or self._data("end_id"):
            return
        if "end_id" in front.inputs and front.inputs["end_id"].required:
            return
        needed = "an end id in every request to the engine."
        if self._reference:
            needed = f"the end id, that of {self._reference.describe(self._reference.checkpoint.ids.end.value)}."
        fix = self._cure()
        if "end_id" not in self._pipeline.feeds:
            fix = f"Send end_id in every request, or map preprocessing's OUT_END_ID to the engine's end_id. Or: {WHOLE}"
        found = f"In {front.name}, no end id reaches the engine unless the client sends one, so replies do not end."
        self._add("end-id", found, needed, fix, "end_id")

    def _check_ids(self, reference: Reference) -> bool:
        """False if the stage has another vocabulary."""
        name, tokenizer = self._stage.name, reference.checkpoint.tokenizer
        self._report.looked_at(name, "ids and BOS")
        prefix, body, suffix = list(tokenizer.prefix), reference.encode(TEXT), list(tokenizer.suffix)
        leaves_off = parse_boolean(self._stage.parameters.get("add_special_tokens", "")) is False
        got, right = self._data("input_ids"), [*prefix, *body, *suffix]
        if got == right or (got == body and leaves_off and self._pipeline.is_ours):
            return True
        needed, leading = f"{right}, as {reference.name} has it.", _count_leading(got, prefix)
        if got[leading:] in (body, body + suffix) and leading != len(prefix):
            bos = reference.describe(prefix[0])
            if leading > len(prefix):
                self._add("bos-doubled", f"{name} doubles the BOS, {bos}.", needed, self._cure(), "input_ids")
                return True
            fix = self._cure()
            if leaves_off:
                fix = f"Set add_special_tokens to true in {name}/config.pbtxt."
            self._add("bos-missing", f"{name} leaves out the BOS, {bos}.", needed, fix, "input_ids")
            return True
        spelt = reference.decode(got).strip()
        if difflib.SequenceMatcher(None, spelt.lower(), TEXT.lower()).ratio() >= _SAME_TEXT:
            self._add("ids-differ", f"{name} gives other ids than the checkpoint.", needed, self._cure(), "input_ids")
            return True
        found = f"{name} has another model's tokenizer: to {reference.name}, its ids say {spelt!r}."
        fix = f"Set tokenizer_dir to {reference.name} in both stages. {self._cure()}"
        self._add("wrong-tokenizer", found, needed, fix, "input_ids")
        return False

    def _stop_words(self) -> list[list[int]]:
        """The first row holds all their ids, and the second where each word ends."""
        data = self._data("stop_words_list")
        ids, ends = data[: len(data) // 2], [end for end in data[len(data) // 2 :] if end > 0]
        return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _check_stop_ids(self, reference: Reference) -> None:
        name, checkpoint = self._stage.name, reference.checkpoint
        if not self._data("end_id"):
            self._report.skip(name, "its stop ids", "it gives no end id")
            return
        self._report.looked_at(name, "end and stop ids")
        end, right = self._data("end_id")[0], checkpoint.ids.end.value
        stops = {end, *(word[0] for word in self._stop_words() if len(word) == 1)}
        has_turns = bool(checkpoint.template or checkpoint.layout)
        missing = [token for token in checkpoint.stop_ids if token not in stops]
        if end not in checkpoint.stop_ids or (has_turns and right in missing):
            what = "texts"
            if has_turns:
                what = "turns"
            found = f"In {name}, the end id is {end}, but this model's {what} end with {reference.describe(right)}."
            self._add("end-id", found, f"{right}, from {checkpoint.ids.end.source}.", self._cure(), "end_id")
            missing = [token for token in missing if token != right]
        if missing:
            fix = self._cure()
            if "stop_words_list" not in self._pipeline.feeds:
                fix = f"Map preprocessing's STOP_WORDS_IDS to the engine's stop_words_list. Then: {fix}"
            found = f"With {name}, replies run on past {' and '.join(map(reference.describe, missing))}."
            needed = f"each of {checkpoint.stop_ids}, as the end id or as a stop word."
            self._add("stop-ids-missing", found, needed, fix, "stop_words_list")

    def _check_stop_word(self, reference: Reference) -> None:
        if "stop_words" not in self._pipeline.takes or "stop_words_list" not in self._pipeline.feeds:
            return
        self._report.looked_at(self._stage.name, "a stop word's ids")
        if not any(reference.decode(word, skip_special=False).strip() == _STOP_WORD for word in self._stop_words()):
            found = f"{self._stage.name} turns the stop word {_STOP_WORD!r} into ids that no reply has, or into none."
            needed = f"its own ids, {reference.encode(_STOP_WORD)}, without a BOS."
            self._add("stop-words-ignored", found, needed, self._cure(), "stop_words_list")

    def _check_written_tokens(self, reference: Reference) -> None:
        """A client that applies the chat template itself sends the BOS and the turns' ends as text."""
        name, checkpoint = self._stage.name, reference.checkpoint
        prefix, end = list(checkpoint.tokenizer.prefix), checkpoint.ids.end.value
        bos = reference.decode(prefix, skip_special=False)
        text = f"{bos}Hi{reference.decode([end], skip_special=False)}"
        was_doubled = _count_leading(self._data("input_ids"), prefix) > len(prefix)
        self._answer = self._ask(text)
        if self._answer.error:
            self._report.skip(name, "special tokens in a text", f"it answered: {self._answer.error}")
            return
        self._report.looked_at(name, "special tokens in a text")
        got, right = self._data("input_ids"), reference.encode(text)
        if _count_leading(got, prefix) > len(prefix) and not was_doubled:
            template = checkpoint.template
            level = "warning"
            if template and (bos in template.text() or "bos_token" in template.text()):
                level = "error"
            found = (
                f"{name} doubles the BOS, {reference.describe(prefix[0])}, in a prompt that has it, as a chat's does."
            )
            self._add("bos-doubled", found, f"one BOS: {right}.", self._cure(), "input_ids", level)
        if end in right and end not in got:
            found = f"{name} spells out {reference.describe(end)}, in place of giving its id."
            self._add("ids-differ", found, f"{right}, as {reference.name} has it.", self._cure(), "input_ids")


def _count_leading(ids: list[int], prefix: list[int]) -> int:
    return next((place for place, token in enumerate(ids) if token not in prefix), len(ids))
