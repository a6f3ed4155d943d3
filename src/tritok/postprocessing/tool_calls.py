"""Separates tool calls from the answer."""

from __future__ import annotations

from enum import Enum, auto

from tritok.formats.calls import CALL_FORMATS, FORCED, CallFormat, Reading, ToolCall, after_space, ends_within
from tritok.postprocessing.holdback import Scanner, TrailingSpace
from tritok.prompt import ReplyPlan

# A reading that finds no call may have gone through all the text. Bounding those keeps the work linear.
_MOST_MISSES = 32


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
        self._format = CALL_FORMATS.get(plan.tool_parser, FORCED)
        # The format of a call that starts the reply without an opener.
        self._bare: CallFormat | None = FORCED if plan.forced_call else self._format
        self._starts = self._bare.starts(plan)
        self._opener = self._format.opener if plan.tool_names else ""
        self.markers = (self._opener, *self._format.inner) if self._opener else ()
        self._scanner = Scanner(self.markers[:1])
        self._trailing = TrailingSpace()
        self._state = _State.START
        self._start = ""
        self._gathered: list[str] = []
        self._spoke = False

    def feed(self, text: str) -> str:
        if self._state is _State.START:
            if not self._start:
                # An empty line for a tool's name is no part of the answer.
                if not self._format.name_line or self._plan.continues_text:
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
        before, opener, after = self._scanner.feed(text)
        if opener:
            self._state, self._gathered = _State.CALLS, [opener, after]
        if text := self._trailing.feed(before):
            self._spoke = True
        return text

    def finish(self, cut: bool) -> tuple[str, list[ToolCall]]:
        """The rest of the answer, and the calls. A call that was `cut` short is dropped, markup and all."""
        space = self._trailing.finish()
        if self._state is not _State.CALLS:
            held = self._start + self._scanner.finish()
            return ("" if cut and held else space + held), []
        calls, rest, dropped = self._read("".join(self._gathered), cut)
        if not (calls or dropped):
            return space + rest, []
        words = rest.strip()
        if words and self._spoke:
            words = space + words if space else rest.rstrip()
        return words, calls if self._plan.parallel_tool_calls else calls[:1]

    def _read(self, text: str, cut: bool) -> tuple[list[ToolCall], str, bool]:
        """The calls, the text around them, and whether half a call was dropped.

        Text that only looks like a call stays text, so nothing that the model wrote is lost.
        """
        shown = "" if self._format.control and self._plan.skip_special_tokens else self._opener
        calls: list[ToolCall] = []
        rest: list[str] = []
        position, misses, bare = 0, 0, self._bare
        while True:
            if not bare:
                start = text.find(self._opener, position) if self._opener else -1
                if start < 0:
                    break
                rest.append(text[position:start])
                position = start + len(self._opener)
            reading = (bare or self._format).read(text, position, self._plan) if misses < _MOST_MISSES else Reading()
            if cut and reading.unfinished:
                return calls, "".join(rest), True
            if not reading.calls:
                rest.append("" if bare else shown)
                misses, bare = misses + 1, None
                continue
            calls += reading.calls
            position = reading.end
            # Another call may follow without an opener.
            ahead = after_space(text, position)
            follows = any(text.startswith(s, ahead) or ends_within(s, text, ahead) for s in self._starts)
            bare = self._format if follows and not self._plan.forced_call else None
        tail = text[position:]
        if cut and self._opener:
            tail = Scanner([self._opener]).feed(tail)[0]
        return calls, "".join([*rest, tail]), position + len(tail) < len(text)
