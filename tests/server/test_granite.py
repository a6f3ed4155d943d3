"""A model that really calls tools, through Triton and the gateway."""

import json
import os

import pytest

from tests.support.data import user
from tests.support.formats import tool
from tests.support.gateway import Gateway, summary
from tests.support.server import Served

TEXT = {"type": "string"}
TOOLS = [
    tool("get_weather", {"city": TEXT | {"description": "The city."}}, ["city"]),
    tool("create_user", {"name": TEXT | {"description": "The user's full name."}}, ["name"]),
]
WEATHER = [user("What is the weather in Oslo?")]
SETTINGS = {"temperature": 0, "max_tokens": 48}


@pytest.fixture(scope="module")
def gateway():
    # Where the cores are shared, torch's threads wait for one another.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with Served("ibm-granite/granite-4.0-350m", "--dtype", "float32", openai=True, env=environment) as server:
        assert "--reply-format" not in server.log
        yield Gateway(server.openai_port)


def only_call(completion):
    [(content, _, [(name, arguments)], reason)], _ = summary(completion)
    assert (content, reason) == ("", "tool_calls")
    return name, json.loads(arguments)


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "get_weather"}}], ids=str
)
def test_a_whole_tool_loop(gateway, choice):
    first = gateway.streamed_chat(WEATHER, tools=TOOLS, tool_choice=choice, **SETTINGS)
    assert only_call(first) == ("get_weather", {"city": "Oslo"})
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"celsius": 17}'}
    answer = gateway.chat([*WEATHER, message, result], tools=TOOLS, **SETTINGS).choices[0]
    assert "17" in answer.message.content and answer.finish_reason == "stop"


def test_beside_a_response_format_it_calls_once_and_then_answers(gateway):
    schema = {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
    asked = {
        "tools": TOOLS[:1],
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}},
    }
    message = gateway.chat(WEATHER, **asked, **SETTINGS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain, 7 degrees"}
    answer = gateway.chat([*WEATHER, message, result], **asked, **SETTINGS).choices[0].message
    assert json.loads(answer.content)["celsius"] == 7


def test_a_named_call_has_arguments_and_not_the_tools_name(gateway):
    choice = {"type": "function", "function": {"name": "create_user"}}
    reply = gateway.chat([user("Make an account for Ada Lovelace.")], tools=TOOLS, tool_choice=choice, **SETTINGS)
    assert only_call(reply) == ("create_user", {"name": "Ada Lovelace"})


def test_a_strict_tool_gets_only_what_its_schema_allows(gateway):
    strict = tool("get_weather", {"city": TEXT | {"pattern": "^[A-Z]{4}$"}}, ["city"], strict=True)
    name, arguments = only_call(gateway.chat(WEATHER, tools=[strict], **SETTINGS))
    assert name == "get_weather" and arguments["city"].isupper() and len(arguments["city"]) == 4
