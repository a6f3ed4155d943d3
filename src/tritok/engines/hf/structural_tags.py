"""Turns the structural tags that tritok writes, which are xgrammar's, into llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from tritok.checkpoint.tokenizer.control_mask import any_of

Shape = dict[str, Any]

# Free white space lets a small model fill its whole budget with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def as_lark(structural_tag: str, special: Mapping[str, int]) -> str:
    """`special` has the ids of the tokens that llguidance matches only by id, other than the end token."""
    writer = _Writer(special)
    start = writer.expression(json.loads(structural_tag)["format"])
    return "\n".join([f"start: {start}", *writer.rules, "TEXT: /(?s:.*)/"])


class _Writer:
    def __init__(self, special: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special = special
        self._special_text = re.compile(f"({any_of(special).pattern})")

    def expression(self, shape: Shape) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        kind = shape["type"]
        if kind == "const_string":
            return self._text(shape["value"])
        if kind == "sequence":
            return " ".join(map(self.expression, shape["elements"]))
        if kind == "or":
            return "(" + " | ".join(map(self.expression, shape["elements"])) + ")"
        if kind == "json_schema":
            return self._rule(f"%json {json.dumps({'x-guidance': JSON_STYLE} | shape['json_schema'])}")
        if kind == "regex":
            return f"/{regex_to_lark(shape['pattern'], '')}/"
        if kind == "grammar":
            return self._rule(f"%lark {{\n{gbnf_to_lark.any_to_lark(shape['grammar'])}\n}}")
        if kind == "tags_with_separator":
            item = self._rule(" | ".join(map(self.expression, shape["tags"])))
            return f"{item} ({self._text(shape['separator'])} {item})*"
        if kind == "triggered_tags":
            return self._free_text_with(*shape["tags"])
        if shape["content"]["type"] == "any_text":
            return f"{self._text(shape['begin'])} {self._until(shape['end'])}"
        return f"{self._text(shape['begin'])} {self.expression(shape['content'])} {self._text(shape['end'])}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def _text(self, text: str) -> str:
        parts = []
        for n, part in enumerate(self._special_text.split(text)):
            if n % 2:
                parts.append(f"<[{self._special[part]}]>")
            elif part:
                parts.append(json.dumps(part, ensure_ascii=False))
        return " ".join(parts) or '""'

    def _until(self, end: str) -> str:
        """Text without special tokens, and the first `end` that follows."""
        plain = self._special_text.split(end)[0]
        rest = self._text(end.removeprefix(plain))
        if plain != end and not plain.strip():
            return f"TEXT {rest}"
        return f"{self._rule(f'TEXT {self._text(plain)}', '[lazy]')} {rest}"

    def _free_text_with(self, tag: Shape) -> str:
        trigger = tag["begin"]
        choices = [f"{self._until(trigger)} {self.expression(tag['content'])} {self._text(tag['end'])}"]
        others = sorted(token for text, token in self._special.items() if not trigger.startswith(text))
        if others:
            choices.append(f"TEXT <[{','.join(map(str, others))}]>")
        return f"({' | '.join(choices)})* TEXT"
