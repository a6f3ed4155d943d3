"""Loads a vocabulary into gigatoken or fastokens. No other module imports them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt

from tritok.checkpoint.tokenizer.token_bytes import byte_level_bytes

Encode = Callable[[str], npt.NDArray[np.uint32]]

GIGATOKEN, FASTOKENS = "gigatoken", "fastokens"


def from_json(spec: bytes) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_json(spec.decode()).backend.encode


def from_json_by_fastokens(spec: bytes) -> Encode:
    """It knows more ways to split text, and needs no token for every byte. But it takes twice the memory."""
    # Its pool of threads would spin, on cores that the server needs.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(spec.decode())
    return lambda text: np.array(tokenizer.encode(text).ids, dtype=np.uint32)


def from_sentencepiece(model: bytes) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_sentencepiece(model).backend.encode


def from_qwen_ranks(path: Path) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_tiktoken(path, "qwen2").backend.encode


def from_ranks(ranks: Mapping[bytes, int], split: str) -> Encode:
    """gigatoken's own reader panics on ranks that no single merge builds, so these go by way of a `tokenizer.json`."""
    from tokenizers.pre_tokenizers import ByteLevel

    letters = {byte_level_bytes(letter)[0]: letter for letter in ByteLevel.alphabet()}
    names = {piece: piece.decode("latin-1").translate(letters) for piece in ranks}
    merges = []
    for piece in sorted(ranks, key=ranks.__getitem__):
        halves = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece)) if piece[:cut] in ranks]
        known = sorted((ranks[left], left, right) for left, right in halves if right in ranks)
        merges += [f"{names[left]} {names[right]}" for _, left, right in known]

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    by_pattern = {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
    vocab = {names[piece]: rank for piece, rank in ranks.items()}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [by_pattern, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
    }
    return from_json(json.dumps(spec, ensure_ascii=False).encode())
