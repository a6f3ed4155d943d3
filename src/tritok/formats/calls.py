"""Reads one run of tool calls, in any `CallForm`."""

import contextlib
import json
from typing import NamedTuple

from tritok.contract.prompt import ReplyPlan
from tritok.formats.cursor import Cursor, End, NoCallError, Step, marker, pieces_of
from tritok.formats.literals import Emit, Literals, Types, ignore, json_at
from tritok.formats.schemas import fits
from tritok.formats.spec import CallForm
from tritok.formats.spellings import Entry, inner_opener, offered_name, self_closing, without_name_prefix
from tritok.formats.tags import Tags

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("type", "id")
# Models that also know JSON calls may put all the arguments into one with such a name.
_WRAPPER_KEYS = (*_ARGUMENT_KEYS, "input")
_SEPARATORS = (marker(";"), marker(","))


class ToolCall(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str
    # The id that the model wrote, if any. Where the id has the tool's name in it, this is only what follows that.
    id: str = ""


class CallPiece(NamedTuple):
    """What is new in the call that has this number. Its first piece has the name, and the others its arguments."""

    number: int
    name: str = ""
    arguments: str = ""
    # This call, and any after it, turned out to be none. Their numbers will be used again.
    withdrawn: bool = False
    # With the name: `ToolCall.id` if it is known by now, and whether it is expected later in the call.
    id: str = ""
    id_follows: bool = False


class CallReader:
    def __init__(self, cursor: Cursor, plan: ReplyPlan) -> None:
        self._cursor = cursor
        self._plan = plan
        self.calls: list[ToolCall] = []
        self.pieces: list[CallPiece] = []
        # How many calls have given out a piece.
        self._begun = 0
        self._name = ""
        self._id = ""
        self._arguments: list[str] = []
        # While the arguments may be in a wrapper, they are held back: how they would then start, and how they do.
        self._wrapper_starts: list[str] = []
        self._start = ""

    @property
    def has_named_a_tool(self) -> bool:
        """Whether the call that was tried last got as far as its name."""
        return bool(self._name)

    def run(self, entry: Entry) -> Step[None]:
        """Reads as many calls as follow one another. Raises `NoCallError` if there is not even one."""
        cursor, form = self._cursor, entry.form
        self._name = ""
        yield from cursor.expect(marker(entry.section_open))
        yield from self._call(entry, entry.open, entry.needs_offered_name)
        inner = inner_opener(form)
        while True:
            start = cursor.position
            cursor.ran_out = False
            try:
                yield from cursor.space()
                if not form.separator.strip() or (yield from cursor.take(marker(form.separator))) is None:
                    yield from self._other_separator(form)
                if (yield from cursor.at_end()):
                    return
                if inner and (yield from cursor.sees([marker(inner), marker(self_closing(form, inner) or inner)])):
                    # The model has put several calls into one outer tag.
                    yield from self._call(entry, inner, must_be_offered=True)
                else:
                    yield from self._call(entry, form.open, form.is_bare or entry.is_borrowed)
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

    def _other_separator(self, form: CallForm) -> Step[None]:
        if not form.open.lstrip().startswith((";", ",")):
            yield from self._cursor.take_any(_SEPARATORS)

    def _call(self, entry: Entry, opener: str, must_be_offered: bool) -> Step[None]:
        cursor, form = self._cursor, entry.form
        self._name, self._id, self._arguments = "", "", []
        yield from cursor.space()
        starts_with_name = opener.startswith("{name}") and opener.count("{name}") == 1
        if must_be_offered and starts_with_name and not (yield from cursor.sees_text(self._plan.tool_names)):
            raise NoCallError
        if (whole := self_closing(form, opener)) and (found := (yield from cursor.take(marker(whole)))):
            self._begin(form, found["name"], must_be_offered)
            self._emit("{}")
            yield from self._closers(form.close)
            self._finish()
            return
        found = yield from cursor.take(marker(opener))
        if found is None:
            found = yield from cursor.expect(marker(without_name_prefix(opener)))
        if form.has_call_id:
            self._id = found.get("id", "")
        if form.name_in_json:
            yield from self._whole_object(entry, must_be_offered)
            yield from self._close(form, is_whole=True)
        else:
            if must_be_offered and not (yield from cursor.peek()):
                raise NoCallError
            self._begin(form, found["name"], must_be_offered)
            yield from self._arguments_and_close(form)

    def _arguments_and_close(self, form: CallForm) -> Step[None]:
        types = self._plan.argument_types.get(self._name, {})
        literals = Literals(self._cursor, form.syntax, form.quote)
        is_whole = True
        bracket = yield from self._other_bracket(form)
        if bracket == "(":
            yield from literals.keywords(self._emit, types)
        elif bracket == "{":
            syntax = "json" if form.syntax == "tags" else "gemma"
            yield from Literals(self._cursor, syntax).object(self._emit, types)
        elif form.syntax == "tags":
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

    def _other_bracket(self, form: CallForm) -> Step[str]:
        """The bracket that starts the arguments, if it is another syntax's. Only a marked call may have one."""
        bracket = {"gemma": "(", "python": "{", "tags": "{"}.get(form.syntax, "")
        is_marked = not form.is_bare or form.open.count("{name}") > 1
        if not (bracket and is_marked) or (form.syntax == "tags" and marker(form.argument_open).first in ("", "{")):
            return ""
        return bracket if (yield from self._cursor.sees([marker(bracket)])) else ""

    def _whole_object(self, entry: Entry, must_be_offered: bool) -> Step[None]:
        """`{"name": ..., "arguments": ...}`, in any order."""
        form, literals = entry.form, Literals(self._cursor)
        if not (yield from self._cursor.skips("{")):
            raise NoCallError
        keys: list[str] = []
        early: list[str] = []
        has_arguments = False
        while (yield from literals.has_more("}", len(keys))):
            key = yield from literals.key()
            keys.append(key)
            if key == form.name_key and not self._name:
                self._begin(form, (yield from literals.string()), must_be_offered)
                self._emit("".join(early))
            elif key in (form.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(literals, self._emit if self._name else early.append)
            elif must_be_offered and key not in _LABEL_KEYS and not (self._name and has_arguments):
                raise NoCallError
            elif key == "id" and (yield from self._cursor.peek()) == '"':
                self._id = yield from literals.string()
            else:
                yield from literals.value(ignore)
        if not self._name:
            raise NoCallError
        if not has_arguments:
            if entry.needs_arguments or not set(keys) <= {form.name_key, *_LABEL_KEYS}:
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
        text = "{}"
        if value is not None and value != "":
            text = json_at(value, syntax="json")[0] if isinstance(value, str) else ""
        if not text.startswith("{"):
            raise NoCallError
        emit(text)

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
        self._finish()

    def _finish(self) -> None:
        arguments = "".join(self._arguments)
        if self._wrapper_starts:
            arguments = _unwrapped(arguments, self._plan.argument_types[self._name])
            self.pieces.append(CallPiece(len(self.calls), arguments=arguments))
        schema = self._plan.strict_schemas.get(self._name)
        if schema is not None and not fits(arguments, schema):
            self._cursor.ran_out = False
            raise NoCallError
        self.calls.append(ToolCall(self._name, arguments, self._id))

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

    def _begin(self, form: CallForm, name: str, must_be_offered: bool) -> None:
        name = offered_name(name, self._plan.tool_names)
        if not name or (must_be_offered and name not in self._plan.tool_names):
            raise NoCallError
        self._name = name
        self._begun = len(self.calls) + 1
        self.pieces.append(CallPiece(len(self.calls), name, id=self._id, id_follows=form.id_follows and not self._id))
        types = self._plan.argument_types.get(name)
        self._wrapper_starts, self._start = [], ""
        if types is not None and form.syntax != "json":
            self._wrapper_starts = [f'{{"{key}"' for key in _WRAPPER_KEYS if key not in types]

    def _emit(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        if self._wrapper_starts:
            start = self._start = (self._start + "".join(text.split()))[:16]
            if any(each.startswith(start) or start.startswith(each) for each in self._wrapper_starts):
                return
            self._wrapper_starts, text = [], "".join(self._arguments)
        self.pieces.append(CallPiece(len(self.calls), arguments=text))


def _unwrapped(arguments: str, types: Types) -> str:
    """The value of the only argument, if that is an object of the tool's own arguments. Otherwise `arguments`."""
    outer = json.loads(arguments)
    if len(outer) == 1:
        [value] = outer.values()
        with contextlib.suppress(NoCallError):
            inner = json_at(value)[0] if isinstance(value, str) else json_at(arguments, arguments.index(":") + 1)[0]
            if inner.startswith("{") and all(key in types for key in json.loads(inner)):
                return inner
    return arguments
