"""Compares texts tag by tag and word by word, so that what two of them share never ends inside a marker."""

from __future__ import annotations

import re

from tritok.formats.spec import PLACEHOLDER

_PIECE = r"<[^\s<>{}]+>|\[/?[A-Z_]+\]|\w+|\s|."


class Comparer:
    def __init__(self, control: re.Pattern[str]) -> None:
        """`control` finds a vocabulary's control tokens."""
        self._control = control
        self._ordinary = re.compile(f"{PLACEHOLDER.pattern}|{_PIECE}", re.DOTALL)

    def pieces(self, text: str) -> list[str]:
        found: list[str] = []
        start = 0
        for token in self._control.finditer(text):
            found += [match[0] for match in self._ordinary.finditer(text, start, token.start())]
            found.append(token[0])
            start = token.end()
        return found + [match[0] for match in self._ordinary.finditer(text, start)]

    def is_tag(self, piece: str) -> bool:
        return len(piece) > 2 and (piece[0] in "<[" or bool(self._control.fullmatch(piece)))

    def shared_start(self, one: str, other: str) -> str:
        return "".join(_shared(self.pieces(one), self.pieces(other)))

    def shared_end(self, one: str, other: str) -> str:
        return "".join(reversed(_shared(self.pieces(one)[::-1], self.pieces(other)[::-1])))

    def splits(self, first: str, between: str, last: str) -> list[tuple[str, str, str]]:
        """The ways to see `between` two items as a closer, a separator and an opener, the likeliest first.

        `first` is the text before the first item, and `last` the text after the last one.
        """
        closed = len(self.shared_start(between, last))
        opened = len(between) - len(self.shared_end(between, first))
        if closed <= opened:
            return [(between[:closed], between[closed:opened], between[opened:])]
        places = [opened]
        for piece in self.pieces(between[opened:closed]):
            places.append(places[-1] + len(piece))
        places.sort(key=lambda at: (between[:at].endswith("\n"), between[:at].endswith(">"), at), reverse=True)
        return [(between[:at], "", between[at:]) for at in places]


def _shared(one: list[str], other: list[str]) -> list[str]:
    count = 0
    while count < min(len(one), len(other)) and one[count] == other[count]:
        count += 1
    return one[:count]
