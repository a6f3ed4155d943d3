"""Finds markers in text that arrives in pieces, holding back the least that it can."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class Scanner:
    """Of several matches, the one that ends first wins, then the longest. So chunking never matters."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers)
        self._first_chars = {marker[0] for marker in self._markers}
        self._longest = max(map(len, self._markers), default=0)
        by_last_char: dict[str, list[str]] = {}
        for marker in sorted(self._markers, key=len, reverse=True):
            by_last_char.setdefault(marker[-1], []).append(marker)
        self._by_last_char = {char: tuple(group) for char, group in by_last_char.items()}
        self._held = ""

    def feed(self, text: str) -> tuple[str, str, str]:
        """Text that is no part of a marker; the marker, or ""; and the text after it."""
        if not self._held and self._first_chars.isdisjoint(text):
            return text, "", ""
        searched = len(self._held)
        text, self._held = self._held + text, ""
        for end in range(searched + 1, len(text) + 1):
            group = self._by_last_char.get(text[end - 1], ())
            if text.endswith(group, 0, end):
                marker = next(marker for marker in group if text.endswith(marker, 0, end))
                return text[: end - len(marker)], marker, text[end:]
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars and self._could_begin(text[start:]):
                text, self._held = text[:start], text[start:]
                break
        return text, "", ""

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, tail: str) -> bool:
        index = bisect_left(self._markers, tail)
        return index < len(self._markers) and self._markers[index].startswith(tail)
