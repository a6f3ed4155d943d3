"""Passes the strings in a call's arguments through the reply filters, while the JSON arrives in pieces."""

from __future__ import annotations

import json
import re

from tritok.formats.literals import as_json
from tritok.plugins import ReplyFilter

_INSIDE_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*')
# A key like this names a parameter, which a filter must not rename. Any other may be data, such as an address.
_PARAMETER_NAME = re.compile(r"[A-Za-z_-]*")


class ArgumentFilter:
    """Filters one call's arguments. The filters see text without JSON's escapes, and the result is JSON again."""

    def __init__(self, strings: ReplyFilter) -> None:
        self._strings = strings
        self._brackets: list[str] = []
        self._expects_key = False
        self._in_string = False
        self._key: list[str] = []

    def feed(self, text: str) -> str:
        """Takes the next piece, which must not end inside an escape, and returns what the client may see now."""
        if not self._strings.plugins:
            return text
        output = []
        position = 0
        while position < len(text):
            if self._in_string:
                run = _INSIDE_STRING.match(text, position)
                assert run
                position = run.end()
                self._in_string = position == len(text)
                output.append(as_json(self._filtered(json.loads(f'"{run[0]}"')))[1:-1])
            else:
                self._follow(text[position])
            output.append(text[position : position + 1])
            position += 1
        return "".join(output)

    def _follow(self, char: str) -> None:
        """Follows the structure of the JSON through a character outside its strings."""
        if char in "{[":
            self._brackets.append(char)
        elif char in "}]":
            self._brackets.pop()
        if char in "{[,:":
            self._expects_key = char != ":" and self._brackets[-1] == "{"
        elif char == '"':
            self._in_string = True
            if not self._expects_key:
                self._strings.begin()

    def _filtered(self, text: str) -> str:
        if not self._expects_key:
            return self._strings.feed(text) if self._in_string else self._strings.finish(text)
        self._key.append(text)
        if self._in_string:
            return ""
        key, self._key = "".join(self._key), []
        return key if _PARAMETER_NAME.fullmatch(key) else self._strings.finish(key)
