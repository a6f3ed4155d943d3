"""What preprocessing decides about tool calls, reasoning and guides."""

import json

import pytest

from tests.support.data import assistant, checkpoint, prepare, preprocessor, shared, user
from tritok.errors import RequestError
from tritok.postprocessing.reader import whole_reply

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "berth": {"anyOf": [{"$ref": "#/$defs/berth"}, {"type": "null"}]},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "near": {"type": "array", "items": {"$ref": "#"}},
    },
    "required": ["port"],
    "$defs": {"berth": {"enum": ["1", "2"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tide height", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time", "description": "The time"}},
]
ARGUMENTS = {"port": "Tromsø\n2", "berth": "1", "days": 3, "metric": True, "near": [{"port": "Oslo"}]}
HI = [user("Hi")]
# Writes calls as Mistral v0.3 does.
MISTRAL = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content or '' }}{% if m.tool_calls %}[TOOL_CALLS] "
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>{% endif %}{% endfor %}"
)


def deployment(folder, template=""):
    text = shared(template).read_text() if template.endswith(".jinja") else template
    return checkpoint(folder), {"chat_template": text} if text else {}


@pytest.mark.parametrize(
    ("folder", "template", "parser"),
    [
        ("qwen2.5-instruct", "", "hermes"),
        ("qwen3", "", "hermes"),
        ("qwen3", "chat_templates/qwen3_5_think.jinja", "qwen3_xml"),
        ("glm-4-9b-chat", "", "glm4"),
        ("glm-4-9b-chat", "configs_only/glm-4.5/chat_template.jinja", "glm45"),
        ("llama-3-instruct", "chat_templates/llama3_1.jinja", "llama3_json"),
        ("mistral-7b-instruct-v0.2", MISTRAL, "mistral"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_call_as_its_template_writes_it_is_read_back(folder, template, parser):
    model, settings = deployment(folder, template)
    first = prepare(model, settings, messages=HI, tools=TOOLS)
    call = {"function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    both = prepare(model, settings, messages=messages, tools=TOOLS, add_generation_prompt=False)
    tokenizer = preprocessor(model, **settings).tokenizer
    written = tokenizer.decode(both.ids.tolist()).removeprefix(tokenizer.decode(first.ids.tolist()))

    reply = whole_reply(tokenizer.detokenizer, first.reply, tokenizer.encode(written).tolist())
    assert preprocessor(model, **settings).reply_format.call_format == parser
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("", "", "tool_calls")
    [found] = reply.tool_calls
    assert (found["function"]["name"], json.loads(found["function"]["arguments"])) == ("tide", ARGUMENTS)


@pytest.mark.parametrize(
    ("template", "body", "start"),
    [
        ("", {}, "possible"),
        ("", {"chat_template_kwargs": {"enable_thinking": False}}, ""),
        ("", {"messages": [user("What is <think>")]}, "possible"),
        ("", {"messages": [*HI, assistant("<think>\nadd")]}, "midway"),
        ("", {"messages": None, "text_input": "<think>"}, ""),
        ("", {"guided_decoding_guide_type": "json"}, "possible"),
        ("chat_templates/qwen3_5_think.jinja", {}, "open"),
        ("chat_templates/qwen3_5_think.jinja", {"chat_template_kwargs": {"enable_thinking": False}}, ""),
    ],
)
def test_the_prompt_says_where_reasoning_starts(template, body, start):
    plan = prepare(*deployment("qwen3", template), **{"messages": HI, **body}).reply
    assert plan.reasoning_start == start


def test_calls_are_looked_for_only_when_tools_are_offered():
    plain = prepare(checkpoint("qwen3"), messages=HI)
    declined = prepare(checkpoint("qwen3"), messages=HI, tools=TOOLS, tool_choice="none")
    assert (declined.ids.tolist(), declined.reply) == (plain.ids.tolist(), plain.reply)
    assert "tool_call" not in plain.reply.format


def guide(kind, value=None):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": value}


def tool(parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (guide("yaml", "a"), "one of json, json_schema"),
        (guide(None, "a"), "one of json, json_schema"),
        (guide("regex"), "is missing"),
        (guide("json", "{}"), "no effect"),
        (guide("regex", "[a"), "not a valid regex"),
        (guide("regex", "a{99999999999999999999}"), "not a valid regex"),
        (guide("json_schema", "{"), "not valid JSON"),
        (guide("json_schema", "[]"), "a JSON schema object"),
        (guide("json_schema", {"required": "a"}), r"at \$.required"),
        (guide("json_schema", {"$schema": []}), "valid JSON schema"),
        (guide("json_schema", {"items": {"$ref": "#/$defs/none"}}), "no part of it"),
        (guide("json_schema", {"$ref": "other.json"}), "no part of it"),
        (guide("json_schema", {"properties": {"a": {"pattern": "("}}}), "has a pattern that is not a valid regex"),
        ({"tools": TOOLS, "tool_choice": "any"}, "auto, none, required"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "one of the tools: tide, time"),
        ({"tools": [{"function": {"name": "f", "strict": "yes"}}]}, "strict is 'yes'"),
        (tool({"type": "dict"}), "'f' in tools is not a valid JSON schema"),
        (tool({"type": "string"}), "of the type object"),
    ],
)
def test_a_broken_guide_is_refused(body, words):
    with pytest.raises(RequestError, match=words):
        prepare(checkpoint("qwen3"), messages=HI, **body)


@pytest.mark.parametrize(
    "body",
    [
        guide("regex", r"(?<word>\p{L}+)"),
        guide("json_schema", {}),
        guide("json_schema", {"properties": {"$ref": {"const": {"$ref": "x"}}, "pattern": True}}),
        guide("json_schema", {"$ref": "#/definitions/a", "definitions": {"a": {"additionalProperties": False}}}),
        guide("json_schema", {"$schema": "http://json-schema.org/draft-04/schema#", "additionalProperties": False}),
        guide("json_schema", {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "null"}]}),
        {"tools": TOOLS, "tool_choice": "none", **guide("json")},
    ],
)
def test_a_sound_guide_reaches_the_engine(body):
    options = prepare(checkpoint("qwen2.5-instruct"), messages=HI, **body).options
    assert options["guided_decoding_guide_type"] == body["guided_decoding_guide_type"]
