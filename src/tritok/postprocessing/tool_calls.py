"""Separates tool calls from the answer."""

from __future__ import annotations

import re
from enum import Enum, auto

from tritok.plan import ReplyPlan
from tritok.postprocessing.call_formats import FORCED, FORMATS, Call, CallFormat
from tritok.postprocessing.holdback import Scanner, TrailingSpace


class _State(Enum):
    START = auto()
    TEXT = auto()
    CALLS = auto()


class ToolCallParser:
    """Passes text on until a call opens, then gathers the rest, and reads it once at the end.

    Whether a call counts depends on how the reply ends, so none is given out before.
    """

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._format = FORMATS.get(plan.tool_parser, FORCED)
        # The format of a call that starts the reply without an opener.
        self._bare: CallFormat | None = FORCED if plan.forced_call else self._format
        self._starts = self._bare.starts(plan)
        self.markers = self._format.markers if plan.tool_names else ()
        self._openers = Scanner(self._format.openers if plan.tool_names else ())
        self._trailing = TrailingSpace()
        self._state = _State.START
        self._start = ""
        self._gathered: list[str] = []

    def feed(self, text: str) -> str:
        if self._state is _State.START:
            if not self._start:
                # GLM's first line is for a tool's name, and is no part of the answer.
                if self._plan.tool_parser != "glm4":
                    self._trailing.feed(text[: len(text) - len(text.lstrip())])
                text = text.lstrip()
            self._start += text
            if self._start.startswith(self._starts):
                self._state = _State.CALLS
            elif not self._start or any(start.startswith(self._start) for start in self._starts):
                return ""
            else:
                self._state, self._bare = _State.TEXT, None
            text, self._start = self._start, ""
        if self._state is _State.CALLS:
            self._gathered.append(text)
            return ""
        before, opener, after = self._openers.feed(text)
        if opener:
            self._state, self._gathered = _State.CALLS, [opener, after]
        return self._trailing.feed(before)

    def finish(self, cut: bool) -> tuple[str, list[Call]]:
        """The rest of the answer, and the calls. A call that was `cut` short is dropped, markup and all."""
        if self._state is not _State.CALLS:
            return self._trailing.finish() + self._start + self._openers.finish(), []
        text = "".join(self._gathered)
        calls, rest = self._read(text, cut)
        if not self._plan.parallel_tool_calls:
            calls = calls[:1]
        if not calls and rest == text:
            return self._trailing.finish() + rest, []
        rest = rest.strip()
        return (self._trailing.finish() + rest if rest else ""), calls

    def _read(self, text: str, cut: bool) -> tuple[list[Call], str]:
        """Text that only looks like a call stays text, so nothing that the model wrote is lost."""
        openers = re.compile("|".join(map(re.escape, self._format.openers)) or "(?!)")
        calls: list[Call] = []
        rest: list[str] = []
        position, bare = 0, self._bare
        while True:
            opener = None if bare else openers.search(text, position)
            if not (bare or opener):
                tail = text[position:].strip()
                half_call = cut and tail and any(s.startswith(tail) or tail.startswith(s) for s in self._beginnings())
                return calls, "".join([*rest, "" if half_call else text[position:]])
            start, body = opener.span() if opener else (0, 0)
            rest.append(text[position:start])
            reading = (bare or self._format).read(text, body, self._plan)
            bare = None
            if reading and (reading.closed or not cut):
                calls += reading.calls
                position = reading.end
            elif cut and not openers.search(text, body) and not self._was_closed(text, body):
                return calls, "".join(rest)
            else:
                rest.append(text[start:body])
                position = body

    def _beginnings(self) -> tuple[str, ...]:
        return (*self._format.openers, *self._starts)

    def _was_closed(self, text: str, body: int) -> bool:
        return bool(self._format.closer) and self._format.closer in text[body:]
