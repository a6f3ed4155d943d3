"""Incremental decoding that never splits a character or loses a space."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import Protocol

from tritok.checkpoint.tokenizer.token_bytes import Detokenizer, OpaqueDecoder, TokenBytes

_Utf8 = codecs.getincrementaldecoder("utf-8")
_MOST_PENDING = 16


class Decoder(Protocol):
    def feed(self, token: int) -> str: ...

    def finish(self) -> str: ...


def make_decoder(
    vocabulary: Detokenizer, skip_special: bool, continues_text: bool, keep: Iterable[str] = ()
) -> Decoder:
    """`keep` names special tokens that a parser needs to see."""
    if isinstance(vocabulary, TokenBytes):
        return _PieceDecoder(vocabulary, skip_special, continues_text, keep)
    return _WindowDecoder(vocabulary, skip_special, keep)


class _PieceDecoder:
    """Appends each token's bytes and gives out the whole characters. Invalid bytes become U+FFFD."""

    def __init__(self, table: TokenBytes, skip_special: bool, continues_text: bool, keep: Iterable[str]) -> None:
        self._table = table
        self._skipped = table.special if skip_special else frozenset()
        self._keep = [marker.encode() for marker in keep]
        self._utf8 = _Utf8("replace")
        self._at_start = table.dummy_space
        self._strip = not continues_text

    def feed(self, token: int) -> str:
        piece = self._table[token]
        if token in self._skipped and piece not in self._keep:
            # After BOS a new text begins.
            self._strip = self._strip or token in self._table.prefix
            return ""
        if self._at_start and piece:
            self._at_start = False
            piece = piece.removeprefix(b" ") if self._strip else piece
        return self._utf8.decode(piece)

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class _WindowDecoder:
    """Decodes a few tokens of context with and without the new ones, and gives out the difference."""

    def __init__(self, vocabulary: OpaqueDecoder, skip_special: bool, keep: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else frozenset()
        self._keep = tuple(keep)
        self._context: list[int] = []
        self._pending: list[int] = []

    def feed(self, token: int) -> str:
        if not 0 <= token < self._vocabulary.size:
            return ""
        if token in self._skipped and self._vocabulary.decode([token]) not in self._keep:
            return ""
        self._pending.append(token)
        text = self._new_text()
        if (not text or text.endswith("\ufffd")) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def finish(self) -> str:
        text = self._new_text() if self._pending else ""
        self._pending = []
        return text

    def _new_text(self) -> str:
        decode = self._vocabulary.decode
        return decode(self._context + self._pending)[len(decode(self._context)) :]
