"""Reads schemas, and refuses a broken guide before an engine makes it a server error or ignores it."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

from tritok.checks import parse_json, refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.request import Request
from tritok.settings import Settings

GUIDE_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")
# Unicode classes and named groups, which the engines know and Python's `re` spells otherwise or lacks.
_CLASS = re.compile(r"\\[pP](\{[\w=^ -]+\}|[A-Z])")
_NAMED_GROUP = re.compile(r"\(\?<\w+>")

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
    import jsonschema
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012, specification_with

    if not isinstance(schema, dict):
        refuse(name, schema, "a JSON schema object")
    try:
        validator: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        validator.check_schema(schema, format_checker=None)
        dialect = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        root = dialect.create_resource(schema)
        # This registry fetches nothing. Uncrawled, it would go through the schema again for each anchor.
        address = root.id() or ""
        _check_parts(name, root, Registry().with_resource(address, root).crawl().resolver(address))
    except jsonschema.SchemaError as error:
        raise RequestError(f"{name} is not a valid JSON schema: at {error.json_path}, {error.message[:200]}.") from None
    except (AttributeError, TypeError, ValueError, RecursionError):
        refuse(name, schema, "a valid JSON schema")


def _check_parts(name: str, part: Any, resolver: Any) -> None:
    """What the meta-schema lets pass: a reference to nothing, and a broken pattern."""
    from referencing.exceptions import Unresolvable

    keywords = part.contents if isinstance(part.contents, dict) else {}
    if "$ref" in keywords:
        try:
            resolver.lookup(keywords["$ref"])
        except Unresolvable:
            raise RequestError(f"{name} refers to {show(keywords['$ref'])}, which is no part of it.") from None
    if "pattern" in keywords:
        check_regex(f"{name} has a pattern that", keywords["pattern"])
    for inner in part.subresources():
        _check_parts(name, inner, resolver.in_subresource(inner))


def check_regex(name: str, pattern: str) -> None:
    try:
        re.compile(_NAMED_GROUP.sub("(", _CLASS.sub(r"\\w", pattern)))
    except (re.error, OverflowError, RecursionError) as error:
        raise RequestError(f"{name} is not a valid regex: {error}.") from None
