"""`tool_choice` on real weights: SmolLM2, with a template that shows it the tools."""

import json

import jsonschema
import pytest

from tests.support.data import SMOLLM, user
from tests.support.gateway import Gateway, summary
from tests.support.server import Served

TEMPLATE = (
    "<|im_start|>system\nTools: {{ tools | map(attribute='function.name') | join(', ') }}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
SCHEMAS = {
    "tide": {
        "properties": {"port": {"$ref": "#/$defs/port"}},
        "required": ["port"],
        "$defs": {"port": {"enum": ["Oslo", "Tromsø"]}},
    },
    "time": {"properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
QUESTION = [user("How high is the tide in Oslo?")]


@pytest.fixture(scope="module")
def gateway():
    with Served(SMOLLM, "--chat-template", TEMPLATE, "--dtype", "float32", openai=True) as server:
        assert server.log.count("pass it with --reply-format") == 1
        yield Gateway(server.openai_port)


@pytest.mark.parametrize("name", [*SCHEMAS, None])
def test_a_forced_call_fits_its_schema(gateway, name):
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "temperature": 0}
    [(content, _, [(called, arguments)], reason)], _ = summary(
        gateway.streamed_chat(QUESTION, max_tokens=60, **options)
    )
    assert (content, called, reason) == ("", name or called, "tool_calls")
    jsonschema.validate(json.loads(arguments), SCHEMAS[called] | {"additionalProperties": False})
    assert summary(gateway.chat(QUESTION, max_tokens=1, **options))[0] in (
        [("", "", [], "length")],
        [("", "", [("time", "{}")], "length")],
    )
