"""The count and the budget of reasoning, `return_token_ids` and `--capture`, through Triton."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.data import ROOT, user
from tests.support.formats import chat_template, make_byte_checkpoint
from tests.support.gateway import Gateway, gateway_without
from tests.support.scripted import Scripted
from tests.support.server import wait_for

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
CALLS = "{% for c in calls %}<tool_call>\n{{ c | tojson }}\n</tool_call>{% endfor %}"
TEMPLATE = chat_template(CALLS, "<think>{{ m.reasoning_content }}</think>")
HI = [user("Hi")]
PROMPT = "<|turn|>user\nHi<|over|><|turn|>assistant\n"
PROMPT_IDS = [256, *b"user\nHi", 257, 256, *b"assistant\n"]
THOUGHT = "abcdefghij" * 3
WHOLE, CLOSED = f"<think>{THOUGHT}</think>Low.", "<think>abcde</think>High."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokens = {"<|turn|>": True, "<|over|>": True}
    folder = tmp_path_factory.mktemp("reasoning") / "model"
    return make_byte_checkpoint(folder, TEMPLATE, tokens, ["<|over|>"], eos_token="<|over|>")


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "capture.jsonl"
    path.touch(0o644)
    return path


@pytest.fixture(scope="module")
def started(tmp_path_factory, model, capture):
    with Scripted(tmp_path_factory.mktemp("served"), model, openai=True, serve=["--capture", capture]) as served:
        yield served


def thinking(server, text=WHOLE, **pace):
    server.say(text.encode(), after=[(list(b"</think>"), list(b"High."))], **pace)
    return server


@pytest.fixture
def server(started):
    return thinking(started)


@pytest.fixture(scope="module", params=["direct", "through ensemble"])
def gateway(request, started, model):
    if request.param == "direct":
        yield Gateway(started.openai_port)
        return
    with gateway_without(model, started) as remote:
        yield remote
        assert "goes through Triton's models" in remote.log()


def captured(path, request_id):
    def lines():
        return [line for line in map(json.loads, path.read_text().split("\n")[:-1]) if line["id"] == request_id]

    return wait_for(lines)


def named(gateway, request_id):
    twin = Gateway(gateway.port)
    twin.headers["x-request-id"] = request_id
    return twin


def test_generate_counts_and_limits_reasoning(server):
    assert server.generate(messages=HI)["num_reasoning_tokens"] == len(THOUGHT)
    for ask in (server.generate, server.stream):
        reply = ask(messages=HI, thinking_token_budget=5)
        assert (reply["reasoning_output"], reply["text_output"], reply["finish_reason"]) == ("abcde", "High.", "stop")
        counts = [reply[f"num_{kind}_tokens"] for kind in ("input", "output", "reasoning")]
        assert counts == [len(PROMPT_IDS), len(CLOSED), 5]
    unary = server.infer("ensemble_unary", messages=[[json.dumps(HI)]] * 2, thinking_token_budget=[[3], [99]])
    assert (unary["text_output"].tolist(), unary["num_reasoning_tokens"].tolist()) == ([b"High.", b"Low."], [3, 30])
    assert "return_token_ids is not supported" in server.refusal(messages=HI, return_token_ids=True)


def test_the_engine_is_stopped_at_the_budget_and_goes_on_from_the_closed_block(server):
    thinking(server, "<think>" + "a" * 9000, step=0.005)
    server.generate(messages=HI, thinking_token_budget=5, max_tokens=9000)
    first, second = sorted(server.seen(2), key=lambda seen: len(seen["input_ids"][0]))
    closed = b"<think>aaaaa</think>"
    assert first["cancelled"] and not second["cancelled"]
    assert (second["input_ids"], second["request_output_len"]) == ([[*PROMPT_IDS, *closed]], [9000 - len(closed)])


def test_a_client_that_leaves_after_the_budget_stops_the_second_request(server, capture):
    server.say(WHOLE.encode(), step=0.005, after=[(list(b"</think>"), list(b"b" * 9000))])
    events = server.events(id="left", messages=HI, thinking_token_budget=5)
    next(event for event in events if event["text_output"])
    events.close()
    assert max(server.seen(2), key=lambda seen: len(seen["input_ids"][0]))["cancelled"]
    [line] = captured(capture, "left")
    assert line["raw_reply"].startswith("<think>abcde</think>b") and line["finish_reason"] is None


def test_every_api_counts_and_limits_reasoning(server, gateway):
    for chat in (gateway.chat, gateway.streamed_chat):
        reply = chat(HI, extra_body={"thinking_token_budget": 5})
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("High.", len(CLOSED))
        assert reply.usage.completion_tokens_details.reasoning_tokens == 5
    message = gateway.post(
        MESSAGES, messages=HI, max_tokens=99, thinking={"type": "enabled", "budget_tokens": 5}
    ).json()
    assert (message["content"][0]["thinking"], message["content"][1]["text"]) == ("abcde", "High.")
    assert (message["stop_reason"], message["usage"]["output_tokens_details"]) == ("end_turn", {"thinking_tokens": 5})
    usage = gateway.post("/v1/responses", input="Hi").json()["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": len(THOUGHT)}
    refusal = gateway.post(COMPLETIONS, prompt="<think>", thinking_token_budget=5, max_tokens=99)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "thinking_token_budget")


def test_token_ids_are_where_vllm_puts_them(server, gateway):
    asked = {"messages": HI, "thinking_token_budget": 5, "return_token_ids": True}
    whole = gateway.post(CHAT, **asked).json()
    assert (whole["prompt_token_ids"], bytes(whole["choices"][0]["token_ids"])) == (PROMPT_IDS, CLOSED.encode())
    first, *later = gateway.events(CHAT, **asked)
    assert first["prompt_token_ids"] == PROMPT_IDS and not any("prompt_token_ids" in chunk for chunk in later)
    assert b"".join(bytes(chunk["choices"][0]["token_ids"]) for chunk in later) == CLOSED.encode()
    assert "token_ids" not in gateway.post(CHAT, messages=HI, return_token_ids=False).text

    server.say(b"one two three")
    asked = {"prompt": ["a", "bc"], "stop": " two", "return_token_ids": True}
    choices = gateway.post(COMPLETIONS, **asked).json()["choices"]
    assert [bytes(choice["prompt_token_ids"]) for choice in choices] == [b"a", b"bc"]
    assert [bytes(choice["token_ids"]) for choice in choices] == [b"one two"] * 2
    second = [
        choice for chunk in gateway.events(COMPLETIONS, **asked) for choice in chunk["choices"] if choice["index"]
    ]
    assert second[0]["prompt_token_ids"] == list(b"bc")
    assert b"".join(bytes(choice["token_ids"]) for choice in second) == b"one two"


def test_a_call_of_a_custom_tool_has_its_input_as_text(server, gateway):
    server.say(b'<tool_call>\n{"name": "sh", "arguments": {"input": "ls \\"a\\""}}\n</tool_call>')
    asked = {"messages": HI, "tools": [{"type": "custom", "custom": {"name": "sh"}}]}
    [whole] = gateway.post(CHAT, **asked).json()["choices"][0]["message"]["tool_calls"]
    deltas = [chunk["choices"][0]["delta"] for chunk in gateway.events(CHAT, **asked)]
    [streamed] = [call for delta in deltas for call in delta.get("tool_calls", ())]
    for call in (whole, streamed):
        assert (call["type"], call["custom"]) == ("custom", {"name": "sh", "input": 'ls "a"'})


def test_capture_has_each_prompt_and_raw_reply_once_and_in_private(server, gateway, capture):
    request_id = f"captured-{gateway.port}"
    named(gateway, request_id).post(CHAT, messages=HI, thinking_token_budget=5)
    [line] = captured(capture, request_id)
    assert (line["prompt"], line["raw_reply"], line["finish_reason"]) == (PROMPT, CLOSED, "stop")
    assert capture.stat().st_mode & 0o777 == 0o600
    assert THOUGHT[:5] not in server.log


def old_repository(tmp_path, model, form, plugin):
    repository = shutil.copytree(Path(__file__).parent / "formats" / form, tmp_path / "models")
    for config in repository.glob("*/config.pbtxt"):
        text = config.read_text().replace('"MODEL"', f'"{model}"').replace('"8"', '"800"')
        config.write_text(text.replace('\\"PLUGIN\\"', plugin and f'\\"{plugin}\\"'))
    return tmp_path


def test_a_repository_of_format_2_has_the_budget_and_its_plugin_hides_the_ids(tmp_path, model):
    with Scripted(old_repository(tmp_path, model, "2", ROOT / "examples/redact.py"), None, openai=True) as server:
        gateway = Gateway(thinking(server).openai_port)
        assert server.generate(messages=HI, max_tokens=99, thinking_token_budget=5)["text_output"] == "High."
        enabled = {"type": "enabled", "budget_tokens": 5}
        message = gateway.post(MESSAGES, messages=HI, max_tokens=99, thinking=enabled).json()
        assert (message["content"][1]["text"], message["usage"]["output_tokens_details"]["thinking_tokens"]) == (
            "High.",
            5,
        )
        for text, why in (("Hi", "reply filter"), ("a@b.org", "edits this prompt")):
            error = gateway.post(CHAT, messages=[user(text)], return_token_ids=True).json()["error"]
            assert error["param"] == "return_token_ids" and why in error["message"]
        assert not list(tmp_path.rglob("capture*"))


def test_a_true_ensemble_serves_a_budget_that_the_model_keeps_and_refuses_any_other(tmp_path, model):
    capture, folder = tmp_path / "capture.jsonl", old_repository(tmp_path, model, "2-no-streaming", "")
    with Scripted(folder, None, openai=True, env=os.environ | {"TRITOK_CAPTURE": str(capture)}) as server:
        gateway = named(Gateway(thinking(server).openai_port), "true")
        asked = {"messages": HI, "max_tokens": 99, "return_token_ids": True}
        reply = gateway.post(CHAT, thinking_token_budget=50, **asked).json()
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(THOUGHT)}
        assert (reply["prompt_token_ids"], bytes(reply["choices"][0]["token_ids"])) == (PROMPT_IDS, WHOLE.encode())
        assert [(line["prompt"], line["raw_reply"]) for line in captured(capture, "true")] == [(PROMPT, WHOLE)]
        refusal = gateway.post(CHAT, thinking_token_budget=5, **asked)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "thinking_token_budget")
