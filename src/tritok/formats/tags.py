"""Reads arguments that each stand in tags of their own, and gives them out as JSON while they arrive."""

import html
from collections.abc import Collection, Sequence

from tritok.formats.cursor import Cursor, End, Marker, NoCallError, Step, all_but, marker, pieces_of
from tritok.formats.literals import MOST_DEPTH, Emit, Literals, Types, as_json, json_at, typed
from tritok.formats.spec import CallForm
from tritok.formats.spellings import without_type

# The tag of each item of a list that is written as tags. It is also the item's step in a path of `Types`.
ITEM = "item"
_NOT_STRING = ("integer", "number", "boolean", "array", "object", "null")


class Tags:
    def __init__(self, cursor: Cursor, form: CallForm, types: Types) -> None:
        self._cursor = cursor
        self._form = form
        self._types = types
        self._open = marker(form.argument_open)
        self._openers = [marker(text) for text in dict.fromkeys((form.argument_open, without_type(form.argument_open)))]
        self._close = marker(form.argument_close)
        self._call_close = pieces_of(form.close) + pieces_of(form.section_close)
        self._next_call = [marker(form.opening)] if form.opening.strip() else []
        if form.section_open and form.open.strip():
            self._next_call.append(marker(form.separator + form.open))
        # The white space that the format puts on each side of a value.
        self._before = form.argument_open[len(form.argument_open.rstrip()) :]
        self._after = form.argument_close[: len(form.argument_close) - len(form.argument_close.lstrip())]
        # What is left of the closing tag when the model leaves it out.
        self._gap = self._after or form.argument_close[len(form.argument_close.rstrip()) :]
        self._lacks_closer = False
        firsts = [each.first for each in (self._open, self._close, *self._call_close[:1])]
        self._plain = all_but("".join(firsts) + "\n")
        self._is_cut_in_opener = False
        self.keys: list[str] = []

    def read(self, emit: Emit) -> Step[None]:
        emit("{")
        while True:
            start = self._cursor.position
            found = yield from self._opener()
            if found is None:
                if self._is_cut_in_opener:
                    raise NoCallError
                self._cursor.rewind(start)
                break
            key = found["key"].strip()
            if key in self.keys:
                # Most likely a second call, whose first one lost its closing tags.
                raise NoCallError
            emit(f"{', ' if self.keys else ''}{as_json(key)}: ")
            self.keys.append(key)
            if self._form.nests:
                emit((yield from self._nested(key, key, 0)))
            else:
                yield from self._value(emit, self._allowed(key, found.get("type")))
        emit("}")

    def _opener(self) -> Step[dict[str, str] | None]:
        yield from self._cursor.space()
        if (yield from self._cursor.sees(self._call_close[:1])):
            return None
        self._cursor.ran_out = False
        found = yield from self._take_opener()
        self._is_cut_in_opener = self._cursor.ran_out and self._cursor.end is End.CUT
        if found is not None and self._before and (yield from self._cursor.sees_text([self._before])):
            self._cursor.advance(len(self._before))
        return found

    def _take_opener(self) -> Step[dict[str, str] | None]:
        for opener in self._openers:
            if (found := (yield from self._cursor.take(opener))) is not None:
                return found
        return None

    def _allowed(self, key: str, type_word: str | None) -> Sequence[str]:
        """The schema's types, narrowed by the type that the model gave."""
        allowed = self._types.get(key, ())
        if type_word is None:
            return allowed
        said: Sequence[str] = _NOT_STRING
        if type_word == self._form.type_words.get("string", "string"):
            said = ("string",)
        return [kind for kind in said if kind in allowed] or allowed or said

    def _value(self, emit: Emit, allowed: Sequence[str]) -> Step[None]:
        if self._form.escaping == "json":
            # Such a value shows its own end.
            yield from Literals(self._cursor).value(emit)
            if (yield from self._cursor.sees([self._close])):
                yield from self._cursor.expect(self._close)
        elif list(allowed) == ["string"] and not self._form.escaping:
            emit('"')
            yield from self._text(lambda text: emit(as_json(text)[1:-1]))
            emit('"')
        else:
            parts: list[str] = []
            yield from self._text(parts.append)
            emit(self._decoded("".join(parts), allowed))

    def _decoded(self, raw: str, allowed: Sequence[str]) -> str:
        if self._form.escaping == "json":
            value, end = json_at(raw)
            if raw[end:].strip():
                raise NoCallError
            return value
        if self._form.escaping == "xml":
            raw = html.unescape(raw)
        elif self._form.escaping == "cdata" and raw.startswith("<![CDATA[") and raw.endswith("]]>"):
            raw = raw.removeprefix("<![CDATA[").removesuffix("]]>")
        return typed(raw, allowed)

    def _text(self, emit: Emit) -> Step[None]:
        """A value's text. Its end is held back, since that may be the format's own white space."""
        cursor, held, starts_line = self._cursor, "", True
        while True:
            text = cursor.available(self._plain)
            if not text:
                char = yield from cursor.peek()
                if not char:
                    raise NoCallError
                if self._plain.fullmatch(char):
                    continue
                if (yield from self._ends_value(starts_line)):
                    emit(held.removesuffix(self._gap if self._lacks_closer else self._after))
                    return
                text = cursor.advance()
            starts_line = text == "\n"
            held += text
            ready = max(0, len(held) - len(self._gap))
            emit(held[:ready])
            held = held[ready:]

    def _ends_value(self, starts_line: bool) -> Step[bool]:
        """A value may hold any tag, so one ends it only where the call goes on properly after it."""
        cursor, start = self._cursor, self._cursor.position
        self._lacks_closer = False
        if not self._close.text:
            # A line break is all that closes a value, or else the next tag alone does.
            if "\n" in self._after and (yield from cursor.peek()) != "\n":
                return False
            return (yield from self._is_followed_by([*self._openers, *self._call_close]))
        if (yield from cursor.take(self._close)) is not None:
            if (yield from self._is_followed_by([*self._openers, *self._call_close])):
                return True
            cursor.rewind(start)
            return False
        # The model may have left the closing tag out.
        self._lacks_closer, ends = True, False
        found = yield from self._take_opener()
        if found is not None:
            key = found["key"].strip()
            ends = bool(self._open.first) and (starts_line or (key not in self.keys and self._is_listed(key)))
        elif (yield from cursor.take_any(self._call_close[:1])):
            ends = yield from cursor.sees([*self._call_close[1:2], *self._next_call])
            # A reply that was cut here may have been in the middle of the value.
            ends = ends or ((yield from cursor.sees_end()) and cursor.end is End.DONE)
        cursor.rewind(start)
        return ends

    def _is_listed(self, key: str) -> bool:
        return key in self._types or not self._types

    def _is_followed_by(self, markers: Collection[Marker]) -> Step[bool]:
        return (yield from self._cursor.sees([*markers, *self._next_call])) or (yield from self._cursor.sees_end())

    def _nested(self, key: str, path: str, depth: int) -> Step[str]:
        """The JSON for a value whose closing tag repeats its key, and which may hold more tags."""
        cursor, allowed = self._cursor, self._types.get(path, ())
        if depth > MOST_DEPTH:
            raise NoCallError
        closer = self._form.argument_close.replace("{key}", key).strip()
        members: list[tuple[str, str]] = []
        while list(allowed) != ["string"] and not (yield from self._sees_closer(closer)):
            start = cursor.position
            found = yield from self._opener()
            if found is None:
                cursor.rewind(start)
                break
            inner = found["key"]
            members.append((inner, (yield from self._nested(inner, f"{path}/{inner}", depth + 1))))
        raw = yield from self._up_to(closer)
        if members and raw.strip():
            raise NoCallError
        if not members and (raw.strip() or not {"array", "object"}.intersection(allowed) or "string" in allowed):
            return self._decoded(raw.removesuffix(self._after), allowed)
        if all(inner == ITEM for inner, _ in members) and ("array" in allowed or "object" not in allowed):
            return "[" + ", ".join(value for _, value in members) + "]"
        return "{" + ", ".join(f"{as_json(inner)}: {value}" for inner, value in members) + "}"

    def _sees_closer(self, closer: str) -> Step[bool]:
        start = self._cursor.position
        yield from self._cursor.space()
        found = yield from self._cursor.sees_text([closer])
        self._cursor.rewind(start)
        return found

    def _up_to(self, closer: str) -> Step[str]:
        cursor, plain, parts = self._cursor, all_but(closer[0]), []
        while True:
            parts.append((yield from cursor.run(plain)))
            if (yield from cursor.sees_text([closer])):
                cursor.advance(len(closer))
                return "".join(parts)
            if not (yield from cursor.peek()):
                raise NoCallError
            parts.append(cursor.advance())
