"""Reads `config.pbtxt` with the standard library, NVIDIA's unfilled templates included."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tritok.errors import TritokError

VARIABLE = re.compile(r"\$\{[^}\n]*\}")
_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#.*|[,;:])|(?P<text>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
    r"|(?P<word>(?:\$\{[^}\n]*\}|[\w.+-])+)|(?P<mark>[{}<>\[\]])|(?P<stray>.)"
)
_CLOSERS = {"{": "}", "<": ">"}
_DEEPEST = 32


@dataclass(frozen=True)
class Value:
    text: str
    line: int
    quoted: bool = False


@dataclass
class Block:
    fields: list[tuple[str, Value | Block]] = field(default_factory=list)

    def messages(self, name: str) -> list[Block]:
        return [value for key, value in self.fields if key == name and isinstance(value, Block)]

    def value(self, name: str) -> Value:
        found = (value for key, value in self.fields if key == name and isinstance(value, Value))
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
        return _Parser(path.read_text(encoding="utf-8-sig", errors="replace")).message("", 0)
    except OSError as error:
        raise TritokError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise TritokError(f"{path}:{error}.") from None


class _Parser:
    def __init__(self, source: str) -> None:
        self._tokens: list[Value] = []
        line = 1
        for match in _TOKEN.finditer(source):
            if match["stray"]:
                raise ValueError(f"{line} has a stray {match[0]!r}")
            if match["text"]:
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

    def _word(self, expected: str) -> Value:
        token = self._tokens[-1]
        if not token.quoted and token.text in ("", *"{}<>[]"):
            raise ValueError(f"{token.line} has {token.text or 'the end of the file'} where {expected} belongs")
        return self._tokens.pop()

    def message(self, closer: str, depth: int) -> Block:
        if depth > _DEEPEST:
            raise ValueError(f"{self._tokens[-1].line} is nested too deeply")
        message = Block()
        while not self._takes(closer):
            name = self._word("a field's name")
            if VARIABLE.search(name.text):
                message.fields.append(("", name))
            elif self._takes("["):
                while not self._takes("]"):
                    message.fields.append((name.text, self._item(depth)))
            else:
                item = self._item(depth)
                # Strings side by side are one string.
                while isinstance(item, Value) and item.quoted and self._tokens[-1].quoted:
                    item = Value(item.text + self._tokens.pop().text, item.line, quoted=True)
                message.fields.append((name.text, item))
        return message

    def _item(self, depth: int) -> Value | Block:
        for opener, closer in _CLOSERS.items():
            if self._takes(opener):
                return self.message(closer, depth + 1)
        return self._word("a value")


def _unescape(text: str) -> str:
    """An escape stands for a byte of UTF-8."""

    def replacement(match: re.Match[bytes]) -> bytes:
        return codecs.decode(match[0], "unicode_escape").encode("utf-8" if match[1] else "latin-1", "replace")

    escape = rb"""\\(?:(u[0-9a-fA-F]{4})|x[0-9a-fA-F]{2}|[0-3]?[0-7]{1,2}|[abfnrtv\\'"])"""
    return re.sub(escape, replacement, text.encode()).decode(errors="replace")
