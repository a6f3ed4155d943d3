"""Calls in a model's own form, as shapes or as one JSON schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tritok.formats.literals import as_json
from tritok.formats.spec import CallForm, filled
from tritok.preprocessing.guides import shapes
from tritok.preprocessing.guides.arguments import arguments_shape
from tritok.preprocessing.guides.schemas import Schema, moved
from tritok.preprocessing.guides.shapes import NoGrammarError, Shape

# Tool -> the schema of its arguments. None stands for any arguments.
Schemas = Mapping[str, Schema | None]


def opener_of(form: CallForm, name: str) -> str:
    """The markup before a call's arguments or, where the name is in the JSON, before that."""
    return filled(form.open, name=name, id=form.first_id)


def calls_shape(form: CallForm, schemas: Schemas, many: bool, written: str = "") -> Shape:
    """`written` is the start that every call has, and that the shape leaves out."""
    calls = [_call(form, name, schema) for name, schema in schemas.items()]
    begin, end = filled(form.section_open), filled(form.section_close)
    if not (many and begin.startswith(written)):
        choices = [call | {"begin": (begin + call["begin"]).removeprefix(written)} for call in calls]
        return shapes.sequence(shapes.one_of(choices), shapes.text(end))
    separator = filled(form.separator, id=form.first_id)
    closers = {call["end"] for call in calls}
    if not end and len(closers) == 1 and None not in schemas.values():
        # xgrammar wants some text after a repetition, so the last call's closer stands outside it.
        [end] = closers
        calls, separator = [call | {"end": ""} for call in calls], end + separator
    return shapes.between(begin.removeprefix(written), shapes.one_or_more(calls, separator), end)


def _call(form: CallForm, name: str, schema: Schema | None) -> Shape:
    begin, end = opener_of(form, name), filled(form.close, name=name, id=form.first_id)
    if form.name_in_json:
        begin += f"{{{as_json(form.name_key)}: {as_json(name)}, {as_json(form.arguments_key)}: "
        end = "}" + end
    if schema is not None:
        return shapes.between(begin, arguments_shape(form, schema), end)
    if form.syntax == "json":
        return shapes.between(begin, shapes.json_value({"type": "object", "additionalProperties": True}), end)
    if not end.strip():
        raise NoGrammarError("free arguments that no marker closes")
    return shapes.any_text_until(end) | {"begin": begin}


def object_schema(form: CallForm, schemas: Mapping[str, Schema]) -> Schema:
    """One call, for a form that has the name in the JSON."""
    calls: list[Schema] = []
    definitions: dict[str, Any] = {}
    for number, (name, schema) in enumerate(schemas.items()):
        address = f"#/$defs/tool{number}"
        properties = {form.name_key: {"const": name}, form.arguments_key: {"$ref": address}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
        definitions[f"tool{number}"] = moved(schema, address)
    return {"anyOf": calls, "$defs": definitions}


def list_schema(form: CallForm, schemas: Mapping[str, Schema], many: bool) -> Schema:
    call = object_schema(form, schemas)
    whole = {"type": "array", "items": {"anyOf": call["anyOf"]}, "minItems": 1}
    if not many:
        whole["maxItems"] = 1
    return whole | {"$defs": call["$defs"]}
