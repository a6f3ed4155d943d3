"""Logits processors for what transformers lacks: penalties, guides, and the model's own log-probabilities."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tritok.checkpoint.tokenizer.control_mask import any_of
from tritok.engines.job import Array, Job
from tritok.errors import RequestError, one_line

# A guide that allows more first tokens than this starts with free text.
_MOST_OPENINGS = 512

Shape = dict[str, Any]

# Free white space lets a small model fill its whole budget with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _bad_guide(why: str) -> RequestError:
    return RequestError(f"guided_decoding_guide {why}", fields=["guided_decoding_guide"])


class Bias:
    def __init__(self, bias: Any) -> None:
        self._bias = torch.tensor(bias)

    def __call__(self, _: Any, scores: Any) -> Any:
        return scores + self._bias.to(scores.device)


class Penalties:
    """Presence and frequency penalties, over the tokens generated so far."""

    def __init__(self, start: int, presence: float, frequency: float) -> None:
        self._start, self._presence, self._frequency = start, presence, frequency

    def __call__(self, ids: Any, scores: Any) -> Any:
        new = ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add(1, new, torch.ones_like(new, dtype=scores.dtype))
        return scores - counts * self._frequency - (counts > 0) * self._presence


class MinTokens:
    """Bans the ids that end a reply until the sequence, with its prompt, has `length` tokens."""

    def __init__(self, length: int, ids: list[int]) -> None:
        self._length, self._ids = length, torch.tensor(ids, dtype=torch.long)

    def __call__(self, ids: Any, scores: Any) -> Any:
        if ids.shape[1] >= self._length:
            return scores
        return scores.index_fill(1, self._ids.to(scores.device), -torch.inf)


class GuideProcessor:
    """Masks the tokens that a grammar forbids next. It follows one sequence."""

    def __init__(self, matcher: Any, start: int, text_of: Callable[[int], str] | None) -> None:
        """`text_of` gives a token's text, where the grammar may offer both calls and an answer."""
        self._matcher = matcher
        self._start = self._seen = start
        self._text_of = text_of

    def __call__(self, ids: Any, scores: Any) -> Any:
        self._matcher.consume_tokens(ids[0, self._seen :].tolist())
        self._seen = ids.shape[1]
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            raise _bad_guide(f"cannot be followed: {one_line(self._matcher.get_error(), 200)}")
        allowed = np.unpackbits(bits, count=scores.shape[1], bitorder="little").astype(bool)
        if self._seen == self._start and not allowed[int(scores.argmax())]:
            allowed = self._only_the_answer(allowed)
        scores = scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)
        if scores.max() == -torch.inf:
            raise _bad_guide("allows only tokens that min_tokens or bad_words forbid.")
        return scores

    def _only_the_answer(self, allowed: Array) -> Array:
        """A model that would open with words means to answer. Its second choice is often a call, again and again."""
        tokens = np.flatnonzero(allowed).tolist()
        if self._text_of is None or len(tokens) > _MOST_OPENINGS:
            return allowed
        opens_json = np.zeros_like(allowed)
        opens_json[[token for token in tokens if self._text_of(token).startswith("{")]] = True
        return opens_json if opens_json.any() else allowed


class Guides:
    """Compiles guides with llguidance."""

    def __init__(self, folder: Path, vocab_size: int, trust_remote_code: bool) -> None:
        self._folder, self._vocab_size, self._trust = folder, vocab_size, trust_remote_code
        self._vocabularies: dict[int, tuple[Any, dict[str, int]]] = {}

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trust)

    def _vocabulary(self, end_id: int) -> tuple[Any, dict[str, int]]:
        """llguidance's vocabulary, and the tokens that it matches only by id."""
        from llguidance import hf

        if end_id not in self._vocabularies:
            vocabulary = hf.from_tokenizer(self._tokenizer, n_vocab=self._vocab_size, eos_token=end_id)
            added = {text: token for text, token in self._tokenizer.get_added_vocab().items() if token != end_id}
            special = {text: token for text, token in added.items() if vocabulary.is_special_token(token)}
            self._vocabularies = {end_id: (vocabulary, special)}
        return self._vocabularies[end_id]

    def processor(self, job: Job, start: int) -> GuideProcessor:
        if job.options["guided_decoding_guide_type"] == "structural_tag":
            return GuideProcessor(self.matcher(job), start, lambda token: self._tokenizer.decode([token]))
        return GuideProcessor(self.matcher(job), start, None)

    def matcher(self, job: Job) -> Any:
        from llguidance import LLMatcher, grammar_from

        kind, guide = job.options["guided_decoding_guide_type"], job.options.get("guided_decoding_guide", "")
        if job.beam_width > 1 or job.end_id < 0:
            raise _bad_guide("cannot be followed with beam_width or ignore_eos on the transformers backend.")
        try:
            vocabulary, special = self._vocabulary(job.end_id)
            if kind == "structural_tag":
                grammar = as_lark(guide, special)
            elif kind in ("json", "json_schema"):
                schema = guide if kind == "json_schema" else {"type": "object"}
                grammar = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
            else:
                grammar = grammar_from({"regex": "regex", "ebnf_grammar": "gbnf"}[kind], guide)  # type: ignore[arg-type, unused-ignore]
            matcher = LLMatcher(vocabulary, grammar, log_level=0)
        except Exception as error:
            raise _bad_guide(f"cannot be used: {one_line(str(error), 300)}") from None
        if matcher.is_error():
            raise _bad_guide(f"cannot be used: {one_line(matcher.get_error(), 300)}")
        return matcher


class Scores:
    """Collects them place by place."""

    def __init__(self, top_count: int) -> None:
        self._top_count = top_count
        self.total = 0.0
        self._values: list[float] = []
        self._top_ids: list[list[int]] = []
        self._top_values: list[list[float]] = []

    def add(self, logits: Any, tokens: Sequence[int]) -> None:
        """`logits` has a row for each token, from the place before it."""
        for row, token in zip(logits, tokens, strict=True):
            values = row.float().log_softmax(-1)
            self._values.append(float(values[token]))
            self.total += self._values[-1]
            if self._top_count:
                top = values.topk(self._top_count)
                self._top_ids.append(top.indices.tolist())
                self._top_values.append(top.values.tolist())

    def take(self, prefix: str = "") -> tuple[Array, dict[str, Array]]:
        """Those since the last call: the tokens' own, and the outputs that hold the likeliest."""
        values = np.array(self._values, dtype=np.float32)
        top: dict[str, Array] = {}
        if self._top_count:
            shape = (len(values), self._top_count)
            top[f"{prefix}top_log_prob_ids"] = np.array(self._top_ids, dtype=np.int32).reshape(shape)
            top[f"{prefix}top_log_probs"] = np.array(self._top_values, dtype=np.float32).reshape(shape)
        self._values, self._top_ids, self._top_values = [], [], []
        return values, top


def as_lark(structural_tag: str, special: Mapping[str, int]) -> str:
    """`special` has the ids of the tokens that llguidance matches only by id, other than the end token."""
    writer = _Writer(special)
    start = writer.expression(json.loads(structural_tag)["format"])
    return "\n".join([f"start: {start}", *writer.rules, "TEXT: /(?s:.*)/"])


class _Writer:
    def __init__(self, special: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special = special
        self._special_text = re.compile(f"({any_of(special).pattern})")

    def expression(self, shape: Shape) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        kind = shape["type"]
        if kind == "const_string":
            return self._text(shape["value"])
        if kind == "sequence":
            return " ".join(map(self.expression, shape["elements"]))
        if kind == "or":
            return "(" + " | ".join(map(self.expression, shape["elements"])) + ")"
        if kind == "json_schema":
            return self._rule(f"%json {json.dumps({'x-guidance': JSON_STYLE} | shape['json_schema'])}")
        if kind == "regex":
            return f"/{regex_to_lark(shape['pattern'], '')}/"
        if kind == "grammar":
            return self._rule(f"%lark {{\n{gbnf_to_lark.any_to_lark(shape['grammar'])}\n}}")
        if kind == "tags_with_separator":
            item = self._rule(" | ".join(map(self.expression, shape["tags"])))
            return f"{item} ({self._text(shape['separator'])} {item})*"
        if kind == "triggered_tags":
            return self._free_text_with(*shape["tags"])
        if shape["content"]["type"] == "any_text":
            return f"{self._text(shape['begin'])} {self._until(shape['end'])}"
        return f"{self._text(shape['begin'])} {self.expression(shape['content'])} {self._text(shape['end'])}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _text(self, text: str) -> str:
        parts = []
        for n, part in enumerate(self._special_text.split(text)):
            if n % 2:
                parts.append(f"<[{self._special[part]}]>")
            elif part:
                parts.append(json.dumps(part, ensure_ascii=False))
        return " ".join(parts) or '""'

    def _until(self, end: str) -> str:
        """Text without special tokens, and the first `end` that follows."""
        plain = self._special_text.split(end)[0]
        rest = self._text(end.removeprefix(plain))
        if plain != end and not plain.strip():
            return f"TEXT {rest}"
        return f"{self._rule(f'TEXT {self._text(plain)}', '[lazy]')} {rest}"

    def _free_text_with(self, tag: Shape) -> str:
        trigger = tag["begin"]
        choices = [f"{self._until(trigger)} {self.expression(tag['content'])} {self._text(tag['end'])}"]
        others = sorted(token for text, token in self._special.items() if not trigger.startswith(text))
        if others:
            choices.append(f"TEXT <[{','.join(map(str, others))}]>")
        return f"({' | '.join(choices)})* TEXT"
