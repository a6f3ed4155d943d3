"""Calls in a model's own form, as shapes or as one JSON schema."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tritok.formats.literals import as_json
from tritok.formats.spec import CallForm, filled
from tritok.preprocessing.guides import shapes
from tritok.preprocessing.guides.shapes import NoGrammarError, Schema, Shape

# Tool -> the schema of its arguments. None stands for any arguments.
Schemas = Mapping[str, Schema | None]

# Commas between optional arguments make the grammar grow with the square of their number.
_MOST_ARGUMENTS = 64
_STRING_LIMITS = ("pattern", "minLength", "maxLength")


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
        definitions[f"tool{number}"] = shapes.moved(schema, address)
    return {"anyOf": calls, "$defs": definitions}


def list_schema(form: CallForm, schemas: Mapping[str, Schema], many: bool) -> Schema:
    call = object_schema(form, schemas)
    whole = {"type": "array", "items": {"anyOf": call["anyOf"]}, "minItems": 1}
    if not many:
        whole["maxItems"] = 1
    return whole | {"$defs": call["$defs"]}


def arguments_shape(form: CallForm, schema: Schema) -> Shape:
    """Lists and objects inside the arguments are JSON in every syntax, as the parser takes them."""
    if form.syntax == "json":
        return shapes.json_value(schema)
    shapes.check_keywords(schema, ("properties", "required", "additionalProperties"))
    listed = schema.get("properties") or {}
    required = schema.get("required") or ()
    if schema.get("additionalProperties") is not False or not set(required) <= set(listed):
        raise NoGrammarError("arguments that the schema does not list")
    if len(listed) > _MOST_ARGUMENTS:
        raise NoGrammarError(f"more than {_MOST_ARGUMENTS} arguments")
    keys = list(listed)
    if form.syntax == "gemma":
        # Its templates sort them, and so its models do.
        keys.sort()
    members = [(_member(form, key, listed[key], schema), key in required) for key in keys]
    if form.syntax == "tags":
        return _joined(members, "")
    if form.syntax == "python":
        return shapes.sequence(shapes.text("("), _joined(members, ", "), shapes.text(")"))
    return shapes.sequence(shapes.text("{"), _joined(members, ","), shapes.text("}"))


def _joined(members: list[tuple[Shape, bool]], comma: str) -> Shape:
    """Each member comes with whether it is required."""
    later = []
    for shape, is_required in members:
        after_comma = shapes.sequence(shapes.text(comma), shape)
        if not is_required:
            after_comma = shapes.optional(after_comma)
        later.append(after_comma)
    if not comma:
        return shapes.sequence(*later)
    choices = []
    for n, (shape, is_required) in enumerate(members):
        choices.append(shapes.sequence(shape, *later[n + 1 :]))
        if is_required:
            return shapes.one_of(choices)
    return shapes.one_of([*choices, shapes.text("")])


def _member(form: CallForm, key: str, schema: Any, root: Schema) -> Shape:
    if form.syntax == "tags":
        readable = r'[^\s<>"]([^\n<>"]{0,126}[^\s<>"])?'
    else:
        readable = r"[\w.+-]+"
    if not re.fullmatch(readable, key):
        raise NoGrammarError(f"the argument {key!r}")
    choices = []
    for branch in shapes.alternatives(schema, root):
        if form.syntax == "tags":
            choices.append(_tagged(form, key, branch, root))
        elif form.syntax == "python":
            choices.append(shapes.sequence(shapes.text(f"{key}="), _python_value(branch, root)))
        else:
            choices.append(shapes.sequence(shapes.text(f"{key}:"), _gemma_value(form, branch, root)))
    return shapes.one_of(choices)


def _tagged(form: CallForm, key: str, schema: Schema, root: Schema) -> Shape:
    kind = schema.get("type", "string")
    opener = filled(form.argument_open, key=key, type=_type_word(form, kind))
    closer = filled(form.argument_close, key=key)
    if kind == "string" and form.escaping != "json":
        return shapes.sequence(shapes.text(opener), _raw_string(schema, closer))
    value = shapes.json_value(shapes.standalone(schema, root))
    if kind == "boolean" and "const" not in schema:
        # Many templates print a value as Python does.
        value = shapes.one_of(map(shapes.text, ("true", "false", "True", "False")))
    return shapes.between(opener, value, closer)


def _type_word(form: CallForm, kind: str) -> str:
    if kind in form.type_words or kind == "string":
        return form.type_words.get(kind, kind)
    return form.type_words.get("object", kind)


def _python_value(schema: Schema, root: Schema) -> Shape:
    if schema.get("type") == "null":
        return shapes.text("None")
    if "const" in schema:
        return shapes.one_of(map(shapes.text, dict.fromkeys((repr(schema["const"]), as_json(schema["const"])))))
    if schema.get("type") == "boolean":
        return shapes.one_of(map(shapes.text, ("True", "False")))
    return shapes.json_value(shapes.standalone(schema, root))


def _gemma_value(form: CallForm, schema: Schema, root: Schema) -> Shape:
    if schema.get("type") == "string" and form.quote:
        return shapes.sequence(shapes.text(form.quote), _raw_string(schema, form.quote))
    return shapes.json_value(shapes.standalone(schema, root))


def _raw_string(schema: Schema, closer: str) -> Shape:
    """A string without quotes or escapes, and the marker that closes it."""
    if "const" in schema:
        return shapes.text(schema["const"] + closer)
    shapes.check_keywords(schema, _STRING_LIMITS)
    if not closer:
        raise NoGrammarError("a string that no marker closes")
    limits = [key for key in _STRING_LIMITS if key in schema]
    if not limits:
        return shapes.any_text_until(closer)
    if "pattern" not in schema:
        first = json.dumps(closer.strip()[:1] or "\n", ensure_ascii=False)[1:-1].replace("]", r"\]").replace("[", r"\[")
        pattern = f"[^{first}]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
    elif limits == ["pattern"] and re.fullmatch(r"\^[^^$]*[^^$\\]\$", schema["pattern"].replace("[^", "[")):
        pattern = schema["pattern"][1:-1]
    else:
        raise NoGrammarError("this pattern on a string without quotes")
    return shapes.sequence(shapes.regex(pattern), shapes.text(closer))
