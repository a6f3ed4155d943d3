"""Reads schemas, and refuses a broken guide before an engine makes it a server error or ignores it."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jsonschema_rs

from tritok.contract.values import parse_json, refuse
from tritok.errors import RequestError, blaming, show
from tritok.formats.schemas import subschemas
from tritok.preprocessing.request import Request
from tritok.settings import Settings
from tritok.support.work_budget import before_slow_work

GUIDE_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")
# Unicode classes and named groups, which the engines know and Python's `re` spells otherwise or lacks.
_CLASS = re.compile(r"\\[pP](\{[\w=^ -]+\}|[A-Z])")
_NAMED_GROUP = re.compile(r"\(\?<\w+>")
_META_SCHEMA = re.compile(r"https?://json-schema\.org/")
_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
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
    before_slow_work()
    if not isinstance(schema, dict):
        refuse(name, schema, "a JSON schema object")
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
