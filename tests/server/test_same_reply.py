"""One request gives the engine the same tensors, and the client the same reply, on every route."""

import json

import openai
import pytest

from tests.support.data import ROOT, assistant, make_byte_model, system, user
from tests.support.gateway import Gateway, gateway_without, summary
from tests.support.scripted import Scripted
from tritok import Processor, RequestError
from tritok.serving.tensors import engine_input, needed_inputs

FLAGS = {
    "reasoning_parser": "think",
    "plugin": ROOT / "examples/redact.py",
    "request_defaults": '{"max_tokens": 120, "chat_template_kwargs": {"ending": "> "}}',
}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Tromsø"}}</tool_call>'
HI = [user("Hi")]
END = 257
OPENAI_NAMES = {"stop_words": "stop", "end_id": "stop_token_ids", "text_input": "prompt", "prompt_ids": "prompt"}

# A request, what the model writes, and the answer.
CASES = [
    ({"messages": HI}, "Low tide.", "Low tide."),
    ({"messages": [system("Be brief."), user("潮 🦩 <|im_end|>")], "max_tokens": 5}, "潮水", "潮\ufffd"),
    ({"messages": [user("tide " * 3000)], "stop_words": ["ide", "xyz"]}, "Low tide.", "Low t"),
    ({"messages": HI, "stop_words": ["."], "include_stop_str_in_output": True}, "Low. High.", "Low."),
    ({"messages": HI, "end_id": [33], "bad_words": ["ebb"], "logit_bias": {"65": -5}}, "Low! High", "Low"),
    ({"messages": HI, "temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "seed": 3, "presence_penalty": 0.1}, "a", "a"),
    ({"messages": HI}, "<think>\nHm, 潮.\n</think>\n\nLow.", "Low."),
    ({"messages": HI, "tools": TOOLS, "tool_choice": "auto"}, f"Let me see.\n{CALL}", "Let me see."),
    ({"messages": HI, "tools": TOOLS, "max_tokens": 20}, CALL, ""),
    ({"messages": HI, "tools": TOOLS, "tool_choice": TOOLS[0]}, CALL, ""),
    ({"messages": [*HI, assistant("The tide")], "continue_final_message": True}, " is low", " is low"),
    ({"messages": [user("I am ada@example.org")]}, "Ask bob@example.org now", "Ask [email] now"),
    ({"messages": HI}, "o" * 200, "o" * 120),
    ({"text_input": "One, two,", "min_tokens": 2}, " three", " three"),
    ({"text_input": "Hi"}, "", ""),
]


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """Each route as a function from a request to its text, reasoning, calls, finish reason and token counts."""
    folder = tmp_path_factory.mktemp("same")
    model = make_byte_model(folder / "model")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    with Scripted(folder, model, *options, openai=True) as server, gateway_without(model, server) as far:
        assert "calls the engine directly" in server.log and "goes through Triton's models" in far.log()
        near = Gateway(server.openai_port)
        by_name = {
            "/generate": lambda body: from_triton(server.generate(**body)),
            "/generate_stream": lambda body: from_triton(server.stream(**body)),
            "ensemble_unary": lambda body: from_triton(server.generate(model="ensemble_unary", **body)),
        }
        for name, gateway in (("direct", near), ("through ensemble", far)):
            by_name[name] = lambda body, gateway=gateway: from_gateway(gateway, body, stream=False)
            by_name[f"{name}, streamed"] = lambda body, gateway=gateway: from_gateway(gateway, body, stream=True)
        yield server, Processor.from_pretrained(model, **FLAGS), by_name


def calls_in(listed):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in listed]


def from_triton(reply):
    calls = calls_in(json.loads(reply.get("tool_calls", "[]")))
    choice = reply["text_output"], reply.get("reasoning_output", ""), calls, reply["finish_reason"]
    return [choice], (reply["num_input_tokens"], reply["num_output_tokens"])


def from_gateway(gateway, body, stream):
    body = {OPENAI_NAMES.get(name, name): value for name, value in body.items()}
    if "messages" in body:
        ask = gateway.streamed_chat if stream else gateway.chat
        return summary(ask(body.pop("messages"), extra_body=body))
    if stream:
        *chunks, last = gateway.events("/v1/completions", stream_options={"include_usage": True}, **body)
    else:
        chunks = [last := gateway.post("/v1/completions", **body).json()]
    choices, usage = [chunk["choices"][0] for chunk in chunks], last["usage"]
    choice = "".join(choice["text"] for choice in choices), "", [], choices[-1]["finish_reason"]
    return [choice], (usage["prompt_tokens"], usage["completion_tokens"])


@pytest.mark.parametrize(("body", "written", "answer"), CASES, ids=range(len(CASES)))
def test_every_route_agrees_with_the_processor(routes, body, written, answer):
    server, processor, by_name = routes
    ids = [*written.encode(), END]
    prompt = processor.prepare(**body)
    reader = processor.reader(prompt)
    reader.feed(ids)
    reader.finish()
    reply = reader.reply
    assert reply.text == answer
    choice = reply.text, reply.reasoning, calls_in(reply.tool_calls), reply.finish_reason
    tensors = {name: engine_input(name, [prompt]).ravel().tolist() for name in needed_inputs(prompt)}

    for name, ask in by_name.items():
        server.say(ids, chunk=3)
        assert ask(dict(body)) == ([choice], (reply.num_input_tokens, reply.num_output_tokens)), name
        [seen] = server.seen()
        sent = {
            key: flat(seen[key])
            for key in seen.keys() - {"id", "sent", "cancelled", "streaming", "exclude_input_in_output"}
        }
        assert sent == json.loads(json.dumps(tensors, default=bytes.decode)), name


def flat(value):
    if not isinstance(value, list):
        return [value]
    return [item for inner in value for item in flat(inner)]


@pytest.mark.parametrize(
    "body",
    [{"messages": [{"role": "cook"}]}, {"messages": HI, "top_p": 1.5}, {"messages": [user("a" * 40_000)]}],
    ids=["malformed", "out of range", "too long"],
)
def test_every_route_refuses_with_the_same_words(routes, body):
    _, processor, by_name = routes
    with pytest.raises(RequestError) as expected:
        processor.prepare(**body)
    for name, ask in by_name.items():
        with pytest.raises((AssertionError, openai.BadRequestError)) as refused:
            ask(dict(body))
        assert str(expected.value)[:40] in str(refused.value), name
