"""Reads a format that someone wrote: the file of --reply-format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from tritok.errors import TritokError, closest, one_line, show
from tritok.formats.response_template import from_response_template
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
