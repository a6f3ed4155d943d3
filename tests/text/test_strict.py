"""A `strict` tool's calls are held to the whole schema, in a time that its client cannot blow up."""

import json
import time

import pytest

from tests.support.formats import QUESTION, ids_of_text, public_checkpoint, read
from tests.support.guides import processor_for
from tritok.errors import RequestError

DIGITS, LETTERS = {"pattern": "^[0-9]+$"}, {"pattern": "^[a-z]+$"}


def prepared(parameters, template="Qwen-Qwen2.5-7B-Instruct", **fields):
    processor = processor_for(public_checkpoint(template), "ebnf")
    tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}]
    return processor, processor.prepare(messages=QUESTION, tools=tools, **fields)


def is_call(parameters, arguments, **fields):
    processor, prompt = prepared(parameters, **fields)
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    text = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    return bool(read(processor, prompt, ids_of_text(processor, text.removeprefix(prompt.reply.opening)))[2])


def one(schema, **more):
    return {"type": "object", "properties": {"x": schema}, **more}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": "^[0-9]{5}$"}, "12345", "../../etc"),
        ({"type": "string", "pattern": r"^\d+$"}, "12345", "12345\n"),
        ({"oneOf": [DIGITS, LETTERS]}, "12345", "a1"),
        ({"not": LETTERS}, "12345", "abc"),
        ({"if": DIGITS, "then": {"maxLength": 2}}, "abc", "123"),
        ({"patternProperties": {"^n_": {"type": "integer"}}}, {"n_a": 1}, {"n_a": "1"}),
        ({"propertyNames": LETTERS}, {"a": 1}, {"A": 1}),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"pattern": "^https://.{1,3000}$"}, "https://a", "http://a"),
    ],
)
def test_every_keyword_counts(schema, valid, invalid):
    assert is_call(one(schema), {"x": valid})
    assert not is_call(one(schema), {"x": invalid})


def test_the_schema_is_taken_as_written_in_its_own_draft():
    assert is_call(one(DIGITS), {"x": "1", "other": 2})
    assert not is_call(one(DIGITS, additionalProperties=False), {"x": "1", "other": 2})
    pair = one({"items": [{"type": "integer"}]}) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert is_call(pair, {"x": [1, "a"]}) and not is_call(pair, {"x": ["a"]})
    assert not is_call(one(DIGITS) | {"$schema": "urn:unknown"}, {"x": "a"})


def test_references_by_anchor_and_id_are_followed():
    inner = {"$id": "urn:inner", "$ref": "#/$defs/digits", "$defs": {"digits": DIGITS}}
    for reference, target in (("#a", {"$anchor": "a", **DIGITS}), ("urn:inner", inner)):
        schema = one({"$ref": reference}) | {"$defs": {"a": target}}
        assert is_call(schema, {"x": "1"}) and not is_call(schema, {"x": "a"})


def test_a_schema_may_be_recursive():
    branches = [one({"$ref": "#/$defs/tree"}, required=[key]) for key in "xy"]
    schema = one({"$ref": "#/$defs/tree"}) | {"$defs": {"tree": {"anyOf": [*branches, {"type": "null"}]}}}
    assert is_call(schema, nested(lambda value: {"x": value}, None))
    assert not is_call(schema, nested(lambda value: {"x": value, "y": 1}, 1))


def test_a_repeated_key_cannot_hide_a_value():
    assert not is_call(one(DIGITS), '{"x": "../../etc", "x": "1"}')


def test_a_forced_call_is_checked_too():
    schema = one({"type": "array", "uniqueItems": True})
    choice = {"tool_choice": "required", "parallel_tool_calls": False}
    assert is_call(schema, {"x": [1, 2]}, **choice) and not is_call(schema, {"x": [1, 1]}, **choice)


@pytest.mark.parametrize("schema", [{"oneOf": [DIGITS, LETTERS]}, {"not": LETTERS}])
def test_digits_without_quotes_are_a_string_where_a_pattern_applies(schema):
    processor, prompt = prepared(one(schema), "Qwen3-Coder")
    text = "<tool_call>\n<function=f>\n<parameter=x>\n12345\n</parameter>\n</function>\n</tool_call>"
    assert read(processor, prompt, ids_of_text(processor, text))[2] == [("f", {"x": "12345"})]


def doubling(keyword, last, reference="$ref", **more):
    levels = {f"a{n}": {keyword: [{reference: f"#/$defs/a{n + 1}"}] * 2, **more} for n in range(22)}
    return one({"$ref": "#/$defs/a0"}) | {"$defs": levels | {"a22": last}}


def nested(wrap, value, depth=22):
    for _ in range(depth):
        value = wrap(value)
    return value


CLOSED = {"unevaluatedProperties": False}
DEEP = nested(lambda value: {"x": value}, {}, 26)
COSTLY = {
    "backtracking": ({"patternProperties": {"^([a-z]+_?)+$": {}}, "additionalProperties": False}, {"a" * 27 + "!": 1}),
    "unique": (one({"uniqueItems": True}), {"x": [{"a": n} for n in range(2500)]}),
    "allOf": (doubling("allOf", {"type": "string"}), {"x": "a"}),
    "anyOf": (doubling("anyOf", {"type": "string"}), {"x": 1}),
    "dynamic": (doubling("allOf", {"type": "string"}, "$dynamicRef"), {"x": "a"}),
    "cycle": (doubling("allOf", {"$ref": "#/$defs/a0"}), {"x": "a"}),
    "names": (doubling("allOf", {"type": "string"}) | {"propertyNames": {"$ref": "#/$defs/a0"}}, {"y": 1}),
    "unevaluated references": (doubling("allOf", {"properties": {"a": {}}}, **CLOSED), {"x": {"a": 1}}),
    "unevaluated items": (doubling("anyOf", {"prefixItems": [{}]}, unevaluatedItems=False), {"x": [1]}),
    "unevaluated": (one(nested(lambda part: {"anyOf": [part], **CLOSED}, {"properties": {"a": {}}})), {"x": {"a": 1}}),
    "unevaluated members": (nested(lambda part: {"anyOf": [one(part)], **CLOSED}, {}, 14), DEEP),
    "resources": (
        {
            "$ref": "urn:0",
            "$defs": {
                f"{n}": {"$id": f"urn:{n}", "properties": {f"{k}": {"$ref": f"urn:{k}"} for k in range(12)}}
                for n in range(12)
            },
        },
        {},
    ),
    "recursive": ({"allOf": [one({"$ref": "#"})] * 2}, DEEP),
    "recursive anchor": ({"$dynamicAnchor": "a", "allOf": [one({"$dynamicRef": "#a"})] * 2}, DEEP),
    "one large pattern": ({"properties": {f"p{n}": {"pattern": r"\p{L}{1,40}x"} for n in range(400)}}, {}),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_schema_is_quick_or_refused(name):
    prepared({})
    start = time.process_time()
    try:
        is_call(*COSTLY[name])
    except RequestError as error:
        assert "leave strict out" in str(error)
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"pattern": "^(?!a)b"}, "cannot match in linear time"),
        ({"patternProperties": {r"(a)\1": {}}}, "cannot match in linear time"),
        ({"pattern": "[ab]*a[ab]{3000}c"}, "too costly"),
        ({"pattern": "(a{100}){100}b"}, "too costly"),
        ({"items": {"anyOf": [{"const": n} for n in range(3000)]}}, "too costly"),
        ({"anyOf": [{"pattern": rf"^\p{{L}}{{1,50}}{n}"} for n in range(20)]}, "too large together"),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/properties/x"}]}, "endless loop"),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, "no part of it"),
    ],
)
def test_what_cannot_be_bounded_is_refused(schema, words):
    with pytest.raises(RequestError, match=words) as refusal:
        prepared(one(schema))
    assert refusal.value.fields == ("tools",)


def test_a_file_is_never_read(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("{}")
    for schema in (one({"$ref": path.as_uri()}), one({"$dynamicRef": path.as_uri()})):
        with pytest.raises(RequestError, match="no part of it"):
            prepared(schema)
