"""Turns transformers' `response_template` into a `ReplyFormat`. What has no equal here raises `ValueError`."""

from __future__ import annotations

import importlib
import itertools
import re
import sys
from dataclasses import replace
from typing import Any

from tritok.formats.spec import CallForm, ReplyFormat

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
UNBOUNDED: int = _parser.MAXREPEAT

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MOST_SPELLINGS = 16
# Stands for an argument's value while a tag's pattern is taken apart.
_VALUE = "\0"
_GROUPS = {"name": "{name}", "key": "{key}", "value": _VALUE}


def parse_regex(pattern: str) -> tuple[Any, dict[int, str]]:
    """A sequence of (operation, argument), and the names of the groups. Raises `ValueError`."""
    try:
        tree = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a valid regex ({error}).") from None
    if tree.state.flags & re.IGNORECASE:
        raise ValueError(f"{pattern!r} ignores case.")
    return tree, {number: name for name, number in tree.state.groupdict.items()}


def from_response_template(template: Any) -> ReplyFormat:
    try:
        return _format(template)
    except (AttributeError, IndexError, KeyError, TypeError):
        raise ValueError("the response_template does not have the shape that transformers defines.") from None


def _format(template: Any) -> ReplyFormat:
    written = ReplyFormat()
    for name, field in template["fields"].items():
        openers, closers = _anchors(field, "open"), _anchors(field, "close")
        if name in _REASONING_FIELDS and openers and closers:
            part = ReplyFormat(reasoning_open=openers, reasoning_close=closers)
        elif name == "content":
            part = ReplyFormat(answer_open=openers, answer_close=closers)
        elif name == "tool_calls":
            pairs = itertools.product(openers, closers or [""])
            part = ReplyFormat(calls=tuple(form for pair in pairs for form in _forms(field, *pair)))
        else:
            raise ValueError(f"the response_template's field {name} is not reasoning with markers, content or calls.")
        written = written.joined(part)
    return written


def _anchors(field: dict[str, Any], key: str) -> tuple[str, ...]:
    if f"{key}_pattern" in field:
        texts = _spellings(field[f"{key}_pattern"], _group_names(field))
    else:
        texts = field.get(key, [])
    if isinstance(texts, str):
        texts = [texts]
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


def _group_names(field: dict[str, Any]) -> dict[str, str]:
    """The transform says which group is the tool's name."""
    name = _function(field).get("name", "{name}")
    return {name.strip("{}"): "{name}"}


def _function(field: dict[str, Any]) -> dict[str, str]:
    function = (field.get("transform") or {}).get("function")
    return function if isinstance(function, dict) else {}


def _forms(field: dict[str, Any], opener: str, closer: str) -> list[CallForm]:
    content, options = field.get("content", "text"), field.get("content_args", {})
    form = CallForm(open=opener, close=closer)
    listed = CallForm(section_open=opener + "[", separator=", ", section_close="]" + closer)
    if content == "python-call-list":
        return [replace(listed, syntax="python", open="{name}")]
    if content == "json" and form.name_in_json:
        function = _function(field)
        keys = {f"{key}_key": function.get(key, key).strip("{}").rpartition(".")[2] for key in ("name", "arguments")}
        chosen = listed if field.get("transform_each") else form
        return [replace(chosen, name_key=keys["name_key"], arguments_key=keys["arguments_key"])]
    if content == "json":
        quotes = [opening for opening, _ in options.get("string_delims", ())]
        if quotes or options.get("unquoted_keys"):
            return [replace(form, syntax="gemma", quote="".join(quotes[:1]))]
        return [form]
    if content == "xml-inline" and not form.name_in_json:
        groups = _GROUPS | {options.get("value_parser_by", {}).get("group", "type"): "{type}"}
        forms = []
        for tag in _spellings(options["tag_pattern"], groups):
            before, _, after = tag.partition(_VALUE)
            if "{key}" in before and after:
                forms.append(replace(form, syntax="tags", argument_open=before, argument_close=after))
        if forms:
            return [_with_string_word(each, options) for each in forms]
    raise ValueError(f"the response_template reads calls as {content}, in a way that tritok does not.")


def _with_string_word(form: CallForm, options: dict[str, Any]) -> CallForm:
    parsers = options.get("value_parser_by", {}).get("parsers", {})
    for word, parser in parsers.items():
        if parser.get("name", "text") == "text":
            return replace(form, type_words={"string": word})
    return form


def _spellings(pattern: str, groups: dict[str, str]) -> list[str]:
    """The markers that a regex stands for. `groups` has the placeholder for each named group."""
    tree, names = parse_regex(pattern)
    placeholders = {number: groups.get(name, "{id}") for number, name in names.items()}
    try:
        return _sequence(tree, placeholders)
    except ValueError:
        raise ValueError(f"the response_template's pattern {pattern!r} is more than markers can say.") from None


def _sequence(tree: Any, groups: dict[int, str]) -> list[str]:
    texts = [""]
    for operation, argument in tree:
        endings = _step(str(operation), argument, groups)
        texts = [text + ending for text in texts for ending in endings]
        if len(texts) > _MOST_SPELLINGS:
            raise ValueError
    return texts


def _step(operation: str, argument: Any, groups: dict[int, str]) -> list[str]:
    if operation == "LITERAL":
        return [chr(argument)]
    if operation == "AT":
        return [""]
    if operation == "BRANCH":
        return [text for branch in argument[1] for text in _sequence(branch, groups)]
    if operation == "GROUPREF" and argument in groups:
        return [groups[argument]]
    if operation == "SUBPATTERN":
        if argument[0] in groups:
            return [groups[argument[0]]]
        return _sequence(argument[3], groups)
    if operation == "IN":
        return [_run(str(argument))]
    if operation in ("MAX_REPEAT", "MIN_REPEAT"):
        least, most, inner = argument
        if len(inner) == 1 and str(inner[0][0]) in ("IN", "ANY", "NOT_LITERAL"):
            return [_run(str(inner[0]))]
        if most == 1 or not "".join(_sequence(inner, groups)).strip():
            return _sequence(inner, groups) + [""] * (not least)
    raise ValueError


def _run(members: str) -> str:
    """What stands for a run of characters from a class."""
    if re.search("NEGATE|ANY|NOT_", members):
        return "{any}"
    if "CATEGORY_SPACE" in members:
        return "\n"
    return "{id}"
