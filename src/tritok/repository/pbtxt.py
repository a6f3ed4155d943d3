"""Reads `config.pbtxt` with the standard library, NVIDIA's unfilled templates included."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritok.errors import TritokError, show
from tritok.support.parsing import decode_text

VARIABLE = re.compile(r"\$\{[^}\n]*\}")
_TOKEN = re.compile(
    r"""(?P<skip>[ \t-\r]+|\#.*)|(?P<text>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
    r"|(?P<word>(?:\$\{[^}\n]*\}|[\w.+-])+)|(?P<mark>[{}<>\[\],;:])|(?P<stray>.)"
)
_SOUND_ESCAPES = re.compile(r"""(?:[^\\]|\\(?:[abfnrtv\\?'"0-7]|[xX][0-9a-fA-F]|[uU][0-9a-fA-F]{4}))*""")
_INTEGER = re.compile(r"-?(?:(?P<hex>0[xX][0-9a-fA-F]{1,20})|(?P<octal>0[0-7]{0,30})|[1-9][0-9]{0,30})")
_TRUE = ("true", "True", "t", "1")
_CLOSERS = {"{": "}", "<": ">"}
_DEEPEST = 32


@dataclass(frozen=True)
class Value:
    text: str
    line: int
    quoted: bool = False

    @property
    def integer(self) -> int | None:
        match = _INTEGER.fullmatch(self.text)
        if self.quoted or not match:
            return None
        if match["octal"]:
            return int(self.text, 8)
        return int(self.text, 0)


@dataclass
class Block:
    fields: list[tuple[str, Value | Block]] = field(default_factory=list)
    line: int = 1

    def has(self, name: str) -> bool:
        return any(key == name for key, _ in self.fields)

    def message(self, name: str) -> Block:
        """An empty one if it is absent."""
        return next(iter(self.messages(name)), Block(line=self.line))

    def integers(self, name: str) -> list[int]:
        numbers = (value.integer for key, value in self.fields if key == name and isinstance(value, Value))
        return [number for number in numbers if number is not None]

    def integer(self, name: str) -> int:
        """0 if it is absent, as in protobuf."""
        return next(reversed(self.integers(name)), 0)

    def is_true(self, name: str) -> bool:
        return self.text(name) in _TRUE

    def mapping(self, name: str) -> dict[str, str]:
        """A map of strings, such as `input_map`."""
        return {entry.text("key"): entry.text("value") for entry in self.messages(name)}

    def messages(self, name: str) -> list[Block]:
        return [value for key, value in self.fields if key == name and isinstance(value, Block)]

    def value(self, name: str) -> Value:
        found = (value for key, value in reversed(self.fields) if key == name and isinstance(value, Value))
        return next(found, Value("", 0))

    def text(self, name: str) -> str:
        return self.value(name).text

    def values(self) -> Iterator[Value]:
        """Every scalar, at any depth."""
        for _, value in self.fields:
            yield from value.values() if isinstance(value, Block) else [value]

    def parameters(self) -> dict[str, Value]:
        entries = self.messages("parameters")
        return {entry.text("key"): v.value("string_value") for entry in entries for v in entry.messages("value")}

    def parameter(self, name: str) -> str:
        """Empty if it is absent or unfilled."""
        value = self.parameters().get(name)
        return value.text if value and not VARIABLE.search(value.text) else ""


def read(path: Path) -> Block:
    """Raises `TritokError`."""
    try:
        return _Parser(decode_text(path.read_bytes(), errors="replace")).message("", 0)
    except OSError as error:
        raise TritokError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise TritokError(f"{path}:{error}.") from None


class _Parser:
    """As strict as Triton's own about colons, commas and escapes."""

    def __init__(self, source: str) -> None:
        self._tokens: list[Value] = []
        line = 1
        for match in _TOKEN.finditer(source):
            if match["stray"]:
                raise ValueError(f"{line} has a stray {match[0]!r}")
            if match["text"]:
                if not _SOUND_ESCAPES.fullmatch(match[0]):
                    raise ValueError(f"{line} has a backslash that starts no escape. Write it twice")
                self._tokens.append(Value(_unescape(match[0][1:-1]), line, quoted=True))
            elif not match["skip"]:
                self._tokens.append(Value(match[0], line))
            line += match[0].count("\n")
        self._tokens.append(Value("", line))
        self._tokens.reverse()

    def _takes(self, mark: str) -> bool:
        found = self._tokens[-1].text == mark and not self._tokens[-1].quoted
        if found:
            self._tokens.pop()
        return found

    def _misplaced(self, expected: str) -> ValueError:
        token = self._tokens[-1]
        shown = token.text or "the end of the file"
        if token.quoted:
            shown = show(token.text)
        return ValueError(f"{token.line} has {shown} where {expected} belongs")

    def _word(self, expected: str) -> Value:
        token = self._tokens[-1]
        if token.quoted or token.text in ("", *"{}<>[],;:"):
            raise self._misplaced(expected)
        return self._tokens.pop()

    def message(self, closer: str, depth: int) -> Block:
        if depth > _DEEPEST:
            raise ValueError(f"{self._tokens[-1].line} is nested too deeply")
        message = Block()
        while not self._takes(closer):
            name = self._word("a field's name")
            if VARIABLE.search(name.text):
                message.fields.append(("", name))
                continue
            has_colon = self._takes(":")
            if self._takes("["):
                items = self._list(depth)
            else:
                items = [self._item(depth)]
            if not has_colon and any(isinstance(item, Value) for item in items):
                raise ValueError(f"{name.line} has no colon after {name.text}")
            message.fields += [(name.text, item) for item in items]
            if not self._takes(";"):
                self._takes(",")
        return message

    def _list(self, depth: int) -> list[Value | Block]:
        items: list[Value | Block] = []
        while not self._takes("]"):
            if items and not self._takes(","):
                raise self._misplaced("a comma or ]")
            items.append(self._item(depth))
        return items

    def _item(self, depth: int) -> Value | Block:
        line = self._tokens[-1].line
        for opener, closer in _CLOSERS.items():
            if self._takes(opener):
                return replace(self.message(closer, depth + 1), line=line)
        if not self._tokens[-1].quoted:
            return self._word("a value")
        # Strings side by side are one string.
        text = ""
        while self._tokens[-1].quoted:
            text += self._tokens.pop().text
        return Value(text, line, quoted=True)


def _unescape(text: str) -> str:
    """An escape stands for a byte of UTF-8."""

    def replacement(match: re.Match[bytes]) -> bytes:
        return codecs.decode(match[0], "unicode_escape").encode("utf-8" if match[1] else "latin-1", "replace")

    escape = rb"""\\(?:(u[0-9a-fA-F]{4})|x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|[abfnrtv\\'"])"""
    return re.sub(escape, replacement, text.encode()).decode(errors="replace")
