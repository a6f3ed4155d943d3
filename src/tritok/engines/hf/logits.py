"""Logits processors for the engine's options that transformers lacks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tritok.engines.hf.structural_tags import JSON_STYLE, as_lark
from tritok.engines.job import Array, Job
from tritok.errors import RequestError, one_line

# A guide that allows more first tokens than this starts with free text.
_MOST_OPENINGS = 512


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


class Guide:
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

    def processor(self, job: Job, start: int) -> Guide:
        if job.options["guided_decoding_guide_type"] == "structural_tag":
            return Guide(self.matcher(job), start, lambda token: self._tokenizer.decode([token]))
        return Guide(self.matcher(job), start, None)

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
