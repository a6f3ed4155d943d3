"""The responses API without a server: what agents send, and what they get back."""

import json

import pytest

from tests.support.data import shared, user
from tests.support.formats import ids_of_text, public_processor, text_of
from tests.support.responses import GPT_OSS, QWEN3, QWEN3_5, check_openai, model_turn
from tritok.errors import RequestError
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.protocols.response_writer import ResponseWriter
from tritok.gateway.protocols.responses import read_response
from tritok.serving.events import Event

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "name": "tide", "description": "Tide height", "parameters": PORT}
WIND = {"type": "function", "name": "wind", "description": "Wind speed", "parameters": PORT}
EDIT = {"type": "custom", "name": "edit"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools", "parameters": PORT}
OSLO = {"port": "Oslo"}
every_template = pytest.mark.parametrize("template", [QWEN3, QWEN3_5, GPT_OSS])


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


def prepared(template, body):
    request = read_response(json.dumps(body).encode())
    try:
        return request, public_processor(template).preprocessor.prepare(request.rows)[0]
    except RequestError as error:
        raise as_api_error(error, request.client_names) from None


def prompt_text(template=QWEN3, **body):
    return text_of(public_processor(template), prepared(template, body)[1])


def stream(written, template=QWEN3, **body):
    """The events for a reply, a token at a time, each checked against OpenAI's schema."""
    processor = public_processor(template)
    request, prompt = prepared(template, body)
    reader, writer = processor.reader(prompt), ResponseWriter("m", request, save=None)
    deltas = [*(reader.feed([token]) for token in ids_of_text(processor, written)), reader.finish()]
    events = [chunk for delta in deltas for chunk in writer.chunks(Event(delta))] + writer.last_chunks()
    for event in events:
        check_openai(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def output_of(call, template=QWEN3, **body):
    return stream(model_turn(template, "Let me look.", call=call), template, **body)[-1]["response"]["output"]


def result_of(call, output="1.8 m"):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


@every_template
@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("codex-1", ("exec_command", {"cmd": "ls"}), {"type": "function_call"}),
        ("codex-2", ("get_goal", {}), {"namespace": "goals"}),
        ("codex-features-off", ("view_image", {"path": "a.png"}), {"type": "function_call"}),
        ("codex-default-model", ("exec", {"input": "a = 'ø'\nb"}), {"input": "a = 'ø'\nb", "namespace": "functions"}),
        ("aisdk-openai-1", ("get_weather", {"city": "Oslo"}), {"arguments": '{"city": "Oslo"}'}),
        ("langgraph-resp-1", ("get_weather", {"city": "Oslo"}), {"type": "function_call"}),
        ("langgraph-resp-2", ("get_weather", {"city": "Bergen"}), {"type": "function_call"}),
    ],
)
def test_a_captured_request_is_served_and_its_next_prompt_only_grows(template, name, call, expected):
    """The captures that name stored items are in tests/server/test_stored_responses.py."""
    body = json.loads(shared(f"clients/{name}.json").read_text())
    thought, made = output_of(call, template, **body)
    assert made.items() >= (expected | {"name": call[0]}).items()
    first = prompt_text(template, **body)
    second = prompt_text(template, **body | {"input": [*body["input"], thought, made, result_of(made)]})
    assert second.startswith(first) and "web_search" not in second
    assert all(words in second.removeprefix(first) for words in ("Let me look.", call[0], "1.8 m"))


def test_tools_of_one_name_in_two_namespaces_stay_apart():
    tools = [namespace("north", TIDE, description="Norway's ports"), namespace("south", TIDE), TIDE]
    prompt = prompt_text(input="Tide?", tools=tools)
    assert all(f'"name": "{name}"' in prompt for name in ("north__tide", "south__tide", "tide"))
    assert prompt.count("Norway's ports") == 1
    for shown, space in (("south__tide", "south"), ("tide", None)):
        _, call = output_of((shown, OSLO), input="Tide?", tools=tools)
        assert (call["name"], call.get("namespace")) == ("tide", space)
        later = prompt_text(input=[user("Tide?"), call, result_of(call)], tools=tools)
        assert f'<tool_call>\n{{"name": "{shown}"' in later


def test_tool_choice_can_name_a_tool_in_a_namespace():
    tools = [TIDE, namespace("south", TIDE)]
    choice = {"type": "function", "name": "tide", "namespace": "south"}
    request = read_response(json.dumps({"input": "Hi", "tools": tools, "tool_choice": choice}).encode())
    assert json.loads(request.rows[0]["tool_choice"])["name"] == "south__tide"


AROUND_A_CALL = (
    model_turn(QWEN3, "Hm.", call=("tide", OSLO)).replace("<tool", "Wait.\n<tool").replace("<|", "\nSoon.<|")
)


def test_words_on_both_sides_of_a_call_come_back_as_the_one_text_that_chat_has():
    output = stream(AROUND_A_CALL, input="Tide?", tools=[TIDE])[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "message"]
    assert "Wait.\nSoon." in prompt_text(input=[user("Tide?"), *output, result_of(output[2])], tools=[TIDE])


def test_a_custom_call_is_sent_whole_or_not_at_all():
    written = model_turn(QWEN3, "Hm.", call=("edit", {"input": "rm -r build/tmp"}))
    deltas = [event["delta"] for event in stream(written, input="Hi", tools=[EDIT]) if "input.delta" in event["type"]]
    assert deltas == ["rm -r build/tmp"]
    events = stream(written, input="Hi", tools=[EDIT], max_output_tokens=len(written.split("/tmp")[0]) - 22)
    assert events[-1]["type"] == "response.incomplete" and "custom_tool_call" not in json.dumps(events)


@every_template
def test_tools_that_come_later_leave_the_earlier_prompt_as_it_was(template):
    def added(*tools):
        return {"type": "additional_tools", "role": "developer", "tools": list(tools)}

    first = prompt_text(template, input=[added(TIDE), user("Tide?")])
    assert first == prompt_text(template, input="Tide?", tools=[TIDE])
    _, call = output_of(("tide", OSLO), template, input="Tide?", tools=[TIDE])
    history = [added(TIDE), user("Tide?"), call, result_of(call), added(WIND)]
    second = prompt_text(template, input=history)
    start = first[: first.index("Tide?")]
    assert second.startswith(start) and "Wind speed" in second.removeprefix(start)
    assert output_of(("wind", OSLO), template, input=history)[1]["name"] == "wind"


def test_a_search_for_tools_that_the_client_runs():
    tools = [SEARCH, WIND | {"defer_loading": True}]
    first = prompt_text(input="Wind?", tools=tools)
    assert "Wind speed" not in first and "Wind speed" in prompt_text(input="Wind?", tools=[TIDE, tools[1]])
    thought, call = output_of(("tool_search", OSLO), input="Wind?", tools=tools)
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", OSLO)
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [tools[1], namespace("sea", TIDE)]}
    history = [user("Wind?"), thought, call, found]
    second = prompt_text(input=history, tools=tools)
    assert second.startswith(first) and "Wind speed" in second and "Tide height" in second
    assert output_of(("tide", OSLO), input=history, tools=tools)[1]["namespace"] == "sea"


@pytest.mark.parametrize("asking", [{"store": False}, {"include": ["reasoning.encrypted_content"]}])
def test_reasoning_comes_back_from_encrypted_content_alone(asking):
    thought, call = output_of(("tide", OSLO), input="Tide?", tools=[TIDE], **asking)
    packed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    whole, short = (
        prompt_text(input=[user("Tide?"), item, call, result_of(call)], tools=[TIDE]) for item in (thought, packed)
    )
    assert short == whole and "Let me look." in short


def test_reasoning_context_current_turn_leaves_out_earlier_reasoning():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    body = {"input": [user("A"), thought, {"role": "assistant", "content": "B"}, user("C"), thought]}
    for context, count in (("all_turns", 2), ("current_turn", 1)):
        request = read_response(json.dumps(body | {"reasoning": {"context": context}}).encode())
        assert request.rows[0]["messages"].count(b"Hm.") == count


CALL = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"}
IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ({"input": [user("Hi"), CALL, CALL, result_of(CALL), user([IMAGE])]}, "input[4].content[0]"),
        ({"input": [user("Hi"), CALL, CALL | {"arguments": 3}]}, "input[2].arguments"),
        ({"input": [user("Hi"), CALL | {"name": None}]}, "input[1].name"),
        ({"input": [user("Hi"), CALL | {"call_id": []}]}, "input[1].call_id"),
        ({"input": [user("Hi"), CALL | {"type": "custom_tool_call"}]}, "input[1].input"),
        ({"input": [user("Hi"), CALL, result_of(CALL, [{"type": "input_text"}])]}, "input[2].output[0].text"),
        ({"input": [user("Hi"), CALL, {"role": "assistant", "content": [IMAGE]}]}, "input[2].content[0]"),
        ({"input": [user("Hi"), {"type": "reasoning", "content": [{"text": 3}]}]}, "input[1].content[0].text"),
        ({"input": [user("Hi"), {"type": "compaction"}]}, "input[1]"),
        ({"input": [{"type": "item_reference", "id": "a"}] * 2}, "input[1]"),
        ({"tools": [namespace("sea", TIDE, WIND | {"parameters": 3})]}, "tools[0].tools[1].parameters"),
        ({"tools": [namespace("sea", TIDE, WIND), {"type": "local_shell"}]}, "tools[1].type"),
        ({"tools": [namespace("sea", {"type": "web_search"})]}, "tools[0].tools[0].type"),
        ({"input": [user("Hi"), {"type": "additional_tools", "tools": [EDIT | {"format": 3}]}]}, "input[1].tools[0]"),
        ({"store": "no"}, "store"),
        ({"metadata": {"a": "b" * (5 << 20)}}, "metadata"),
    ],
)
def test_an_error_names_the_place_in_the_clients_request(body, place):
    with pytest.raises(ApiError) as refused:
        prompt_text(**{"instructions": "Be brief.", "input": "Hi"} | body)
    assert refused.value.status == 400 and str(refused.value).startswith(place)


def test_an_image_in_a_result_does_not_end_the_conversation():
    assert "image" in prompt_text(input=[user("Hi"), CALL, result_of(CALL, [IMAGE])])
