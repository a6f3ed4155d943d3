"""Remembers what has passed a costly check, since clients send the same tools and guides on every turn."""

import hashlib

_MOST_REMEMBERED = 4096


class Passed:
    """A bounded set of texts, of which it keeps only digests."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()

    def __contains__(self, text: str) -> bool:
        return _digest_of(text) in self._digests

    def add(self, text: str) -> None:
        if len(self._digests) >= _MOST_REMEMBERED:
            self._digests.clear()
        self._digests.add(_digest_of(text))


def _digest_of(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
