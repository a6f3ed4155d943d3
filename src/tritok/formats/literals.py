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
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ZERO_PADDED = re.compile(r"([+-]?)(0[0-9]+)")
_BARE_VALUE = re.compile(r"[^,{}\[\]<\n]*")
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


def ignore(text: str) -> None:
    """An `Emit` for what is only passed."""


class Literals:
    """`syntax` is a `CallForm`'s. Each takes Python's quotes and constants, since models mix them into JSON.

    In the syntax `json`, what is valid JSON is given out exactly as it was written.
    """

    def __init__(self, cursor: Cursor, syntax: str = "json", quote: str = "") -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._quote = quote
        # Whether it reads a call's keywords, where `07` is a number.
        self._in_keywords = False

    def value(self, emit: Emit, depth: int = 0) -> Step[None]:
        cursor = self._cursor
        if depth > MOST_DEPTH:
            raise NoCallError
        if (yield from self._at_string()):
            yield from self._string(emit)
            return
        char = yield from cursor.peek()
        if char == "{":
            yield from self.object(emit, {}, depth)
        elif char == "[" or (char == "(" and self._syntax == "python"):
            emit("[")
            cursor.advance()
            count = 0
            while (yield from self.has_more(_CLOSERS[char], count, emit)):
                yield from self.value(emit, depth + 1)
                count += 1
            emit("]")
        else:
            emit((yield from self._unquoted(depth, ())))

    def object(self, emit: Emit, types: Types, depth: int = 0) -> Step[None]:
        if not (yield from self._cursor.skips("{")):
            raise NoCallError
        emit("{")
        count = 0
        while (yield from self.has_more("}", count, emit)):
            key = yield from self.key(emit)
            yield from self._member(emit, types.get(key, ()), depth)
            count += 1
        emit("}")

    def keywords(self, emit: Emit, types: Types) -> Step[None]:
        """`(port="Oslo", days=2)`. Some templates teach their models to leave the commas out."""
        cursor = self._cursor
        if not (yield from cursor.skips("(")):
            raise NoCallError
        self._in_keywords = True
        emit("{")
        count = 0
        while not (yield from cursor.skips(")")):
            key = yield from cursor.run(_WORD)
            has_sign = (yield from cursor.skips("=")) or (self._syntax == "gemma" and (yield from cursor.skips(":")))
            if not key or not has_sign:
                raise NoCallError
            emit(f"{', ' if count else ''}{as_json(key)}: ")
            yield from self._member(emit, types.get(key, ()), 0, keywords=types)
            yield from cursor.skips(",")
            count += 1
        emit("}")

    def has_more(self, closer: str, count: int, emit: Emit = ignore) -> Step[bool]:
        """Passes the comma before an item, or else the bracket after the last. It gives out all but the bracket."""
        cursor = self._cursor
        gap = yield from self._space()
        if (yield from cursor.skips(closer)):
            emit(gap)
            return False
        if count:
            if not (yield from cursor.skips(",")):
                raise NoCallError
            gap += "," + (yield from self._space(" "))
            if (yield from cursor.skips(closer)):
                return False
        emit(gap)
        return True

    def key(self, emit: Emit = ignore) -> Step[str]:
        """A key, and the colon after it."""
        parts: list[str] = []
        if (yield from self._at_string()):
            yield from self._string(parts.append)
        elif self._syntax == "gemma":
            parts.append(as_json((yield from self._cursor.run(_BARE_KEY)).strip()))
        else:
            raise NoCallError
        key = "".join(parts)
        gap = yield from self._space()
        if not (yield from self._cursor.skips(":")):
            raise NoCallError
        emit(key + gap + ":" + (yield from self._space(" ")))
        return str(json.loads(key))

    def string(self) -> Step[str]:
        if not (yield from self._at_string()):
            raise NoCallError
        parts: list[str] = []
        yield from self._string(parts.append)
        return str(json.loads("".join(parts)))

    def _space(self, usual: str = "") -> Step[str]:
        """Passes white space. Returns it where JSON keeps it, and otherwise `usual`."""
        space = yield from self._cursor.space()
        if self._syntax == "json" and not space.strip(" \t\r\n"):
            return space
        return usual

    def _member(self, emit: Emit, allowed: Sequence[str], depth: int, keywords: Types | None = None) -> Step[None]:
        if not (yield from self._at_string()):
            if (yield from self._cursor.peek()) in "{[(":
                yield from self.value(emit, depth + 1)
            else:
                emit((yield from self._unquoted(depth + 1, allowed)))
        elif allowed and "string" not in allowed:
            # Some templates put every value in quotes, and so do their models.
            emit(typed((yield from self.string()), allowed))
        else:
            yield from self._string(emit, keywords)

    def _unquoted(self, depth: int, allowed: Sequence[str]) -> Step[str]:
        """A number or a constant. In the syntax `gemma`, whose keys have no quotes, a string may lack them too."""
        may_be_string = self._syntax == "gemma" and not (self._in_keywords and depth == 1)
        word = (yield from self._cursor.run(_BARE_VALUE if may_be_string else _WORD)).strip()
        padded = _ZERO_PADDED.fullmatch(word)
        if padded and (self._in_keywords or may_be_string):
            if "string" in allowed or (may_be_string and not allowed):
                return as_json(word)
            word = padded[1] + (padded[2].lstrip("0") or "0")
        try:
            return _scalar(word)
        except NoCallError:
            # With a colon after a space, it may as well be two arguments that lost their comma.
            if not (may_be_string and word) or re.search(r"\s\w+:", word):
                raise
            return as_json(word)

    def _at_string(self) -> Step[bool]:
        yield from self._cursor.space()
        if self._quote and (yield from self._cursor.sees_text([self._quote])):
            return True
        return (yield from self._cursor.peek()) in _INSIDE

    def _string(self, emit: Emit, keywords: Types | None = None) -> Step[None]:
        """Gives out a string with its quotes. With a call's `keywords`, it may hold its own kind of quote."""
        cursor = self._cursor
        emit('"')
        if self._quote and (yield from cursor.take(marker(self._quote))) is not None:
            yield from self._raw_string(emit)
            emit('"')
            return
        quote = yield from cursor.peek()
        is_triple = self._in_keywords and (yield from cursor.sees_text([quote * 3]))
        cursor.advance(3 if is_triple else 1)
        last, is_nested = "", False
        while True:
            text = cursor.available(_INSIDE[quote])
            emit(_escape(text))
            last = text[-1:] or last
            char = yield from cursor.peek()
            if not char:
                raise NoCallError
            if is_triple and (yield from cursor.sees_text([quote * 3])):
                cursor.advance(3)
                break
            cursor.advance()
            if char == "\\":
                emit((yield from self._escaped(is_json=self._syntax == "json" and quote == '"')))
            elif char != quote or is_triple:
                emit(_escape(char))
            elif keywords is None or not (is_nested or (yield from self._string_goes_on(last, keywords))):
                break
            else:
                is_apostrophe = last.isalpha() and (yield from cursor.peek()).isalpha()
                if not is_apostrophe:
                    is_nested = not is_nested
                emit(_escape(char))
            last = char
        emit('"')

    def _string_goes_on(self, last: str, keywords: Types) -> Step[bool]:
        """After an unescaped quote, with `last` before it: whether that opens a quotation, or is an apostrophe.

        Wherever Python itself could go on from there, the string has ended.
        """
        cursor, start = self._cursor, self._cursor.position
        space = yield from cursor.space()
        char = yield from cursor.peek()
        word = yield from cursor.run(_WORD)
        is_keyword = bool(word) and (word in keywords or not keywords) and (yield from cursor.skips("="))
        cursor.rewind(start)
        if is_keyword or char in ",)" or (space and char == "+"):
            return False
        return last in (" ", "(", "[", "=") or not (space or char in "+.%")

    def _raw_string(self, emit: Emit) -> Step[None]:
        cursor, inside = self._cursor, all_but(self._quote[0])
        while True:
            emit(_escape(cursor.available(inside)))
            if (yield from cursor.take(marker(self._quote))) is not None:
                return
            if not (yield from cursor.peek()):
                raise NoCallError
            emit(_escape(cursor.advance()))

    def _escaped(self, is_json: bool) -> Step[str]:
        """Passes what follows a backslash, and returns the whole escape as JSON writes it."""
        cursor = self._cursor
        char = yield from cursor.peek()
        if char in _ESCAPES:
            cursor.advance()
            return "\\/" if is_json and char == "/" else _escape(_ESCAPES[char])
        if is_json and char != "u":
            raise NoCallError
        if char not in _HEX_DIGITS:
            return _escape("\\")
        digits = yield from self._hex_digits(_HEX_DIGITS[cursor.advance()])
        written, point = "\\u" + digits, int(digits, 16)
        if 0xD800 <= point < 0xDC00 and (yield from cursor.peek(2)) == "\\u":
            cursor.advance(2)
            digits = yield from self._hex_digits(4)
            written, low = written + "\\u" + digits, int(digits, 16)
            if 0xDC00 <= low < 0xE000:
                point = 0x10000 + (point - 0xD800) * 0x400 + low - 0xDC00
        if 0xD800 <= point < 0xE000 or point > 0x10FFFF:
            raise NoCallError
        return written if is_json else _escape(chr(point))

    def _hex_digits(self, length: int) -> Step[str]:
        digits = yield from self._cursor.peek(length)
        if not re.fullmatch(f"[0-9a-fA-F]{{{length}}}", digits):
            raise NoCallError
        return self._cursor.advance(length)


def _escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return as_json(text)[1:-1]


def _scalar(word: str) -> str:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if len(word) > 400 or not _NUMBER.fullmatch(word) or re.match(r"[+-]?0[0-9]", word):
        raise NoCallError
    if word.lstrip("+-").isdecimal():
        return word.removeprefix("+")
    if not math.isfinite(float(word)):
        raise NoCallError
    return word if _JSON_NUMBER.fullmatch(word) else repr(float(word))


def json_at(text: str, start: int = 0, syntax: str = "python") -> tuple[str, int]:
    """The JSON for the value that starts at `start` of a whole text, and its end. Raises `NoCallError`."""
    cursor = Cursor()
    cursor.add(text[start:])
    cursor.end = End.DONE
    parts: list[str] = []
    steps: Iterator[None] = Literals(cursor, syntax).value(parts.append)
    next(steps, None)
    return "".join(parts), start + cursor.position


def literal_at(text: str, start: int = 0, syntax: str = "python") -> tuple[Any, int]:
    """As `json_at`, but returns the value itself."""
    value, end = json_at(text, start, syntax)
    return json.loads(value), end


def typed(raw: str, allowed: Sequence[str]) -> str:
    """The JSON for a value that was written without quotes. Only the tool's schema tells "7" from 7."""
    with contextlib.suppress(NoCallError):
        value, end = json_at(raw)
        kinds = _JSON_TYPES.get(type(json.loads(value)), ())
        if not raw[end:].strip() and any(not allowed or kind in allowed for kind in kinds):
            return value
    return as_json(raw)
