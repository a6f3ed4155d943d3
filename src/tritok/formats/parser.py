"""The state machine that reads a reply in any format, streamed or whole."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tritok.contract.prompt import ReplyPlan
from tritok.formats.calls import CallPiece, CallReader, ToolCall
from tritok.formats.cursor import Cursor, End, Marker, NoCallError, Step, all_but
from tritok.formats.markers import markers_of
from tritok.formats.spellings import Entry
from tritok.formats.stop_strings import StopStrings
from tritok.formats.stretches import Stretches
from tritok.plugins import ReplyFilter

# Text that was tried as a call is read again as text. Bounding the long tries keeps the work linear.
_LONG_TRY = 256
_MOST_LONG_TRIES = 32


class Parsed(NamedTuple):
    """What is new in a reply."""

    reasoning: str
    text: str
    call_pieces: list[CallPiece]


class _StopError(Exception):
    """The reply has reached a stop string or the end of its turn, so nothing after it is read."""


class ReplyParser:
    """Separates reasoning, answer and calls. Text that only looks like a call stays text, so nothing is lost."""

    def __init__(
        self, plan: ReplyPlan, stops: StopStrings | None = None, reasoning_filter: ReplyFilter | None = None
    ) -> None:
        """The answer passes through `stops`, and each block of reasoning through `reasoning_filter`."""
        self._plan = plan
        self._stops = stops
        self._reasoning_filter = reasoning_filter or ReplyFilter((), "reasoning")
        self._markers = markers_of(plan.format)
        self.format = self._markers.format
        self._cursor = Cursor()
        self._calls = CallReader(self._cursor, plan)
        self._reasoning = Stretches(holds_space=True)
        self._answer = Stretches(holds_space=bool(self.format.calls or self.format.answer_close))
        # What has passed through the filter and the stop strings, and has not been returned yet.
        self._filtered_reasoning: list[str] = []
        self._checked_answer: list[str] = []
        self.in_reasoning = plan.reasoning_start in ("open", "midway")
        # The positions at which each finished block of reasoning starts and ends, without its markers.
        self.reasoning_blocks: list[tuple[int, int]] = []
        self._block_start = 0
        # While it reads what may end the open block: where that starts.
        self._block_end: int | None = None
        self._last_piece: CallPiece | None = None
        self._long_tries = 0
        self._dropped_call = False
        self._is_wrapped = False
        # The length of the answer before the first call.
        self.answer_before_calls = 0
        # `_answer.length` when the last block of reasoning ended.
        self._answer_length = 0
        # Whether the turn ended at a token after which a call could have come.
        self.has_ended = False
        self.unexplained_tokens = 0
        # Calls that were begun but could not be read, and the position up to which they have been counted.
        self.unread_calls = 0
        self._counted_until = 0
        # Of the ways to read a call that were tried last: how far the furthest came, if any found a tool's name.
        self._failed_at = 0
        # While a run of calls counts only if it ends the reply: how many calls came before it.
        self._unsure_from: int | None = None
        # While the parser waits in the middle of words: where more of them go, and what could start a marker.
        self._amid_words: tuple[Callable[[str], None], frozenset[str]] | None = None
        self._steps = self._reply()
        self._cursor.add(plan.opening)

    @property
    def calls(self) -> list[ToolCall]:
        """The finished calls. Until `finish`, the last of them may still be withdrawn."""
        return self._calls.calls

    @property
    def is_sure(self) -> bool:
        """False while it reads calls that are only a draft or a quotation, unless the reply ends with them."""
        return self._unsure_from is None

    @property
    def sure_calls(self) -> list[ToolCall]:
        return self.calls[: self._unsure_from]

    @property
    def open_block(self) -> tuple[int, int] | None:
        """Where the open block of reasoning starts, and how far it is sure to reach. Its opener may end the text."""
        cursor = self._cursor
        if self.in_reasoning:
            return self._block_start, cursor.position if self._block_end is None else self._block_end
        if self._plan.reasoning_start and cursor.unread in (opener.text for opener in self._markers.reasoning_open):
            end = cursor.position + len(cursor.unread)
            return end, end
        return None

    @property
    def in_answer(self) -> bool:
        """Whether the text so far ends outside reasoning and calls."""
        piece = self._last_piece
        in_call = piece is not None and not piece.withdrawn and piece.number >= len(self.calls)
        return not self.in_reasoning and not in_call

    def add(self, text: str) -> None:
        """Reads text, and leaves the result for the next `feed`."""
        for token in self.format.unexplained:
            self.unexplained_tokens += text.count(token)
        try:
            if self._amid_words and self._amid_words[1].isdisjoint(text) and not self._cursor.end:
                self._cursor.skip(len(text))
                self._amid_words[0](text)
            else:
                self._cursor.add(text)
                next(self._steps, None)
        except _StopError:
            self._amid_words = None
            self._steps.close()
        if self._calls.pieces:
            self._last_piece = self._calls.pieces[-1]

    def feed(self, text: str) -> Parsed:
        self.add(text)
        reasoning = "".join(self._filtered_reasoning) + self._reasoning_filter.feed(self._reasoning.take())
        answer = "".join(self._checked_answer) + self._answer.take()
        pieces, self._calls.pieces = self._calls.pieces, []
        self._filtered_reasoning.clear()
        self._checked_answer.clear()
        return Parsed(reasoning, answer, pieces)

    def finish(self, end: End, text: str = "") -> Parsed:
        """`text` is the last of the reply. A call that was cut short is dropped, markup and all."""
        self._cursor.end = end
        return self.feed(text)

    def _reply(self) -> Step[None]:
        plan, cursor = self._plan, self._cursor
        if plan.reasoning_start == "open":
            yield from cursor.space()
            yield from cursor.take_any(self._markers.reasoning_open)
        if plan.reasoning_start in ("open", "midway"):
            yield from self._read_reasoning()
        elif not plan.reasoning_start:
            # The prompt has closed the reasoning. Some models write an empty block all the same.
            if (yield from self._takes_after_space(self._markers.empty_block)):
                self._answer.interrupt()
            yield from self._open_wrapper()
        if self._markers.opens_with_space and not plan.continues_text:
            self._answer.interrupt()
        while (yield from cursor.peek()):
            yield from self._read_markup()
            yield from self._read_answer()
        if not (self.calls or self._dropped_call):
            self._answer.keep_last_space()
            self._check_stops()

    def _takes_after_space(self, markers: Sequence[Marker]) -> Step[bool]:
        if not markers or not (yield from self._cursor.sees(markers)):
            return False
        yield from self._cursor.space()
        yield from self._cursor.take_any(markers)
        return True

    def _open_wrapper(self) -> Step[None]:
        if (yield from self._takes_after_space(self._markers.wrapper_open)):
            self._is_wrapped = True
            self._answer.interrupt()

    def _add_answer(self, text: str) -> None:
        self._answer.add(text)
        self._check_stops()

    def _check_stops(self) -> None:
        if self._stops and (text := self._answer.take()):
            end = self._cursor.position - len(self._plan.opening) - self._answer.held_length
            self._checked_answer.append(self._stops.feed(text, end))
            if self._stops.found:
                raise _StopError

    def _read_markup(self) -> Step[None]:
        """At the start of the reply, or after a marker: passes all that comes before the answer's next words."""
        cursor, markers = self._cursor, self._markers
        reasoning_open = markers.reasoning_open if self._plan.reasoning_start else markers.special_open
        while True:
            self._add_answer((yield from cursor.space()))
            if not (yield from cursor.peek()):
                return
            if (yield from self._read_calls(markers.entries, after_text=False)):
                continue
            cursor.ran_out = False
            if (yield from cursor.take_any(reasoning_open)):
                yield from self._read_further_reasoning()
            elif (yield from cursor.take_any(markers.answer_open)):
                self._answer.interrupt()
                return
            elif (yield from self._read_answer_close()):
                continue
            elif reasoning_open and (yield from cursor.take_any(markers.reasoning_close)):
                # A model that will not reason may close a block that it never opened.
                self._answer.interrupt()
                yield from self._open_wrapper()
            elif (yield from cursor.take_any(markers.block_open)):
                self._answer.interrupt("\n")
            else:
                self._drop_half_a_marker()
                return

    def _read_answer(self) -> Step[None]:
        """Passes the answer's words, and the calls or the marker that end them."""
        cursor, markers = self._cursor, self._markers
        while True:
            if not (yield from self._read_words(self._add_answer, markers.answer_firsts)):
                return
            if (yield from self._read_calls(self._possible(markers.after_text, self._answer), after_text=True)):
                return
            cursor.ran_out = False
            if (yield from self._read_answer_close()):
                return
            if (yield from cursor.take_any(markers.special_open)):
                yield from self._read_further_reasoning()
                return
            if (yield from self._read_last_marker(markers.special_close)):
                return
            if cursor.ran_out and cursor.end is End.CUT and self.format.calls:
                cursor.rest()
                self._dropped_call = True
            self._drop_half_a_marker()
            self._add_answer(cursor.advance())

    def _read_words(self, add: Callable[[str], None], firsts: frozenset[str]) -> Step[bool]:
        """Passes text up to a character that could start a marker. False at the end of the reply."""
        cursor, plain = self._cursor, all_but(firsts)
        while True:
            add(cursor.available(plain))
            cursor.forget()
            self._amid_words = (add, firsts)
            char = yield from cursor.peek()
            self._amid_words = None
            if not char or char in firsts:
                return bool(char)

    def _read_answer_close(self) -> Step[bool]:
        """A marker that is ordinary text counts only before more markup, or at the end."""
        cursor, markers = self._cursor, self._markers
        start = cursor.position
        if self._plan.stop_ids and (yield from cursor.take_any(markers.turn_end)):
            self.has_ended = True
            raise _StopError
        found = yield from cursor.take_any(markers.answer_close)
        if not found:
            return self._is_wrapped and (yield from self._read_last_marker(markers.wrapper_close))
        if markers.has_token(found.text) or (yield from cursor.sees_end()):
            self._answer.interrupt("\n")
            return True
        yield from cursor.space()
        if (yield from cursor.sees(markers.answer_open + markers.answer_close)):
            self._answer.interrupt("\n")
            return True
        if (yield from self._read_calls(markers.entries, after_text=False)):
            return True
        cursor.rewind(start)
        return False

    def _read_last_marker(self, markers: Sequence[Marker]) -> Step[bool]:
        """Passes one of `markers` if no words follow it, so that it separates nothing."""
        cursor, start = self._cursor, self._cursor.position
        if not (yield from cursor.take_any(markers)):
            return False
        if (yield from cursor.sees_end()) or (yield from cursor.sees(self._markers.call_starts)):
            self._answer.interrupt()
            return True
        cursor.rewind(start)
        return False

    def _read_further_reasoning(self) -> Step[None]:
        """After its opener. A line break parts it from an earlier block, unless the answer's words already did."""
        self._reasoning.interrupt("" if self._answer.length > self._answer_length else "\n")
        yield from self._read_reasoning()

    def _read_reasoning(self) -> Step[None]:
        """Passes a block of reasoning. Its filter ends with it, so what that held back comes before the answer."""
        self.in_reasoning = True
        self._block_start = self._cursor.position
        yield from self._read_to_reasoning_end()
        self.reasoning_blocks.append(self.open_block or (0, 0))
        self._block_end = None
        self.in_reasoning = False
        self._filtered_reasoning.append(self._reasoning_filter.finish(self._reasoning.take()))
        self._answer_length = self._answer.length
        yield from self._open_wrapper()

    def _read_to_reasoning_end(self) -> Step[None]:
        cursor, markers = self._cursor, self._markers
        if self._plan.reasoning_start != "midway":
            yield from cursor.space()
            # A model may write the opener twice.
            if (yield from cursor.take_any(markers.reasoning_open)):
                yield from cursor.space()
        self._answer.interrupt()
        while True:
            if not (yield from self._read_words(self._reasoning.add, markers.reasoning_firsts)):
                return
            cursor.ran_out = False
            self._block_end = cursor.position
            if (yield from cursor.take_any(markers.reasoning_close)):
                return
            self._drop_half_a_marker()
            for entry in self._possible(markers.in_reasoning, self._reasoning):
                # The model may go on to its calls without closing the block. Anywhere else, a call is a draft.
                if (yield from self._try(entry, must_end_reply=True)):
                    return
            self._block_end = None
            self._reasoning.add(cursor.advance())

    def _read_calls(self, entries: Sequence[Entry], after_text: bool) -> Step[bool]:
        cursor = self._cursor
        if not (yield from cursor.peek()):
            return False
        ran_out, self._failed_at = False, 0
        for entry in entries:
            if (yield from self._try(entry, must_end_reply=after_text and entry.form.is_bare)):
                self._answer.interrupt()
                return True
            ran_out = ran_out or cursor.ran_out
        if ran_out and cursor.end is End.CUT:
            cursor.rest()
            self._dropped_call = True
            return True
        yield from self._count_unread_call()
        return False

    def _count_unread_call(self) -> Step[None]:
        """Where no call could be read: counts one if the text here began like one."""
        start = self._cursor.position
        if start >= self._counted_until and (self._failed_at or (yield from self._sees_call_start())):
            self.unread_calls += 1
            self._counted_until = max(self._failed_at, start + 1)

    def _sees_call_start(self) -> Step[bool]:
        start = self._cursor.position
        found = yield from self._cursor.take_any(self._markers.call_starts)
        self._cursor.rewind(start)
        return found is not None

    def _try(self, entry: Entry, must_end_reply: bool) -> Step[bool]:
        cursor = self._cursor
        start, count = cursor.position, len(self.calls)
        if not count:
            self.answer_before_calls = self._answer.length
        char = yield from cursor.peek()
        cursor.ran_out = False
        if self._long_tries >= _MOST_LONG_TRIES or entry.first not in ("", char):
            return False
        if must_end_reply:
            self._unsure_from = count
        try:
            yield from self._calls.run(entry)
            if not must_end_reply or ((yield from self._ends_reply()) and cursor.end is not End.CUT):
                return True
        except NoCallError:
            if self._calls.has_named_a_tool:
                self._failed_at = max(self._failed_at, cursor.position)
        finally:
            self._unsure_from = None
        if cursor.position - start > _LONG_TRY:
            self._long_tries += 1
        self._calls.withdraw(count)
        cursor.rewind(start)
        return False

    def _ends_reply(self) -> Step[bool]:
        yield from self._cursor.space()
        yield from self._cursor.take_any(self._markers.answer_close)
        return (yield from self._cursor.at_end())

    def _possible(self, entries: Sequence[Entry], before: Stretches) -> Sequence[Entry]:
        return [entry for entry in entries if before.at_line_start or not entry.is_partial]

    def _drop_half_a_marker(self) -> None:
        """Where the reply ends inside a marker, a control token shows that the rest is no text."""
        cursor = self._cursor
        if cursor.ran_out:
            start = cursor.position
            if not self._markers.has_token(cursor.rest()):
                cursor.rewind(start)
