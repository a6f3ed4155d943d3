"""Matches markers against text that arrives in pieces.

A step of the parser is a generator, which yields when it needs more text. No step decides before the text that
decides it has come, so the result never depends on how the text was split.
"""

import re
from collections.abc import Generator, Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import TypeVar

from tritok.formats.spec import PLACEHOLDER

_SPACE_PATTERN = r"\s{0,64}"
_WORD = r"""[^\s<>\[\]{}()"',|=]{1,128}"""
_PLACEHOLDERS = {
    "name": _WORD,
    "key": r"""[^\s<>"][^\n<>"]{0,127}?""",
    "type": r"\w{1,16}",
    "id": _WORD,
    "any": r"[^\n]{0,80}?",
}
# Models vary the white space around JSON's punctuation, and on both sides of a tag.
_GAP = re.compile(
    r"""\s+|(?<=[{\[,:])(?=["{\[])|(?<=["}\]])(?=[:,}\]])"""
    r"|(?<=[>\]])(?=\[)|(?=<)|(?<=>)|(?=\[[A-Z_]+\])|(?<=[A-Z]\])"
)

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Marker:
    """White space in a marker is optional, and that at its ends is no part of it."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        steps = _steps(self.text)
        whole = "".join(steps)
        if re.search(r"\w\Z", self.text):
            whole += r"(?!\w)"
        self.whole = re.compile(whole)
        # Matches where more text could still change the outcome.
        self.begun = re.compile("".join(rf"(?:{step}|\Z)" for step in steps) + r"\Z")
        # Empty where it starts with a placeholder.
        self.first = PLACEHOLDER.split(self.text)[0][:1]


def _steps(text: str) -> list[str]:
    """A pattern for each character, gap and placeholder."""
    steps: list[str] = []
    parts = PLACEHOLDER.split(text)
    for n, part in enumerate(parts):
        if n % 2:
            if part == "any" and steps[-1:] == [_SPACE_PATTERN] and not parts[n - 1][-1:].isspace():
                # It takes spaces itself. Gaps on both its sides would multiply the ways to match them.
                steps.pop()
            steps.append(_placeholder(text, part, is_repeated=part in parts[n + 2 :: 2]))
            continue
        for k, run in enumerate(_GAP.split(part)):
            follows_any = k == 1 and parts[n - 1 : n] == ["any"] and part.startswith("<")
            if k and steps and steps[-1] != _SPACE_PATTERN and not follows_any:
                steps.append(_SPACE_PATTERN)
            steps += map(re.escape, run)
    if steps[-1:] == [_SPACE_PATTERN]:
        steps.pop()
    return steps


def _placeholder(text: str, name: str, is_repeated: bool) -> str:
    """Of a placeholder that a marker has twice, the last counts. A tool's name may be missing from the others."""
    pattern = _PLACEHOLDERS[name]
    if name == "key" and (text.startswith("{key}") or text.endswith("{key}")):
        # Nothing marks its start or its end, so it must not run over several words.
        pattern = r"[\w.-]{1,128}"
    if not is_repeated:
        return f"(?P<{name}>{pattern})"
    if name == "name":
        return f"(?:{pattern})?"
    return f"(?:{pattern})"


@lru_cache(maxsize=1024)
def marker(text: str) -> Marker:
    return Marker(text)


@lru_cache(maxsize=256)
def pieces_of(text: str) -> tuple[Marker, ...]:
    """A closing marker's tags one by one, since a model may leave some out."""
    return tuple(marker(piece) for piece in re.split(r"\s+|(?<=>)(?=</)|(?<=[\]}])(?=</|<\||```)", text) if piece)


@lru_cache(maxsize=256)
def all_but(chars: str | frozenset[str]) -> re.Pattern[str]:
    """Matches a run of text that has none of `chars`."""
    if not chars:
        return re.compile(r"(?s:.*)")
    return re.compile(f"[^{re.escape(''.join(sorted(set(chars))))}]*")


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

    @property
    def unread(self) -> str:
        return self._text[self._at :]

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
