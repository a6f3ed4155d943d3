"""Stop words, bad words and biases, as ids."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.contract.values import number, over_limit, refuse
from tritok.preprocessing.request import Request
from tritok.settings import Settings

_BIAS = number(-100, 100)


def check_id(name: str, token: int, size: int) -> None:
    if not 0 <= token < size:
        refuse(name, token, f"an id in the vocabulary, from 0 to {size - 1}")


# The prompts of one request share their stop strings.
@lru_cache(2)
def stop_sequences(strings: tuple[str, ...], tokenizer: Tokenizer) -> list[list[int]]:
    """An early exit for the engine; the match that counts is on text. Ids that spell other text are left out."""
    encoded = ((text, tokenizer.encode_fragment(text)) for text in strings)
    return [ids for text, ids in encoded if ids and text in tokenizer.decode(ids)]


def bad_sequences(words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other ids after a space than at the start of a line, so both forms are banned."""
    forms = []
    for word in filter(None, words):
        bare = word.lstrip(" ")
        if bare.strip() and not tokenizer.control.match(bare):
            forms += [bare, " " + bare]
        else:
            forms.append(bare or word)
    unique = dict.fromkeys(tuple(tokenizer.encode_fragment(form)) for form in forms)
    return [list(ids) for ids in unique if ids]


def token_biases(request: Request, tokenizer: Tokenizer, vocab_size: int, settings: Settings) -> dict[int, float]:
    biases: dict[int, float] = {}
    for word, weight in zip(request.embedding_bias_words, request.embedding_bias_weights, strict=False):
        for token in tokenizer.encode(word).tolist():
            if token not in tokenizer.prefix:
                biases[token] = max(-3e38, min(biases.get(token, 0.0) + weight, 3e38))
    by_id = request.logit_bias or {}
    if len(by_id) > settings.max_words:
        raise over_limit(
            "The number of logit_bias entries", len(by_id), settings.max_words, "--max-words", "logit_bias"
        )
    for key, weight in by_id.items():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < vocab_size):
            refuse("A key of logit_bias", key, f"a token id from 0 to {vocab_size - 1}", "logit_bias")
        biases[int(key)] = biases.get(int(key), 0.0) + _BIAS(f"logit_bias[{key}]", weight, settings)
    return biases
