"""What decoding needs of a vocabulary, small enough to keep after the tokenizer is dropped."""

import re
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Each id's bytes, for vocabularies whose decoding is plain concatenation."""

    def __init__(
        self,
        pieces: Iterable[bytes],
        special: Iterable[int],
        prefix: Iterable[int] = (),
        dummy_space: bool = False,
    ) -> None:
        listed = list(pieces)
        self._data = b"".join(listed)
        self._ends = array("I", accumulate(map(len, listed), initial=0))
        self._size = len(listed)
        self.special = frozenset(special)
        self.prefix = frozenset(prefix)
        # The tokenizer puts a space before a text's first word, and decoding takes it off again.
        self.dummy_space = dummy_space

    def __getitem__(self, token: int) -> bytes:
        """An id without text, as models with padded vocabularies have, is empty."""
        return self._data[self._ends[token] : self._ends[token + 1]] if 0 <= token < self._size else b""


@dataclass(frozen=True)
class OpaqueDecoder:
    """A vocabulary that only its own `decode` understands, such as WordPiece."""

    decode: Callable[[list[int]], str]
    size: int
    special: frozenset[int]


Detokenizer = TokenBytes | OpaqueDecoder


def sentencepiece_bytes(piece: str, byte_fallback: bool = True) -> bytes:
    if byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
        return bytes.fromhex(match[1])
    return piece.replace("▁", " ").encode()


def _byte_level_table() -> dict[int, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {0x100 + n: byte for n, byte in enumerate(b for b in range(0x100) if b not in printable)}


_BYTE_LEVEL = _byte_level_table()


def byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()
