"""Reads a format that someone wrote: the file of --reply-format, or transformers' `response_template`."""

import importlib
import itertools
import json
import re
import sys
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from tritok.errors import TritokError, closest, one_line, show
from tritok.formats.spec import ESCAPINGS, PLACEHOLDER, SYNTAXES, CallForm, ReplyFormat
from tritok.support.parsing import parse_yaml, unique_keys

_CHOICES = {"syntax": SYNTAXES, "escaping": ESCAPINGS}


def read_format(text: str) -> ReplyFormat:
    """Takes tritok's own shape or transformers' `response_template`, in JSON or YAML. Raises `TritokError`."""
    try:
        data = _parsed(text)
        # The output of `tritok inspect --json`, or a tokenizer_config.json, can be given whole.
        for key in ("reply_format", "response_template"):
            if isinstance(data, dict) and key in data:
                data = data[key]
        if isinstance(data, dict) and "fields" in data:
            return from_response_template(data)
        return _format(data)
    except ValueError as error:
        raise TritokError(f"--reply-format cannot be used: {one_line(str(error))}") from None


def _parsed(text: str) -> Any:
    try:
        # YAML would read much broken JSON, as something else.
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text, object_pairs_hook=unique_keys)
        return parse_yaml(text, has_markers=True)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno}). Correct it."
        ) from None
    except ValueError as error:
        raise ValueError(f"{error}. Correct it.") from None


def _format(data: Any) -> ReplyFormat:
    _check_keys("it", data, [spec.name for spec in fields(ReplyFormat)])
    values: dict[str, Any] = {}
    for key, value in data.items():
        items = value if isinstance(value, list) else [value]
        if key == "calls":
            values[key] = tuple(_form(f"calls[{n}]", item) for n, item in enumerate(items))
        elif all(isinstance(item, str) and (item.strip() or key == "answer_open") for item in items):
            values[key] = tuple(items)
        else:
            raise ValueError(f"{key} is {show(value)}. Give a marker in quotes, or a list of them.")
    written = ReplyFormat(**values)
    if bool(written.reasoning_open) != bool(written.reasoning_close):
        raise ValueError("it has only one of reasoning_open and reasoning_close. Give both.")
    if len(written.answer_wrapper) not in (0, 2):
        raise ValueError(f"answer_wrapper is {show(written.answer_wrapper)}. Give an opening and a closing marker.")
    for marker in written.markers():
        for word in re.findall(r"\{\w+\}", marker):
            if not PLACEHOLDER.fullmatch(word):
                raise ValueError(f"{show(marker)} has {word}. Use {{name}}, {{key}}, {{type}}, {{id}} or {{any}}.")
    if not written:
        raise ValueError("it has no markers. Give calls, or reasoning_open and reasoning_close.")
    return written


def _form(where: str, data: Any) -> CallForm:
    defaults = vars(CallForm())
    _check_keys(where, data, defaults)
    for key, value in data.items():
        if key in _CHOICES and value not in _CHOICES[key]:
            raise ValueError(f"{where}.{key} is {show(value)}. Use one of {', '.join(filter(None, _CHOICES[key]))}.")
        needed = {str: "text in quotes", bool: "true or false", dict: "an object of words"}[type(defaults[key])]
        words = value.values() if isinstance(value, dict) else ()
        if type(value) is not type(defaults[key]) or not all(isinstance(word, str) for word in words):
            raise ValueError(f"{where}.{key} is {show(value)}. Give {needed}.")
    form = CallForm(**data)
    if form.syntax != "json" and form.name_in_json:
        raise ValueError(
            f"{where}.open has no {{name}}, which the syntax {form.syntax} needs. Put it where the name is."
        )
    if form.syntax == "tags" and "{key}" not in form.argument_open:
        raise ValueError(f"{where} has the syntax tags. Give argument_open, with {{key}} in it.")
    if form.syntax != "tags" and (form.argument_open or form.argument_close):
        raise ValueError(f'{where} has tags for arguments, but the syntax {form.syntax}. Set "syntax": "tags".')
    return form


def _check_keys(where: str, data: Any, known: Collection[str]) -> None:
    if not isinstance(data, dict):
        raise ValueError(f"{where} is {show(data)}. Give an object with some of the keys {', '.join(known)}.")
    for key in data:
        if key not in known:
            likely = closest(str(key), known)
            advice = f"Did you mean {likely}?" if likely else f"The keys are {', '.join(known)}."
            raise ValueError(f"{where} has the unknown key {show(key)}. {advice}")


_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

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
        return _template_format(template)
    except (AttributeError, IndexError, KeyError, TypeError):
        raise ValueError("the response_template does not have the shape that transformers defines.") from None


def _template_format(template: Any) -> ReplyFormat:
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
