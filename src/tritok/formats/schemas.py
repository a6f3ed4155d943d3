"""Reads a tool's JSON schema: its parts, its arguments' types, and whether a strict call fits it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from tritok.formats.tags import ITEM
from tritok.support.parsing import unique_keys

JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# References may form a loop.
_MOST_BRANCHES = 32
_MOST_PATHS = 512
_STRING_KEYWORDS = frozenset(("pattern", "minLength", "maxLength"))
# The keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_WITH_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties", "contentSchema"),
)
_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")


def subschemas(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each schema directly inside this one, in any draft, with the keyword that holds it."""
    for keyword, value in schema.items():
        parts: list[Any] = []
        if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
            parts = list(value.values())
        elif keyword in _WITH_SCHEMAS and isinstance(value, list):
            parts = value
        elif keyword in _WITH_SCHEMAS:
            parts = [value]
        yield from ((keyword, part) for part in parts if isinstance(part, (dict, bool)))


def argument_types(parameters: dict[str, Any], nested: bool = False) -> dict[str, list[str]]:
    """Each argument's types; none where the schema does not say. With `nested`, also those of `outer/inner`.

    The schema is not checked, since the model only reads it.
    """
    found = {}
    waiting = _members(_branches(parameters, parameters))
    for path, schema in waiting:
        branches = _branches(schema, parameters)
        found[path] = _types(branches)
        if nested and len(waiting) < _MOST_PATHS:
            waiting += [(f"{path}/{key}", inner) for key, inner in _members(branches)]
    return found


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema, its alternatives and what they refer to."""
    branches = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            break
        part = waiting.pop()
        if not isinstance(part, dict):
            continue
        branches.append(part)
        waiting += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(part, key)]
        if isinstance(part.get("$ref"), str):
            waiting.append(follow_pointer(part["$ref"], root))
    return branches


def follow_pointer(reference: str, root: dict[str, Any]) -> Any:
    """The part of `root` that a `$ref` such as `#/$defs/port` names. None if there is no such part."""
    target: Any = root
    for step in unquote(reference).split("/", _MOST_BRANCHES)[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _members(branches: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    members: dict[str, list[Any]] = {}
    for part in branches:
        if isinstance(part.get("properties"), dict):
            for key, inner in part["properties"].items():
                members.setdefault(key, []).append(inner)
        if "items" in part:
            members.setdefault(ITEM, []).append(part["items"])
    return [(key, {"anyOf": schemas}) for key, schemas in members.items()]


def _types(branches: list[dict[str, Any]]) -> list[str]:
    found: set[str] = set()
    for part in branches:
        found.update(kind for kind in _listed(part, "type") if isinstance(kind, str) and kind in JSON_TYPES.values())
        found.update(JSON_TYPES[type(value)] for value in _listed(part, "enum") + _listed(part, "const"))
    if not found:
        # A schema that names no type, but limits a string, means a string.
        negated = [part["not"] for part in branches if isinstance(part.get("not"), dict)]
        if any(not _STRING_KEYWORDS.isdisjoint(part) for part in branches + negated):
            return ["string"]
    return sorted(found)


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value[:_MOST_BRANCHES] if isinstance(value, list) else [value]


# For all the patterns of one schema, once they are compiled.
MAX_PATTERN_BYTES = 1 << 23


def compile_schema(schema: Any, pattern_bytes: int = MAX_PATTERN_BYTES) -> jsonschema_rs.Validator:
    """Builds a validator that fetches nothing and never backtracks. Raises `ValueError`."""
    patterns = jsonschema_rs.RegexOptions(size_limit=pattern_bytes)
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=True, pattern_options=patterns)


def fits(arguments: str, schema: Any) -> bool:
    """Whether a call's arguments, as JSON text, are valid under a strict tool's schema. No guide covers every keyword.

    This runs between other replies' tokens. jsonschema-rs keeps its time linear in the call, since it never backtracks
    and applies a referenced schema to a value only once. `strict_cost` bounds the constant factor beforehand.
    """
    validator = _validator(json.dumps(schema))
    try:
        return validator.is_valid(json.loads(arguments, object_pairs_hook=unique_keys))
    except ValueError:
        # A repeated key or half of a surrogate pair, which clients read in different ways.
        return False


@lru_cache(maxsize=32)
def _validator(schema: str) -> jsonschema_rs.Validator:
    return compile_schema(json.loads(schema))
