"""Reads one run of tool calls, in any `CallForm`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tritok.contract.prompt import ReplyPlan
from tritok.formats.cursor import Cursor, End, NoCallError, Step, marker, pieces_of
from tritok.formats.literals import Emit, Literals, as_json, literal_at
from tritok.formats.schemas import fits
from tritok.formats.spec import CallForm
from tritok.formats.tags import Tags

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("type", "id")


class ToolCall(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


class CallPiece(NamedTuple):
    """What is new in the call that has this number. Its first piece has the name, and the others its arguments."""

    number: int
    name: str = ""
    arguments: str = ""
    # This call, and any after it, turned out to be none. Their numbers will be used again.
    withdrawn: bool = False


@dataclass(frozen=True)
class Entry:
    """A way into a run of calls."""

    form: CallForm
    # What the first call starts with.
    section_open: str
    open: str
    # The model left its outer tag out. Prose may mention the inner one, so it must start a line.
    is_partial: bool = False

    @property
    def first(self) -> str:
        """Its first character; empty where that is a tool's name."""
        opening = (self.section_open + self.open).strip()
        return marker(opening).first if opening else "{"

    @property
    def needs_offered_name(self) -> bool:
        return self.is_partial or self.form.is_bare


def entries_of(forms: Sequence[CallForm]) -> list[Entry]:
    whole = [Entry(form, form.section_open, form.open) for form in forms]
    partial = []
    for form in forms:
        inner = re.search(r"(?<=[>\n])<[^<>]*\{name\}.*", form.open, re.DOTALL)
        if form.section_open and not replace(form, section_open="").is_bare:
            partial.append(Entry(form, "", form.open, is_partial=True))
        if inner and form.syntax == "tags" and form.after_text:
            partial.append(Entry(form, "", inner[0], is_partial=True))
    return whole + partial


class CallReader:
    def __init__(self, cursor: Cursor, plan: ReplyPlan) -> None:
        self._cursor = cursor
        self._plan = plan
        self.calls: list[ToolCall] = []
        self.pieces: list[CallPiece] = []
        # How many calls have given out a piece.
        self._begun = 0
        self._name = ""
        self._arguments: list[str] = []

    def run(self, entry: Entry) -> Step[None]:
        """Reads as many calls as follow one another. Raises `NoCallError` if there is not even one."""
        cursor, form = self._cursor, entry.form
        yield from cursor.expect(marker(entry.section_open))
        yield from self._call(form, entry.open, entry.needs_offered_name)
        while True:
            start = cursor.position
            cursor.ran_out = False
            try:
                yield from cursor.space()
                yield from cursor.take(marker(form.separator))
                if (yield from cursor.at_end()):
                    return
                yield from self._call(form, form.open, form.is_bare)
            except NoCallError:
                self.withdraw(len(self.calls))
                if cursor.end is End.CUT and cursor.ran_out:
                    cursor.rest()
                    return
                cursor.rewind(start)
                break
        if form.section_close.strip():
            start = cursor.position
            yield from cursor.skips(",")
            if not (yield from self._closers(form.section_close)):
                cursor.rewind(start)
            if cursor.end is End.CUT and (yield from self._is_cut_in(form.section_close)):
                cursor.rest()

    def withdraw(self, count: int) -> None:
        """Keeps only the first `count` calls."""
        del self.calls[count:]
        if self._begun > count:
            self._begun = count
            self.pieces.append(CallPiece(count, withdrawn=True))

    def _call(self, form: CallForm, opener: str, must_be_offered: bool) -> Step[None]:
        cursor = self._cursor
        self._name, self._arguments = "", []
        yield from cursor.space()
        if must_be_offered and opener.startswith("{name}") and not (yield from cursor.sees_text(self._plan.tool_names)):
            raise NoCallError
        found = yield from cursor.expect(marker(opener))
        if form.name_in_json:
            yield from self._whole_object(form, must_be_offered)
            yield from self._close(form, is_whole=True)
        else:
            if must_be_offered and not (yield from cursor.peek()):
                raise NoCallError
            self._begin(found["name"], must_be_offered)
            yield from self._arguments_and_close(form)

    def _arguments_and_close(self, form: CallForm) -> Step[None]:
        types = self._plan.argument_types.get(self._name, {})
        literals = Literals(self._cursor, form.syntax, form.quote)
        is_whole = True
        if form.syntax == "tags":
            tags = Tags(self._cursor, form, types)
            yield from tags.read(self._emit)
            # Tags have no bracket that shows the last argument. A name alone may be a word of prose.
            has_all = bool(types) and all(key in tags.keys for key in types if "/" not in key)
            is_whole = bool(tags.keys)
            if (yield from self._cursor.sees_end()) and self._cursor.end is not End.DONE:
                is_whole = has_all
        elif form.syntax == "python":
            yield from literals.keywords(self._emit, types)
        elif form.syntax == "gemma":
            yield from literals.object(self._emit, types)
        elif form.syntax == "json":
            yield from self._json_arguments(literals, self._emit, may_be_null=False)
        else:
            self._emit("{}")
            is_whole = False
        yield from self._close(form, is_whole)

    def _whole_object(self, form: CallForm, must_be_offered: bool) -> Step[None]:
        """`{"name": ..., "arguments": ...}`, in any order."""
        literals = Literals(self._cursor)
        if not (yield from self._cursor.skips("{")):
            raise NoCallError
        keys: list[str] = []
        early: list[str] = []
        has_arguments = False
        while (yield from literals.has_more("}", len(keys))):
            key = yield from literals.key()
            keys.append(key)
            if key == form.name_key and not self._name:
                self._begin((yield from literals.string()), must_be_offered)
                self._emit("".join(early))
            elif key in (form.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(literals, self._emit if self._name else early.append)
            elif must_be_offered and key not in _LABEL_KEYS and not (self._name and has_arguments):
                raise NoCallError
            else:
                yield from literals.value(lambda _: None)
        if not self._name:
            raise NoCallError
        if not has_arguments:
            if not set(keys) <= {form.name_key, *_LABEL_KEYS}:
                # The arguments may be under a key that is not known. A call without them would be a wrong one.
                raise NoCallError
            self._emit("{}")

    def _json_arguments(self, literals: Literals, emit: Emit, may_be_null: bool = True) -> Step[None]:
        yield from self._cursor.space()
        char = yield from self._cursor.peek()
        if char == "{":
            yield from literals.object(emit, {})
            return
        if char != '"' and not may_be_null:
            raise NoCallError
        parts: list[str] = []
        yield from literals.value(parts.append)
        value = json.loads("".join(parts))
        if value is None or value == "":
            value = {}
        elif isinstance(value, str):
            value, _ = literal_at(value, syntax="json")
        if not isinstance(value, dict):
            raise NoCallError
        emit(as_json(value))

    def _close(self, form: CallForm, is_whole: bool) -> Step[None]:
        """Models leave closing tags out before the next call, and at the end of their turn."""
        cursor = self._cursor
        count = yield from self._closers(form.close)
        wanted = len(pieces_of(form.close))
        if count < wanted and (yield from self._is_cut_in(form.close)) and cursor.end is End.CUT:
            raise NoCallError
        if not count and (wanted or form.syntax == "tags"):
            following = [*pieces_of(form.section_close)[:1]]
            if form.open.strip():
                following.append(marker(form.separator + form.open))
            goes_on = yield from cursor.sees(following)
            ends = (yield from cursor.sees_end()) and cursor.end is not End.CUT
            if not (goes_on and not wanted) and not (is_whole and (goes_on or ends)):
                raise NoCallError
        arguments = "".join(self._arguments)
        schema = self._plan.strict_schemas.get(self._name)
        if schema is not None and not fits(arguments, schema):
            cursor.ran_out = False
            raise NoCallError
        self.calls.append(ToolCall(self._name, arguments))

    def _closers(self, closer: str) -> Step[int]:
        """Passes those of a marker's tags that come next, and counts them."""
        count = 0
        for piece in pieces_of(closer):
            if (yield from self._cursor.sees([piece])):
                yield from self._cursor.expect(piece)
                count += 1
        return count

    def _is_cut_in(self, closer: str) -> Step[bool]:
        """Whether the reply ends here, or inside one of a marker's tags."""
        self._cursor.ran_out = False
        yield from self._cursor.sees(pieces_of(closer))
        return self._cursor.ran_out

    def _begin(self, name: str, must_be_offered: bool) -> None:
        if not name or (must_be_offered and name not in self._plan.tool_names):
            raise NoCallError
        self._name = name
        self._begun = len(self.calls) + 1
        self.pieces.append(CallPiece(len(self.calls), name))

    def _emit(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self.pieces.append(CallPiece(len(self.calls), arguments=text))
