"""Tool calls, reasoning, failures and cancellation, through the gateway and a real Triton with a scripted engine."""

import json
import signal
import socket

import openai
import pytest

from tests.support.data import checkpoint, preprocessor, user
from tests.support.gateway import Gateway, gateway_for, summary
from tests.support.scripted import Scripted
from tests.support.server import wait_for

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide height", "parameters": PARAMETERS}}]
QUESTION = [user("Tide in Tromsø and Oslo?")]
ARGUMENTS = [{"port": "Tromsø"}, {"port": "Oslo"}]
CALLS = [("tide", json.dumps(arguments, ensure_ascii=False)) for arguments in ARGUMENTS]
WRITTEN = "\n".join(f'<tool_call>\n{{"name": "tide", "arguments": {text}}}\n</tool_call>' for _, text in CALLS)
END = 151645


class Deployment:
    def __init__(self, server, name):
        self.server, self.gateway, self.folder = server, Gateway(server.openai_port), checkpoint(name)

    def say(self, text, **how):
        ids = preprocessor(self.folder).tokenizer.encode(text).tolist()
        self.server.say([*ids, END], **how)
        return ids


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    with Scripted(tmp_path_factory.mktemp("qwen3"), checkpoint("qwen3"), "--max-requests=2", openai=True) as server:
        yield Deployment(server, "qwen3")


def round_trip(deployment, thought):
    from transformers import AutoTokenizer

    gateway, server = deployment.gateway, deployment.server
    deployment.say(f"<think>\n{thought}\n</think>\n\n{WRITTEN}" if thought else WRITTEN)
    first = gateway.chat(QUESTION, tools=TOOLS)
    message = first.choices[0].message
    assert summary(first)[0] == [("", thought, CALLS, "tool_calls")]
    assert (first.model, message.content) == (deployment.folder.name, None)
    assert len({call.id for call in message.tool_calls}) == 2
    assert summary(gateway.streamed_chat(QUESTION, tools=TOOLS)) == summary(first)
    direct = server.generate(messages=QUESTION, tools=TOOLS)
    assert [tuple(call["function"].values()) for call in json.loads(direct["tool_calls"])] == CALLS
    assert direct.get("reasoning_output", "") == thought

    server.seen(3)
    deployment.say("Both are low.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "1.8 m"} for call in message.tool_calls]
    second = gateway.chat([*QUESTION, message, *results], tools=TOOLS)
    assert summary(second)[0] == [("Both are low.", "", [], "stop")]

    calls = [{"type": "function", "function": {"name": "tide", "arguments": arguments}} for arguments in ARGUMENTS]
    said = {"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": calls}
    reference = AutoTokenizer.from_pretrained(deployment.folder).apply_chat_template(
        [*QUESTION, said, *results], tools=TOOLS, add_generation_prompt=True, return_dict=True
    )
    assert server.seen()[0]["input_ids"] == [reference["input_ids"]]


def test_a_round_trip_on_qwen2_5_without_streaming(tmp_path):
    with Scripted(tmp_path, checkpoint("qwen2.5-instruct"), "--no-streaming", openai=True) as server:
        deployment = Deployment(server, "qwen2.5-instruct")
        round_trip(deployment, "")

        deployment.say("one two three")
        chunks = deployment.gateway.chat(QUESTION, stream=True)
        assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "one two three", None]
        with pytest.raises(openai.BadRequestError, match=r"\bn is 99"):
            deployment.gateway.chat(QUESTION, n=99)
        deployment.say("one two three", fail_after=1)
        with pytest.raises(openai.InternalServerError, match="expected 2 dims"):
            deployment.gateway.chat(QUESTION)


def test_a_round_trip_on_qwen3(qwen3):
    round_trip(qwen3, "Two ports, so two calls.")


def test_a_call_cut_by_the_token_limit_is_no_call(qwen3):
    limit = len(qwen3.say('Let me look.\n<tool_call>\n{"name": "ti'))
    qwen3.say(f"Let me look.\n{WRITTEN}")
    for ask in (qwen3.gateway.chat, qwen3.gateway.streamed_chat):
        assert summary(ask(QUESTION, tools=TOOLS, max_tokens=limit))[0] == [("Let me look.", "", [], "length")]


def test_with_thinking_off_the_answer_is_content(qwen3):
    qwen3.say("7")
    reply = qwen3.gateway.chat(QUESTION, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert summary(reply)[0] == [("7", "", [], "stop")]
    assert qwen3.server.seen()[0]["input_ids"][0][-4:] == [151667, 271, 151668, 271]


def test_an_engine_failure_is_a_500_or_an_error_event(qwen3):
    qwen3.say("one two three four", fail_after=2)
    with pytest.raises(openai.InternalServerError, match="expected 2 dims"):
        qwen3.gateway.chat(QUESTION)
    *chunks, last = qwen3.gateway.events("/v1/completions", prompt="Hi")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "one two"
    assert last["error"]["type"] == "server_error"
    with pytest.raises(openai.APIError, match="expected 2 dims"):
        list(qwen3.gateway.chat(QUESTION, stream=True))


@pytest.mark.parametrize(
    ("stream", "text"),
    [(False, ""), (True, ""), (True, "<tool_call>"), (True, "Hi <tool_call>")],
    ids=["whole", "streamed", "before the first event", "while a call is gathered"],
)
def test_a_client_that_leaves_cancels_the_engine(qwen3, stream, text):
    ids = qwen3.say(text + " tide" * 2000, step=0.01)
    body = json.dumps({"messages": QUESTION, "tools": TOOLS, "stream": stream}).encode()
    started = lambda: qwen3.server.metric("nv_inference_exec_count", model="tensorrt_llm")  # noqa: E731
    before = started()
    with socket.create_connection(("127.0.0.1", qwen3.gateway.port)) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        wait_for(lambda: started() > before)
    [seen] = qwen3.server.seen()
    assert seen["cancelled"] and seen["sent"] < len(ids)
    assert "Traceback" not in qwen3.server.log


def test_overload_is_a_503(qwen3):
    qwen3.say(" tide" * 2000, step=0.01)
    with qwen3.gateway.chat(QUESTION, stream=True), qwen3.gateway.chat(QUESTION, stream=True):
        response = qwen3.gateway.post("/v1/chat/completions", messages=QUESTION)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "overloaded")
    assert "Retry-After" in response.headers
    qwen3.server.seen(2)


def test_streams_finish_after_sigterm(qwen3):
    qwen3.say(" tide" * 100, step=0.01)
    with gateway_for(qwen3.server.grpc_url, "--served-model-name", "mine") as gateway:
        stream = gateway.chat(QUESTION, stream=True)
        gateway.process.send_signal(signal.SIGTERM)
        chunks = list(stream)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " tide" * 100
        assert (chunks[-1].model, chunks[-1].choices[0].finish_reason) == ("mine", "stop")
        assert gateway.process.wait(30) == 0
