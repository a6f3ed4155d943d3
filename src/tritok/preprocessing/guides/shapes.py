"""The parts of a structural tag. A shape stands for a set of texts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

Shape = dict[str, Any]


class NoGrammarError(Exception):
    """This kind of grammar cannot say what is asked. The message names what."""


def text(value: str) -> Shape:
    return {"type": "const_string", "value": value}


def json_value(schema: Any) -> Shape:
    return {"type": "json_schema", "json_schema": schema}


def regex(pattern: str) -> Shape:
    return {"type": "regex", "pattern": pattern}


def ebnf(grammar: str) -> Shape:
    return {"type": "grammar", "grammar": grammar}


def between(begin: str, content: Shape, end: str) -> Shape:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def any_text_until(end: str) -> Shape:
    """Any text, and the first `end` that follows."""
    return between("", {"type": "any_text"}, end)


def sequence(*parts: Shape) -> Shape:
    kept = [part for part in parts if part != text("")]
    if not kept:
        return text("")
    if len(kept) == 1:
        return kept[0]
    return {"type": "sequence", "elements": kept}


def one_of(choices: Iterable[Shape]) -> Shape:
    listed = list(choices)
    if len(listed) == 1:
        return listed[0]
    return {"type": "or", "elements": listed}


def optional(shape: Shape) -> Shape:
    return one_of([shape, text("")])


def one_or_more(tags: list[Shape], separator: str) -> Shape:
    """Each of `tags` is a `between`."""
    return {"type": "tags_with_separator", "tags": tags, "separator": separator, "at_least_one": True}


def free_text_with(trigger: str, shape: Shape) -> Shape:
    """Any text, in which `shape` follows each `trigger`."""
    return {"type": "triggered_tags", "triggers": [trigger], "tags": [between(trigger, shape, "")]}
