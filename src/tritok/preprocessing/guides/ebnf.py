"""A shape -> EBNF, for the engines that take no structural tag."""

import json
from collections.abc import Iterable
from typing import Any

from tritok.formats.literals import as_json
from tritok.preprocessing.guides.shapes import NoGrammarError, Schema, Shape, alternatives, check_keywords

_JSON_RULES = r"""
char ::= [^"\\\x00-\x1f] | "\\" ["\\/bfnrt] | "\\u" [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F] [0-9a-fA-F]
string ::= "\"" char* "\""
integer ::= "-"? ("0" | [1-9] [0-9]*)
number ::= integer ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (value (", " value)*)? "]"
object ::= "{" (string ": " value (", " string ": " value)*)? "}"
value ::= string | number | boolean | null | array | object
"""
_MOST_RULES = 20_000
# xgrammar unrolls a repetition.
_MOST_REPEATS = 256


def as_ebnf(shape: Shape) -> str:
    """Raises `NoGrammarError` for a regex, a client's grammar, and schemas with such keywords as `minimum`."""
    writer = _Writer()
    try:
        root = writer.expression(shape)
    except RecursionError:
        raise NoGrammarError("a schema that is nested so deeply") from None
    return "\n".join([f"root ::= {root}", *(f"r{n} ::= {rule}" for n, rule in enumerate(writer.rules))]) + _JSON_RULES


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(choices) + ")"


def _none_of(chars: Iterable[str]) -> str:
    return "[^" + "".join(f"\\x{ord(char):02x}" if char.isascii() else char for char in sorted(chars)) + "]"


def _times(least: int, most: int | None) -> str:
    if max(least, most or 0) > _MOST_REPEATS:
        raise NoGrammarError(f"a length above {_MOST_REPEATS}")
    if most is not None:
        return f"{{{int(least)},{int(most)}}}"
    if least:
        return f"{{{int(least)},}}"
    return "*"


class _Writer:
    def __init__(self) -> None:
        self.rules: list[str] = []
        # The rule for each schema, by its identity and its root's, so that a schema may refer to itself.
        self._schemas: dict[tuple[int, int], str] = {}
        self._untils: dict[str, str] = {}

    def expression(self, shape: Shape) -> str:
        kind = shape["type"]
        if kind == "const_string":
            return _literal(shape["value"])
        if kind == "sequence":
            return " ".join(map(self.expression, shape["elements"]))
        if kind == "or":
            return _either(map(self.expression, shape["elements"]))
        if kind == "json_schema":
            return self._value(shape["json_schema"], shape["json_schema"])
        if kind == "tags_with_separator":
            item = self._rule(_either(map(self.expression, shape["tags"])))
            return f"{item} ({_literal(shape['separator'])} {item})*"
        if kind != "tag":
            raise NoGrammarError(f"a {kind} inside another grammar")
        if shape["content"]["type"] == "any_text":
            return f"{_literal(shape['begin'])} {self._until(shape['end'])}"
        return f"{_literal(shape['begin'])} {self.expression(shape['content'])} {_literal(shape['end'])}"

    def _rule(self, body: str = "") -> str:
        if len(self.rules) >= _MOST_RULES:
            raise NoGrammarError("a schema of this size")
        self.rules.append(body)
        return f"r{len(self.rules) - 1}"

    def _until(self, end: str) -> str:
        """Any text up to the first `end`. There is a rule for each number of its characters that have just come."""
        if end in self._untils:
            return self._untils[end]
        first = len(self.rules)
        names = [self._rule() for _ in end] + ['""']
        for count in range(len(end)):
            steps = {}
            for char in sorted(set(end)):
                seen = end[:count] + char
                reached = max(n for n in range(len(seen) + 1) if seen.endswith(end[:n]))
                if reached:
                    steps[char] = f"{_literal(char)} {names[reached]}"
            if count:
                self.rules[first + count] = _either([*steps.values(), f"{_none_of(steps)} {names[0]}"])
            else:
                self.rules[first] = f"{_none_of(steps)}* {steps[end[0]]}"
        self._untils[end] = names[0]
        return names[0]

    def _value(self, schema: Any, root: Schema) -> str:
        key = (id(schema), id(root))
        if key not in self._schemas:
            number = len(self.rules)
            self._schemas[key] = self._rule()
            self.rules[number] = _either([self._of_one_type(branch, root) for branch in alternatives(schema, root)])
        return self._schemas[key]

    def _of_one_type(self, schema: Schema, root: Schema) -> str:
        kind: str = schema["type"]
        if "const" in schema:
            return _literal(as_json(schema["const"]))
        if kind == "object":
            return self._object(schema, root)
        if kind == "array":
            return self._array(schema, root)
        check_keywords(schema, ("minLength", "maxLength"))
        if kind == "string":
            return rf'"\"" char{_times(schema.get("minLength", 0), schema.get("maxLength"))} "\""'
        return kind

    def _array(self, schema: Schema, root: Schema) -> str:
        check_keywords(schema, ("items", "minItems", "maxItems"))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        if isinstance(schema.get("items"), list):
            raise NoGrammarError("a list in items")
        item = self._value(schema.get("items", True), root)
        items = f'{item} (", " {item}){_times(max(least - 1, 0), most and most - 1)}'
        if not least:
            items = f"({items})?"
        return f'"[" {items} "]"'

    def _object(self, schema: Schema, root: Schema) -> str:
        """Where the schema lists properties, the object has only those, in their order."""
        check_keywords(schema, ("properties", "required", "additionalProperties"))
        listed, required = schema.get("properties") or {}, schema.get("required") or ()
        others = schema.get("additionalProperties", True)
        if not set(required) <= set(listed):
            raise NoGrammarError("a required property that is not listed")
        if not listed and others is not False:
            member = f'string ": " {self._value(others, root)}'
            return f'"{{" ({member} (", " {member})*)? "}}"'
        # From the last property back: the rest of the object as its first members, and as later ones.
        as_first = as_later = '""'
        for key in reversed(listed):
            member = f"{_literal(as_json(key) + ': ')} {self._value(listed[key], root)}"
            if key in required:
                as_first, as_later = self._rule(f"{member} {as_later}"), self._rule(f'", " {member} {as_later}')
            else:
                as_first = self._rule(f"{member} {as_later} | {as_first}")
                as_later = self._rule(f'(", " {member})? {as_later}')
        return f'"{{" {as_first} "}}"'
