"""Reads values written as JSON, as Python or as Gemma writes them, and gives them out as JSON while they arrive."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tritok.formats.cursor import Cursor, End, NoCallError, Step, all_but, marker

Emit = Callable[[str], object]
# Argument -> the JSON types that it may have; none where the schema does not say.
Types = Mapping[str, Sequence[str]]

MOST_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:{}\[\],\n]*")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_INSIDE = {quote: all_but(quote + "\\") for quote in "\"'"}
_CLOSERS = {"[": "]", "(": ")"}
_JSON_TYPES = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Literals:
    """`syntax` is a `CallForm`'s. Each takes Python's quotes and constants, since models mix them into JSON."""

    def __init__(self, cursor: Cursor, syntax: str = "json", quote: str = "") -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._quote = quote

    def value(self, emit: Emit, depth: int = 0) -> Step[None]:
        cursor = self._cursor
        if depth > MOST_DEPTH:
            raise NoCallError
        if (yield from self._at_string()):
            emit('"')
            yield from self._string(lambda text: emit(as_json(text)[1:-1]))
            emit('"')
            return
        char = yield from cursor.peek()
        if char == "{":
            yield from self.object(emit, {}, depth)
        elif char == "[" or (char == "(" and self._syntax == "python"):
            cursor.advance()
            emit("[")
            count = 0
            while (yield from self.has_more(_CLOSERS[char], count)):
                emit(", " if count else "")
                yield from self.value(emit, depth + 1)
                count += 1
            emit("]")
        else:
            emit(_scalar((yield from cursor.run(_WORD))))

    def object(self, emit: Emit, types: Types, depth: int = 0) -> Step[None]:
        if not (yield from self._cursor.skips("{")):
            raise NoCallError
        emit("{")
        count = 0
        while (yield from self.has_more("}", count)):
            key = yield from self.key()
            yield from self._member(emit, key, types, count, depth)
            count += 1
        emit("}")

    def keywords(self, emit: Emit, types: Types) -> Step[None]:
        """`(port="Oslo", days=2)`. Some templates teach their models to leave the commas out."""
        cursor = self._cursor
        if not (yield from cursor.skips("(")):
            raise NoCallError
        emit("{")
        count = 0
        while not (yield from cursor.skips(")")):
            key = yield from cursor.run(_WORD)
            if not key or not (yield from cursor.skips("=")):
                raise NoCallError
            yield from self._member(emit, key, types, count, 0)
            yield from cursor.skips(",")
            count += 1
        emit("}")

    def has_more(self, closer: str, count: int) -> Step[bool]:
        """Passes the comma before an item, or else the bracket after the last."""
        if (yield from self._cursor.skips(closer)):
            return False
        if count and not (yield from self._cursor.skips(",")):
            raise NoCallError
        return not (yield from self._cursor.skips(closer))

    def key(self) -> Step[str]:
        """A key, and the colon after it."""
        if (yield from self._at_string()):
            key = yield from self.string()
        elif self._syntax == "gemma":
            key = (yield from self._cursor.run(_BARE_KEY)).strip()
        else:
            raise NoCallError
        if not (yield from self._cursor.skips(":")):
            raise NoCallError
        return key

    def string(self) -> Step[str]:
        if not (yield from self._at_string()):
            raise NoCallError
        parts: list[str] = []
        yield from self._string(parts.append)
        return "".join(parts)

    def _member(self, emit: Emit, key: str, types: Types, count: int, depth: int) -> Step[None]:
        emit(f"{', ' if count else ''}{as_json(key)}: ")
        allowed = types.get(key, ())
        if allowed and "string" not in allowed and (yield from self._at_string()):
            # Some templates put every value in quotes, and so do their models.
            emit(typed((yield from self.string()), allowed))
        else:
            yield from self.value(emit, depth + 1)

    def _at_string(self) -> Step[bool]:
        yield from self._cursor.space()
        if self._quote and (yield from self._cursor.sees_text([self._quote])):
            return True
        return (yield from self._cursor.peek()) in _INSIDE

    def _string(self, emit: Emit) -> Step[None]:
        cursor = self._cursor
        if self._quote and (yield from cursor.take(marker(self._quote))) is not None:
            yield from self._raw_string(emit)
            return
        quote = cursor.advance()
        while True:
            emit(cursor.available(_INSIDE[quote]))
            char = yield from cursor.peek()
            if not char:
                raise NoCallError
            cursor.advance()
            if char == quote:
                return
            if char == "\\":
                char = yield from self._escaped(is_json=self._syntax == "json" and quote == '"')
            emit(char)

    def _raw_string(self, emit: Emit) -> Step[None]:
        cursor, inside = self._cursor, all_but(self._quote[0])
        while True:
            emit(cursor.available(inside))
            if (yield from cursor.take(marker(self._quote))) is not None:
                return
            if not (yield from cursor.peek()):
                raise NoCallError
            emit(cursor.advance())

    def _escaped(self, is_json: bool) -> Step[str]:
        """The character that follows a backslash."""
        cursor = self._cursor
        char = yield from cursor.peek()
        if char in _ESCAPES:
            return _ESCAPES[cursor.advance()]
        if is_json and char != "u":
            raise NoCallError
        if char not in _HEX_DIGITS:
            return "\\"
        point = yield from self._code_point(_HEX_DIGITS[cursor.advance()])
        if 0xD800 <= point < 0xDC00 and (yield from cursor.peek(2)) == "\\u":
            cursor.advance(2)
            low = yield from self._code_point(4)
            if 0xDC00 <= low < 0xE000:
                point = 0x10000 + (point - 0xD800) * 0x400 + low - 0xDC00
        if 0xD800 <= point < 0xE000 or point > 0x10FFFF:
            raise NoCallError
        return chr(point)

    def _code_point(self, length: int) -> Step[int]:
        digits = yield from self._cursor.peek(length)
        if not re.fullmatch(f"[0-9a-fA-F]{{{length}}}", digits):
            raise NoCallError
        return int(self._cursor.advance(length), 16)


def _scalar(word: str) -> str:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if len(word) > 400 or not _NUMBER.fullmatch(word) or re.match(r"[+-]?0[0-9]", word):
        raise NoCallError
    if word.lstrip("+-").isdecimal():
        return str(int(word))
    if not math.isfinite(float(word)):
        raise NoCallError
    return repr(float(word))


def literal_at(text: str, start: int = 0, syntax: str = "python") -> tuple[Any, int]:
    """The value that starts at `start` of a whole text, and its end. Raises `NoCallError`."""
    cursor = Cursor()
    cursor.add(text[start:])
    cursor.end = End.DONE
    parts: list[str] = []
    steps: Iterator[None] = Literals(cursor, syntax).value(parts.append)
    next(steps, None)
    return json.loads("".join(parts)), start + cursor.position


def typed(raw: str, allowed: Sequence[str]) -> str:
    """The JSON for a value that was written without quotes. Only the tool's schema tells "7" from 7."""
    with contextlib.suppress(NoCallError):
        value, end = literal_at(raw)
        kinds = _JSON_TYPES.get(type(value), ())
        if not raw[end:].strip() and any(not allowed or kind in allowed for kind in kinds):
            return as_json(value)
    return as_json(raw)
