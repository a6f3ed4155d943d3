"""A place in text that arrives in pieces.

A step of the parser is a generator, which yields when it needs more text. No step decides before the text that
decides it has come, so the result never depends on how the text was split.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable
from enum import Enum, auto
from typing import TypeVar

from tritok.formats.marker import Marker

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class End(Enum):
    # The model ended its turn.
    DONE = auto()
    # The token limit was reached.
    CUT = auto()
    # The text stopped, and nothing says why.
    UNKNOWN = auto()


class NoCallError(Exception):
    """The text is not the call that it began like."""


class Cursor:
    def __init__(self) -> None:
        self.end: End | None = None
        # Whether a step has looked past the end of the reply.
        self.ran_out = False
        self._text = ""
        self._at = 0
        # The text before `_text` that `rewind` may need, and the position at which `_text` starts.
        self._passed: list[str] = []
        self._base = 0

    @property
    def position(self) -> int:
        return self._base + self._at

    def add(self, text: str) -> None:
        self._passed.append(self._text[: self._at])
        self._base += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def skip(self, count: int) -> None:
        """Counts characters that were read without being added. There is no rewinding to before them."""
        self._base += count

    def forget(self) -> None:
        """Promises that there will be no rewinding to before here."""
        self._passed.clear()

    def rewind(self, position: int) -> None:
        if position < self._base:
            parts = [self._text]
            while position < self._base:
                parts.append(self._passed.pop())
                self._base -= len(parts[-1])
            self._text = "".join(reversed(parts))
        self._at = position - self._base

    def advance(self, count: int = 1) -> str:
        """Passes text that a step has already seen."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def rest(self) -> str:
        return self.advance(len(self._text))

    def peek(self, count: int = 1) -> Step[str]:
        """The next characters; fewer at the end of the reply."""
        while len(self._text) - self._at < count:
            if self.end:
                self.ran_out = True
                break
            yield
        return self._text[self._at : self._at + count]

    def available(self, run: re.Pattern[str]) -> str:
        """As much of a run of characters as has arrived."""
        match = run.match(self._text, self._at)
        assert match
        self._at = match.end()
        return match[0]

    def run(self, run: re.Pattern[str]) -> Step[str]:
        """A whole run of characters."""
        parts = [self.available(run)]
        while self._at == len(self._text) and (yield from self.peek()):
            parts.append(self.available(run))
        return "".join(parts)

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def at_end(self) -> Step[bool]:
        """Passes white space, and says whether the reply ends there."""
        yield from self.space()
        return not (yield from self.peek())

    def sees_text(self, texts: Iterable[str]) -> Step[bool]:
        """Whether one of `texts` comes next."""
        for text in texts:
            length = 1
            while (yield from self.peek(length)) == text[:length]:
                if length >= len(text):
                    return True
                length += 1
        return False

    def take(self, marker: Marker) -> Step[dict[str, str] | None]:
        """Passes a marker, and gives what stood for its placeholders. None if it does not come next."""
        while marker.begun.match(self._text, self._at):
            if self.end:
                self.ran_out = True
                break
            yield
        match = marker.whole.match(self._text, self._at)
        if not match:
            return None
        self._at = match.end()
        return match.groupdict()

    def take_any(self, markers: Iterable[Marker]) -> Step[Marker | None]:
        for marker in markers:
            if (yield from self.take(marker)) is not None:
                return marker
        return None

    def sees(self, markers: Iterable[Marker]) -> Step[bool]:
        """Whether, after white space, one of `markers` comes next."""
        start = self.position
        yield from self.space()
        found = yield from self.take_any(markers)
        self.rewind(start)
        return found is not None

    def sees_end(self) -> Step[bool]:
        start = self.position
        ended = yield from self.at_end()
        self.rewind(start)
        return ended

    def expect(self, marker: Marker) -> Step[dict[str, str]]:
        yield from self.space()
        found = yield from self.take(marker)
        if found is None:
            raise NoCallError
        return found

    def skips(self, char: str) -> Step[bool]:
        """Passes white space, and then `char` if it is there."""
        yield from self.space()
        if (yield from self.peek()) != char:
            return False
        self._at += 1
        return True
