"""Checks a client's guides and schemas, and refuses those that are broken or too costly to enforce."""

import contextlib
import graphlib
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jsonschema_rs

from tritok.contract.values import parse_json, refuse
from tritok.errors import RequestError, blaming, show
from tritok.formats.schemas import MAX_PATTERN_BYTES, compile_schema, subschemas
from tritok.preprocessing.guides.shapes import Schema
from tritok.preprocessing.request import Request
from tritok.settings import Settings
from tritok.support.passed import Passed
from tritok.support.work_budget import before_slow_work

GUIDE_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")
# Unicode classes and named groups, which the engines know and Python's `re` spells otherwise or lacks.
_CLASS = re.compile(r"\\[pP](\{[\w=^ -]+\}|[A-Z])")
_NAMED_GROUP = re.compile(r"\(\?<\w+>")
_META_SCHEMA = re.compile(r"https?://json-schema\.org/")
_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
_VALID_SCHEMAS = Passed()
_BASE_URI = "json-schema:///"
# Targets overlap where one is inside another, or has several spellings. Together they may be this many times the whole.
_MAX_OVERLAP = 64
# The keywords that apply their schemas to the value itself, and not to a member of it.
_IN_PLACE = frozenset(("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"))

# A base URI, and the text of a `$ref` under it.
Reference = tuple[str, str]

# `re` warns about some sets, such as `[[a]`. The patterns compiled here are a client's, and Python never runs them.
warnings.filterwarnings("ignore", module=re.escape(__name__))


@dataclass(frozen=True)
class Guide:
    """What the engine holds a reply to. One without a `kind` is no guide, and is false."""

    kind: str = ""
    text: str = ""

    def __bool__(self) -> bool:
        return bool(self.kind)

    def engine_options(self) -> dict[str, str]:
        options = {"guided_decoding_guide_type": self.kind, "guided_decoding_guide": self.text}
        return {name: value for name, value in options.items() if value}


NO_GUIDE = Guide()


def requested_guide(request: Request, settings: Settings) -> Guide:
    kind, text = request.guided_decoding_guide_type or "", request.guided_decoding_guide or ""
    if not kind and not text:
        return NO_GUIDE
    # The engine ignores a type that it does not know.
    if kind not in GUIDE_TYPES:
        refuse("guided_decoding_guide_type", kind, f"one of {', '.join(GUIDE_TYPES)}")
    name = "guided_decoding_guide"
    with blaming(name):
        if kind == "json" and text:
            raise RequestError(f"{name} has no effect with the type json. Use the type json_schema.")
        if kind != "json" and not text:
            raise RequestError(f"{name} is missing. The type {kind} needs one.")
        if kind == "json_schema":
            check_schema(name, parse_json(name, text, settings))
        elif kind == "regex":
            check_regex(name, text)
    return Guide(kind, text)


def check_schema(name: str, schema: Any) -> None:
    """Refuses a schema that is not valid, has a broken pattern, or refers to anything but its own parts."""
    if not isinstance(schema, dict):
        refuse(name, schema, "a JSON schema object")
    text = json.dumps(schema)
    if text in _VALID_SCHEMAS:
        return
    before_slow_work()
    schema = with_known_draft(schema)
    try:
        jsonschema_rs.meta.validate(schema)
        for root in follow_references(name, schema).roots:
            for part in parts_of(root):
                if "pattern" in part:
                    check_regex(f"{name} has a pattern that", part["pattern"])
    except jsonschema_rs.ValidationError as error:
        path = ".".join(["$", *map(str, error.instance_path)])
        raise RequestError(f"{name} is not a valid JSON schema: at {path}, {error.message[:200]}.") from None
    except (jsonschema_rs.ReferencingError, TypeError, ValueError, RecursionError):
        refuse(name, schema, "a valid JSON schema")
    _VALID_SCHEMAS.add(text)


def with_known_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops a `$schema` that names no draft, so that the newest applies."""
    draft = schema.get("$schema")
    if isinstance(draft, str) and not _DRAFT.fullmatch(draft):
        return {key: value for key, value in schema.items() if key != "$schema"}
    return schema


def parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """Yields a schema and all those inside it, without following references."""
    if isinstance(schema, dict):
        yield schema
        for _, part in subschemas(schema):
            yield from parts_of(part)


@dataclass
class References:
    # The schema, and the target of each distinct reference in it.
    roots: list[dict[str, Any]]
    # For each reference, those that its target applies to the very same value.
    in_place: dict[Reference, set[Reference]] = field(default_factory=dict)


def follow_references(name: str, schema: dict[str, Any]) -> References:
    """Resolves every reference in a schema, and refuses one that leads to no part of it. It fetches nothing."""
    outside = []

    def stand_in(uri: str) -> Any:
        outside.append(uri.removeprefix(_BASE_URI))
        return {}

    registry = jsonschema_rs.Registry([(_BASE_URI, schema)], retriever=stand_in)
    if outside:
        raise _not_a_part(name, outside[0])
    whole = (_BASE_URI, "#")
    found = References([schema], {whole: set()})
    room = _MAX_OVERLAP * len(json.dumps(schema))
    # Each part comes with the set in `in_place` to which its references belong.
    waiting = [(schema, _inside(schema, registry.resolver(_BASE_URI)), found.in_place[whole])]
    while waiting:
        part, resolver, applied = waiting.pop()
        for keyword, inner in subschemas(part):
            if isinstance(inner, dict):
                waiting.append((inner, _inside(inner, resolver), applied if keyword in _IN_PLACE else set()))
        for text in (part[keyword] for keyword in ("$ref", "$dynamicRef") if keyword in part):
            reference = (resolver.base_uri, text)
            applied.add(reference)
            if reference in found.in_place:
                continue
            found.in_place[reference] = set()
            target = _look_up(name, text, resolver)
            contents = target.contents
            room -= len(json.dumps(contents))
            if room < 0:
                raise RequestError(f"{name} refers to the same parts in too many ways. Use one $ref for each.")
            if isinstance(contents, dict):
                found.roots.append(contents)
                waiting.append((contents, target.resolver, found.in_place[reference]))
    return found


def _look_up(name: str, reference: str, resolver: jsonschema_rs.Resolver) -> jsonschema_rs.Resolved:
    # The library has the meta-schemas built in, and the engines have not.
    if not _META_SCHEMA.match(reference):
        with contextlib.suppress(jsonschema_rs.ReferencingError):
            return resolver.lookup(reference)
    raise _not_a_part(name, reference)


def _inside(part: dict[str, Any], resolver: jsonschema_rs.Resolver) -> jsonschema_rs.Resolver:
    """The resolver for the references in `part`, whose `$id` may give them another base."""
    address = part.get("$id", part.get("id"))
    if isinstance(address, str):
        with contextlib.suppress(jsonschema_rs.ReferencingError):
            return resolver.lookup(address).resolver
    return resolver


def _not_a_part(name: str, reference: str) -> RequestError:
    return RequestError(f"{name} refers to {show(reference)}, which is no part of it.")


def check_regex(name: str, pattern: str) -> None:
    before_slow_work()
    try:
        re.compile(_NAMED_GROUP.sub("(", _CLASS.sub(r"\\w", pattern)))
    except (re.error, OverflowError, RecursionError) as error:
        raise RequestError(f"{name} is not a valid regex: {error}.") from None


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
