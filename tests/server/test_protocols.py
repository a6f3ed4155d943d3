"""The responses and messages APIs, and streamed calls, read by the SDKs' own accumulators. The engine is scripted."""

import json
import re
import time

import anthropic
import openai
import pytest
import requests

from tests.support.data import checkpoint, make_folder, preprocessor, system, user
from tests.support.gateway import Gateway, gateway_without
from tests.support.scripted import Scripted
from tests.support.server import wait_for

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "Tide height", "parameters": SCHEMA}
CHAT_TOOLS, RESPONSE_TOOLS = [{"type": "function", "function": FUNCTION}], [{"type": "function", **FUNCTION}]
MESSAGE_TOOLS = [{"name": "tide", "description": "Tide height", "input_schema": SCHEMA}]
PORTS = [{"port": "Tromsø harbour"}, {"port": "Oslo"}]
CALLS = "\n".join(f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': port})}\n</tool_call>" for port in PORTS)
WRITTEN = f"<think>\nTwo ports.\n</think>\n\nLet me look.\n{CALLS}"
END = 151645
KEY = "a-key"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocols")
    model = make_folder(folder / "qwen3", base=checkpoint("qwen3"))
    server = Scripted(folder, model, openai=True)
    server.command += [f"--api-key={KEY}", "--access-log=json", "--allowed-origins=https://example.org/"]
    with server, gateway_without(model, server) as far:
        yield server, Gateway(server.openai_port, KEY), far


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture(params=["direct", "through ensemble"])
def gateway(request, servers):
    gateway = servers[1 if request.param == "direct" else 2]
    gateway.anthropic = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    return gateway


@pytest.fixture
def direct(servers):
    return servers[1]


def say(server, text, **how):
    ids = preprocessor(checkpoint("qwen3")).tokenizer.encode(text).tolist()
    server.say([*ids, END], **how)
    return len(ids)


def prompt_of(server, ask):
    say(server, "Low.")
    ask()
    return server.seen()[0]["input_ids"][0]


def as_chat(server, gateway, call_ids, ports=PORTS):
    """The prompt of the tool loop's second turn, sent as a chat."""
    calls = [{"id": id_, "function": {"name": "tide", "arguments": p}} for id_, p in zip(call_ids, ports, strict=True)]
    said = {"role": "assistant", "content": "Let me look.", "reasoning_content": "Two ports.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call_id, "content": "1.8 m"} for call_id in call_ids]
    return prompt_of(
        server, lambda: gateway.chat([system("Be brief."), user("Tide?"), said, *results], tools=CHAT_TOOLS)
    )


def test_a_tool_loop_on_responses(server, gateway):
    count = say(server, WRITTEN, step=0.01)
    request = {"model": "any", "instructions": "Be brief.", "tools": RESPONSE_TOOLS, "store": True}
    whole = gateway.client.responses.create(input="Tide?", **request)
    openai.types.responses.Response.model_validate(whole.to_dict())
    with gateway.client.responses.stream(input="Tide?", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    order = " ".join(event.type.removeprefix("response.") for event in events)
    part = r"output_item.added content_part.added ({0}.delta )+{0}.done content_part.done output_item.done "
    call = r"output_item.added (function_call_arguments.delta ){2,}function_call_arguments.done output_item.done "
    parts = part.format("reasoning_text") + part.format("output_text")
    assert re.fullmatch(f"created in_progress {parts}({call}){{2}}completed", order), order
    for response in (whole, events[-1].response):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == (
            "completed",
            "Two ports.",
            "Let me look.",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("tide", port) for port in PORTS]
        assert (response.usage.input_tokens, response.usage.output_tokens) == (
            len(server.seen()[0]["input_ids"][0]),
            count,
        )

    server.seen(2)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "1.8 m"} for call in whole.output[2:]
    ]
    sent = prompt_of(
        server, lambda: gateway.client.responses.create(input=[user("Tide?"), *whole.output, *results], **request)
    )
    # The arguments are the model's own text, with its escapes.
    assert sent == as_chat(server, gateway, [result["call_id"] for result in results], list(map(json.dumps, PORTS)))


def test_a_tool_loop_on_messages(server, gateway):
    count = say(server, WRITTEN, step=0.01)
    messages = gateway.anthropic.messages
    request = {"model": "any", "system": "Be brief.", "tools": MESSAGE_TOOLS}
    whole = messages.create(messages=[user("Tide?")], max_tokens=99, **request)
    anthropic.types.Message.model_validate(whole.to_dict())
    with messages.stream(messages=[user("Tide?")], max_tokens=99, **request) as stream:
        assert sum(event.type == "input_json" for event in stream) > 4
        streamed = stream.get_final_message()
    counted = messages.count_tokens(messages=[user("Tide?")], **request).input_tokens
    for message in (whole, streamed):
        thought, words, *calls = message.content
        assert (message.stop_reason, thought.thinking, words.text) == ("tool_use", "Two ports.", "Let me look.")
        assert [(call.name, call.input) for call in calls] == [("tide", port) for port in PORTS]
        assert (message.usage.input_tokens, message.usage.output_tokens) == (counted, count)

    server.seen(2)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "1.8 m"} for call in whole.content[2:]]
    history = [user("Tide?"), {"role": "assistant", "content": whole.content}, user(results)]
    sent = prompt_of(server, lambda: messages.create(messages=history, max_tokens=99, **request))
    assert sent == as_chat(server, gateway, [result["tool_use_id"] for result in results])


def test_chat_streams_a_call_as_it_is_written_and_generate_stream_keeps_it_for_the_end(server, gateway):
    say(server, CALLS, step=0.01)
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, last = gateway.events("/v1/chat/completions", messages=[user("Tide?")], tools=CHAT_TOOLS, **options)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    first, *pieces = [delta["function"] for delta in deltas if delta["index"] == 0]
    assert first == {"name": "tide", "arguments": ""} and len(pieces) > 2
    assert json.loads("".join(piece["arguments"] for piece in pieces)) == PORTS[0]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and 0 < counts[0] < counts[-1] == last["usage"]["completion_tokens"]
    [event] = server.events(messages=[user("Tide?")], tools=CHAT_TOOLS)
    assert len(json.loads(event["tool_calls"])) == 2
    server.seen(2)


def test_how_a_reply_ends(server, gateway):
    say(server, "one two three")
    request = {"model": "any", "messages": [user("Count.")]}
    with gateway.anthropic.messages.stream(max_tokens=9, stop_sequences=["wo", "x"], **request) as stream:
        stopped = stream.get_final_message()
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one t", "stop_sequence", "wo")
    assert gateway.anthropic.messages.create(max_tokens=2, **request).stop_reason == "max_tokens"
    *_, last = gateway.client.responses.create(model="any", input="Count.", max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    server.seen(3)

    say(server, "one two three four", fail_after=2, step=0.05)
    with pytest.raises(anthropic.APIStatusError, match="expected 2 dims"):
        list(gateway.anthropic.messages.create(max_tokens=9, stream=True, **request))
    with pytest.raises(openai.APIError, match="expected 2 dims"):
        list(gateway.client.responses.create(model="any", input="Count.", stream=True))
    server.seen(2)


def test_half_a_call_is_never_offered_to_run(server, gateway):
    say(server, '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo", oops', step=0.02)
    *_, last = gateway.client.responses.create(model="any", input="Tide?", tools=RESPONSE_TOOLS, stream=True)
    assert [item.type for item in last.response.output] == ["message"] and "oops" in last.response.output_text
    request = {"model": "any", "messages": [user("Tide?")], "tools": MESSAGE_TOOLS, "max_tokens": 99}
    with pytest.raises(anthropic.APIStatusError, match="did not complete it"):
        list(gateway.anthropic.messages.create(stream=True, **request))
    assert [block.type for block in gateway.anthropic.messages.create(**request).content] == ["text"]
    server.seen(3)


def test_formats_and_reasoning_reach_the_engine(server, direct):
    given = {"type": "json_schema", "name": "Port", "schema": SCHEMA}
    bodies = {
        "/v1/responses": {"input": "Hi", "text": {"format": given}, "reasoning": {"effort": "none"}},
        "/v1/messages": {"messages": [user("Hi")], "output_config": {"format": given}, "max_tokens": 9},
    }
    bodies["/v1/messages"]["thinking"] = {"type": "disabled"}
    for path, body in bodies.items():
        say(server, '{"port": "Oslo"}')
        assert direct.post(path, **body).status_code == 200
        [seen] = server.seen()
        assert "port" in seen["guided_decoding_guide"][0][0] and seen["input_ids"][0][-4:] == [151667, 271, 151668, 271]


def test_headers_come_before_the_first_text_and_a_silent_stream_is_kept_alive(server, direct):
    say(server, "<think>" + "\n" * 3 + "</think>Low.", step=20)
    body = {"messages": [user("Hi")], "stream": True}
    url = f"{direct.url}/v1/chat/completions"
    with requests.post(url, json=body, headers=direct.headers, stream=True, timeout=15) as response:
        assert response.status_code == 200 and next(response.iter_lines(chunk_size=None)) == b": keep-alive"
    server.seen()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "no compaction"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "web_search_call"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input_file"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "input_image"),
        ({"input": [3]}, "input[0]"),
        ({"input": []}, "at least one"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"reasoning": {"effort": "hard"}}, "reasoning.effort"),
        ({"instruction": "Hi"}, "Did you mean instructions?"),
    ],
)
def test_responses_refuses_by_name(direct, body, words):
    response = direct.post("/v1/responses", **{"input": "Hi", "stream": True, **body})
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_anthropics_tool_runner_sends_the_whole_conversation(server, direct):
    """By default it would keep a thread on the server, and send only what is new."""

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """The next low tide."""
        say(server, "At noon.")
        return "noon"

    say(server, CALLS)
    client = anthropic.Anthropic(base_url=direct.url, api_key=KEY, max_retries=0)
    runner = client.beta.messages.tool_runner(
        model="any", max_tokens=99, tools=[tide], messages=[user("When's the ebb?")]
    )
    assert runner.until_done().content[0].text == "At noon."
    prompt = preprocessor(checkpoint("qwen3")).tokenizer.decode(server.seen()[0]["input_ids"][0])
    assert "When's the ebb?" in prompt and "noon" in prompt


def test_the_settings_that_agent_frameworks_send_by_default_are_accepted(server, direct):
    say(server, "Low.")
    defaults = {"text": {"verbosity": "low"}, "reasoning": {"effort": "none"}, "include": []}
    assert direct.client.responses.create(model="gpt-5", input="Hi", **defaults).output_text == "Low."
    assert direct.chat([user("Hi")], verbosity="low").choices[0].message.content == "Low."


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread is not supported"),
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "a document as text"),
        ({"messages": [user([{"type": "image", "source": {"type": "base64", "data": "AA"}}])]}, "takes only text"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "user, assistant or system"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type"),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences"),
    ],
)
def test_messages_refuses_in_its_own_shape(direct, body, words):
    response = direct.post("/v1/messages", **{"messages": [user("Hi")], "max_tokens": 9, **body})
    error = response.json()
    assert (response.status_code, error["type"], error["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in error["error"]["message"] and error["request_id"] == response.headers["request-id"]


def test_keys_models_and_origins(servers, direct):
    client = anthropic.Anthropic(base_url=direct.url, api_key=KEY)
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("qwen3", 40960)]
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="other").messages.count_tokens(model="any", messages=[user("Hi")])
    assert refused.value.body["error"]["type"] == "authentication_error"

    def allowed(gateway, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = requests.options(f"{gateway.url}/v1/messages", headers=headers, timeout=10)
        return "access-control-allow-origin" in response.headers

    assert allowed(direct, "https://example.org")
    assert not allowed(direct, "https://example.com") and not allowed(servers[2], "https://example.org")


def test_the_gateways_own_refusals_are_counted_once(server, gateway):
    def count_after_a_404():
        """Counts come late. Those of earlier requests show before this one, or with it."""
        missing = server.metric("tritok_refusals_total", cause="not_found")
        assert gateway.get("/v1/nothing").status_code == 404
        wait_for(lambda: server.metric("tritok_refusals_total", cause="not_found") > missing)
        time.sleep(0.5)
        return server.metric("tritok_refusals_total")

    before = count_after_a_404()
    assert gateway.post("/v1/responses", input="Hi", background=True).status_code == 400
    assert gateway.post("/v1/responses", input=[{"role": "cook", "content": "Hi"}]).status_code == 400
    assert count_after_a_404() == before + 3


def test_a_request_can_be_followed(server, gateway, request):
    own_id = f"mine-{request.node.callspec.id[0]}"
    count = say(server, "Low tide.")
    reply = gateway.chat([user("my secret")], extra_headers={"X-Request-Id": own_id})
    assert reply._request_id == own_id and server.seen()[0]["id"].startswith(own_id)
    made = gateway.client.with_options(default_headers={"X-Request-Id": "a b"}).models.with_raw_response.list()
    assert re.fullmatch(r"\w+", made.headers["x-request-id"])

    log = getattr(gateway, "log", lambda: server.log)
    [line] = wait_for(lambda: [line for line in log().splitlines() if own_id in line])
    entry = json.loads(line) if line.startswith("{") else dict(pair.split("=") for pair in line.split())
    values = [str(entry[key]) for key in ("model", "status", "cause", "input_tokens", "output_tokens")]
    assert values == ["qwen3", "200", "stop", str(reply.usage.prompt_tokens), str(count)]
    assert 0 < float(entry["first_token_ms"]) <= float(entry["total_ms"]) and "secret" not in log()


def test_generate_has_its_line_too(server):
    say(server, "Low.")
    server.generate(text_input="Hi", id="plain-1")
    assert server.seen()[0]["id"].startswith("plain-1")
    server.refusal(text_input="Hi", id="plain-2", top_p=2)
    wait_for(lambda: "plain-2" in server.log)
    entries = [json.loads(line) for line in server.log.splitlines() if "plain-" in line]
    assert [(entry["status"], entry["cause"]) for entry in entries] == [(200, "stop"), (400, "invalid")]
