"""Separates a block of reasoning from the answer."""

from __future__ import annotations

from enum import Enum, auto

from tritok.formats.reasoning import ReasoningFormat
from tritok.postprocessing.holdback import Scanner, TrailingSpace


class _State(Enum):
    START = auto()
    REASONING = auto()
    ANSWER = auto()


class ReasoningParser:
    """A block counts only at the start of a reply. White space around its text is dropped."""

    def __init__(self, markers: ReasoningFormat, start: str) -> None:
        """`start` is the plan's `reasoning_start`."""
        self.markers = (markers.opener, markers.closer)
        self._opener = markers.opener
        self._already_open = start == "open"
        self._state = _State.START
        if start == "midway":
            self._state = _State.REASONING
        self._leading: list[str] = []
        self._start = ""
        self._close = Scanner([markers.closer])
        self._trailing = TrailingSpace()
        self._trim = False

    def feed(self, text: str) -> tuple[str, str]:
        """New reasoning, and new answer."""
        if self._state is _State.START:
            if not self._start:
                self._leading.append(text[: len(text) - len(text.lstrip())])
                text = text.lstrip()
            self._start += text
            if len(self._start) < len(self._opener) and self._opener.startswith(self._start):
                return "", ""
            text = self._leave_start()
        reasoning = ""
        if self._state is _State.REASONING:
            before, closed, text = self._close.feed(text)
            reasoning = self._trailing.feed(self._trimmed(before))
            if closed:
                self._state, self._trim = _State.ANSWER, True
        return reasoning, self._trimmed(text)

    def finish(self) -> tuple[str, str]:
        text = ""
        if self._state is _State.START:
            text = self._leave_start()
        if self._state is _State.REASONING:
            return self._trailing.feed(self._trimmed(text + self._close.finish())), ""
        return "", text

    def _leave_start(self) -> str:
        if self._already_open or self._start.startswith(self._opener):
            self._state, self._trim = _State.REASONING, True
            return self._start.removeprefix(self._opener)
        self._state = _State.ANSWER
        return "".join(self._leading) + self._start

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        return text
