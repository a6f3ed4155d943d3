"""The parts of a structural tag, each of which stands for a set of texts, and a JSON schema's parts for them."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from tritok.formats.schemas import JSON_TYPES, follow_pointer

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


Schema = dict[str, Any]

# The keywords that limit the values of one type. Any other that is not below only describes them.
_LIMITS = {
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "dependencies"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    ),
}
_LIMITS["integer"] = _LIMITS["number"]
_COMBINERS = ("allOf", "anyOf", "oneOf", "not", "if", "$ref", "$dynamicRef", "enum", "const")
_MOST_DEPTH = 16
_MOST_ALTERNATIVES = 1024


def check_keywords(schema: Schema, handled: Collection[str]) -> None:
    """Raises `NoGrammarError` if a schema of one type limits its values in a way that is not among `handled`."""
    for keyword in (*_LIMITS.get(schema["type"], ()), *_COMBINERS):
        if keyword in schema and keyword not in handled:
            raise NoGrammarError(f"the keyword {keyword}")


def alternatives(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Schemas of one type each, which between them allow what `schema` does. An `enum` gives a `const` each."""
    if schema is True:
        schema = {}
    if schema is False or depth > _MOST_DEPTH:
        raise NoGrammarError("a schema that allows no value")
    inner = _inner_schemas(schema, root)
    if inner:
        found: list[Schema] = []
        for part in inner:
            found += alternatives(part, root, depth + 1)
            if len(found) > _MOST_ALTERNATIVES:
                raise NoGrammarError(f"more than {_MOST_ALTERNATIVES} alternatives")
        return found
    kinds = schema.get("type", ["string", "number", "boolean", "array", "object", "null"])
    if isinstance(kinds, str):
        kinds = [kinds]
    if "const" not in schema and "enum" not in schema:
        return [schema | {"type": kind} for kind in kinds]
    if "number" in kinds:
        kinds = [*kinds, "integer"]
    values = [value for value in schema.get("enum", [schema.get("const")]) if JSON_TYPES[type(value)] in kinds]
    if not values:
        raise NoGrammarError("a schema that allows no value")
    return [{"type": JSON_TYPES[type(value)], "const": value} for value in values]


def _inner_schemas(schema: Schema, root: Schema) -> list[Any]:
    """What a reference or a union stands for; none for any other schema."""
    keywords = [keyword for keyword in ("$ref", "anyOf", "oneOf", "allOf") if keyword in schema]
    if not keywords:
        return []
    keyword = keywords[0]
    for kind in _LIMITS:
        check_keywords(schema | {"type": kind}, [keyword])
    if keyword == "$ref":
        return [_target(schema[keyword], root)]
    if keyword == "allOf" and len(schema[keyword]) > 1:
        raise NoGrammarError("the keyword allOf")
    if "type" in schema:
        return [{"type": schema["type"]} | part for part in schema[keyword] if isinstance(part, dict)]
    return list(schema[keyword])


def _target(reference: str, root: Schema) -> Any:
    target = follow_pointer(reference, root)
    if reference[:2] not in ("#", "#/") or not isinstance(target, (dict, bool)):
        raise NoGrammarError(f"the reference {reference}")
    return target


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with all that it refers to."""
    if '"$ref"' not in json.dumps(part):
        return part
    address = "#/$defs/whole"
    return moved(part, address) | {"$defs": {"whole": moved(root, address)}}


def moved(schema: Schema, address: str) -> Schema:
    """A schema whose references to its own parts hold when its root is at `address`."""
    # An `$id` would make it the root of its own references again.
    return {key: _rebased(value, address, key) for key, value in schema.items() if key not in ("$id", "$schema")}


def _rebased(value: Any, address: str, key: str = "") -> Any:
    if isinstance(value, list):
        return [_rebased(item, address) for item in value]
    if isinstance(value, dict):
        return {name: _rebased(item, address, name) for name, item in value.items()}
    if key == "$ref" and isinstance(value, str) and value[:2] in ("#", "#/"):
        return address + value[1:]
    return value
