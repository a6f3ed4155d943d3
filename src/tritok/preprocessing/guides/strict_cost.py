"""Refuses a `strict` tool's schema if checking a call against it could hold up other replies."""

from __future__ import annotations

import graphlib
import json
import re
from typing import Any

from tritok.errors import RequestError, show
from tritok.formats.schemas import MAX_PATTERN_BYTES, compile_schema, subschemas
from tritok.preprocessing.guides.requested import References, follow_references, parts_of
from tritok.preprocessing.guides.shapes import Schema

# For one value, or one character, of a call. A step takes some nanoseconds.
_MAX_STEPS = 2000
_MAX_PARTS = 20_000
# A part with an `$id` is compiled once for each order in which references can pass through the others.
_MAX_RESOURCES = 3
_LEAST_PATTERN_BYTES = 1 << 10
# A value meets only one of the schemas under these keywords.
_ONE_FOR_EACH_VALUE = ("properties", "additionalProperties", "items", "prefixItems", "additionalItems")
_DEFINITIONS = ("$defs", "definitions")
_DYNAMIC = {"$dynamicRef", "$recursiveRef"}
_UNEVALUATED = {"unevaluatedProperties", "unevaluatedItems"}
# A count, an escape, a set, or any other character.
_REGEX_TOKEN = re.compile(r"\{(?P<count>[\d\s,]+)\}|\\[pPux]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ADVICE = "Simplify it, or leave strict out."


def check_strict_cost(name: str, schema: Schema) -> None:
    """Raises `RequestError` unless `strict.fits` can take this valid schema, and be quick."""
    references = follow_references(name, schema)
    parts = [part for root in references.roots for part in parts_of(root)]
    if len(parts) > _MAX_PARTS:
        raise RequestError(f"{name} has {len(parts)} parts, over the limit of {_MAX_PARTS} for strict. {_ADVICE}")
    _check_references(name, references, parts)
    size = 0
    for pattern in dict.fromkeys(pattern for part in parts for pattern in _patterns(part)):
        size += _compiled_size(name, pattern)
        if size > MAX_PATTERN_BYTES:
            raise RequestError(f"{name} has patterns that are too large together for strict. {_ADVICE}")
    if sum(map(_steps, references.roots)) > _MAX_STEPS:
        raise RequestError(
            f"{name} is too costly for strict: its alternatives, references and patterns could take over "
            f"{_MAX_STEPS} steps for one value. {_ADVICE}"
        )
    try:
        compile_schema(schema)
    except ValueError as error:
        raise RequestError(f"{name} cannot be enforced: {str(error).splitlines()[0][:200]}. {_ADVICE}") from None


def _check_references(name: str, references: References, parts: list[Schema]) -> None:
    """Refuses the references with which the library would do the same work again and again."""
    try:
        graphlib.TopologicalSorter(references.in_place).prepare()
    except graphlib.CycleError as error:
        _, reference = error.args[1][0]
        raise RequestError(f"{name} has an endless loop of references through {show(reference)}. {_ADVICE}") from None
    keywords = {keyword for part in parts for keyword in part}
    if keywords & _DYNAMIC and keywords & _UNEVALUATED:
        # Only a call shows where such a reference leads, so it could close a loop.
        raise RequestError(f"{name} has both {min(keywords & _DYNAMIC)} and {min(keywords & _UNEVALUATED)}. {_ADVICE}")
    resources = {json.dumps(part) for part in parts if _is_resource_with_references(part)}
    if len(resources) > _MAX_RESOURCES:
        raise RequestError(
            f"{name} has {len(resources)} parts with an $id and references, over the limit of {_MAX_RESOURCES}. "
            "Refer to them as #/$defs/NAME without $id, or leave strict out."
        )


def _is_resource_with_references(schema: Schema) -> bool:
    address = schema.get("$id", schema.get("id"))
    if not isinstance(address, str) or address.startswith("#"):
        return False
    return any("$ref" in part or part.keys() & _DYNAMIC for part in parts_of(schema))


def _patterns(schema: Schema) -> list[str]:
    patterns = [keyword for keyword in schema.get("patternProperties") or () if isinstance(keyword, str)]
    if isinstance(schema.get("pattern"), str):
        patterns.append(schema["pattern"])
    return patterns


def _compiled_size(name: str, pattern: str) -> int:
    """The least power of two, in bytes, within which the pattern compiles."""
    size = _LEAST_PATTERN_BYTES
    while size <= MAX_PATTERN_BYTES:
        try:
            compile_schema({"pattern": pattern}, size)
        except ValueError:
            size *= 2
        else:
            return size
    raise RequestError(
        f"{name} has the pattern {show(pattern)}, which strict cannot match in linear time. "
        "Write it without look-around, back-references and large counts, or leave strict out."
    )


def _steps(schema: Any) -> int:
    """The most work that one value can cause in a schema, apart from what that refers to."""
    if not isinstance(schema, dict):
        return 1
    steps = 1 + sum(map(_regex_states, _patterns(schema)))
    if isinstance(schema.get("enum"), list):
        # Only strings are looked up by their hash.
        steps += sum(not isinstance(value, str) for value in schema["enum"])
    members = [0]
    for keyword, part in subschemas(schema):
        if keyword in _ONE_FOR_EACH_VALUE:
            members.append(_steps(part))
        elif keyword not in _DEFINITIONS:
            steps += _steps(part)
    steps += max(members)
    if schema.keys() & _UNEVALUATED:
        # The schema is applied a second time, to learn what it has evaluated.
        return 2 * steps
    return steps


def _regex_states(pattern: str) -> int:
    """The most states that a pattern's automaton can be in at once: its length, with its counts written out."""
    # While all that came before has one length, as in `^id-.{1,5000}`, a repeat is in one state at a time.
    is_aligned = pattern.startswith("^") and "|" not in pattern
    groups = [0]
    last = 0
    for token in _REGEX_TOKEN.finditer(pattern):
        if token["count"]:
            if not is_aligned:
                count = max([1, *(int(digits[:9]) for digits in re.findall(r"[1-9]\d*", token["count"]))])
                groups[-1] += last * (count - 1)
                last *= count
            is_aligned = is_aligned and "," not in token["count"]
        elif token[0] in "*+?":
            is_aligned = False
        elif token[0] == "(":
            groups.append(0)
            is_aligned = False
        else:
            last = 1
            if token[0] == ")" and len(groups) > 1:
                last = groups.pop()
            groups[-1] += last
    return sum(groups)
