"""Where xgrammar is not installed: the constructs on which it is known to throw."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tritok.formats.schema_types import subschemas

# One piece of a pattern: an escape, a set, the start of a special group, a count without its minimum, or a character.
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?.{0,2}|\{,|.", re.DOTALL)
_PATTERN_FAULTS = (
    (r"\\[pP]|\[(?:\\.|[^\\])*?\\[pP]", "a Unicode class"),
    (r"\\[bB]", "a word boundary"),
    (r"\\[1-9k]", "a backreference"),
    (r"\(\?<?[=!]", "a lookahead or lookbehind"),
    (r"\(\?[^:]", "a flag or a named group"),
    (r"\{,", "a count without its minimum"),
    (r"\[\^?\]", "a set that starts with ]"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_RANGES = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))
# Comments, literals and sets, in which names and brackets mean nothing.
_GRAMMAR_TEXT = re.compile(r'#[^\n]*|"(?:\\.|[^"\\\n])*"|\[(?:\\.|[^\]\\\n])*\]')
_GRAMMAR_NAME = r"[A-Za-z_][\w.-]*"


def find(kind: str, text: str) -> str:
    """As `GuideChecker.problem_with`."""
    faults: Iterator[str] = iter(())
    if kind == "regex":
        faults = _in_pattern(text)
    elif kind == "json_schema":
        faults = _in_schema(json.loads(text))
    elif kind == "ebnf_grammar":
        faults = _in_grammar(text)
    for fault in faults:
        return f"it has {fault}, which xgrammar does not take. Write it in another way."
    return ""


def _in_pattern(pattern: str) -> Iterator[str]:
    for piece in _PIECE.findall(pattern):
        for start, fault in _PATTERN_FAULTS:
            if re.match(start, piece):
                yield fault


def _in_schema(schema: Any) -> Iterator[str]:
    if schema is False:
        yield "a part that is false"
    if not isinstance(schema, dict):
        return
    if schema.get("enum") == []:
        yield "an empty enum"
    for pattern in [schema.get("pattern", ""), *schema.get("patternProperties", ())]:
        yield from _in_pattern(pattern)
    if "integer" in str(schema.get("type")):
        for bound in (schema[key] for key in _BOUNDS if key in schema):
            if isinstance(bound, bool) or abs(bound) >= 2**63 or bound != int(bound):
                yield f"an integer with the bound {bound}"
    for least, most in _RANGES:
        if least in schema and most in schema and schema[least] > schema[most]:
            yield f"a {least} over its {most}"
    # Under these keywords, false only says that there is nothing more.
    closing = ("additionalProperties", "unevaluatedProperties", "items", "unevaluatedItems")
    rest = {key: value for key, value in schema.items() if not (key in closing and value is False)}
    for _, part in subschemas(rest):
        yield from _in_schema(part)


def _in_grammar(grammar: str) -> Iterator[str]:
    """Its outline only, which catches a grammar that is cut off or in another notation."""
    outline = _GRAMMAR_TEXT.sub(" ", grammar)
    outline = re.sub(r"\{\s*\d+\s*(,\s*\d*\s*)?\}", " ", outline)
    defined = re.findall(rf"({_GRAMMAR_NAME})\s*::=", outline)
    if "root" not in defined:
        yield "no rule `root ::= ...`"
    if len(set(defined)) < len(defined):
        yield "a rule that is defined twice"
    for name in re.findall(_GRAMMAR_NAME, outline):
        if name not in defined:
            yield f"the name {name} without a rule"
    if stray := re.search(r"[^\s()|*+?]", re.sub(rf"{_GRAMMAR_NAME}|::=|\(=", " ", outline)):
        yield f"a stray {stray[0]}"
    if outline.count("(") != outline.count(")"):
        yield "a bracket without its partner"
