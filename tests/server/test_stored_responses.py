"""The responses API on the wire: both schemas, and stored responses in memory and in a real Valkey or Redis."""

import asyncio
import contextlib
import json

import openai
import psutil
import pytest
import redis
import requests

from tests.support.data import shared, user
from tests.support.formats import ids_of_text, public_checkpoint, public_processor
from tests.support.gateway import Gateway, gateway_for
from tests.support.responses import QWEN3, check_open_responses, check_openai, model_turn
from tests.support.scripted import Scripted
from tests.support.server import Served, command_of, free_ports, tritok
from tests.support.valkey import PASSWORD, valkey
from tritok.gateway.store import KEEP_SECONDS, MemoryStorage, UnavailableError

TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object", "properties": {}}}
CALL = model_turn(QWEN3, "Let me look.", call=("tide", {"port": "Oslo"}))
ANSWER = model_turn(QWEN3, "It is low.", "Low.")
KEYS = ("--api-key=mine", "--api-key=yours")
MOST_BYTES = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Scripted(tmp_path_factory.mktemp("responses"), public_checkpoint(QWEN3), openai=True)
    server.command += KEYS
    with server:
        yield server


@pytest.fixture(scope="module")
def in_memory(server):
    return Gateway(server.openai_port, "mine")


@pytest.fixture(scope="module")
def store_url():
    with valkey(*free_ports(1)) as url:
        yield url


@pytest.fixture(scope="module")
def with_store(server, store_url):
    options = ("--store", store_url, f"--max-body-bytes={MOST_BYTES}", *KEYS)
    with gateway_for(server.grpc_url, *options, key="mine") as gateway:
        yield gateway


@pytest.fixture(params=["in_memory", "with_store"])
def gateway(request):
    return request.getfixturevalue(request.param)


def say(server, text, **how):
    server.say(ids_of_text(public_processor(QWEN3), text), chunk=8, **how)


def ask(server, gateway, written=ANSWER, **body):
    """The response, and the prompt that the engine got."""
    say(server, written)
    if body.pop("stream", False):
        response = events_of(gateway, **body)[-1]["response"]
    else:
        reply = gateway.post("/v1/responses", **body)
        assert reply.status_code == 200, reply.text
        response = reply.json()
    return response, public_processor(QWEN3).preprocessor.tokenizer.decode(server.seen()[0]["input_ids"][0])


def events_of(gateway, headers=(), **body):
    headers = gateway.headers | dict(headers)
    reply = requests.post(f"{gateway.url}/v1/responses", json=body | {"stream": True}, headers=headers, timeout=120)
    *frames, done, end = reply.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", ""), reply.text
    return [json.loads(frame.split("\ndata: ")[1]) for frame in frames if not frame.startswith(":")]


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def assert_unknown(gateway, response):
    """Returns the last message."""
    path = f"/v1/responses/{response['id']}"
    replies = [gateway.get(path), requests.delete(gateway.url + path, headers=gateway.headers, timeout=120)]
    replies.append(gateway.post("/v1/responses", input=[user("Hi"), *references(response)], stream=True))
    replies.append(gateway.post("/v1/responses", input="And?", previous_response_id=response["id"]))
    assert [reply.status_code for reply in replies] == [404] * 4
    assert [reply.json()["error"]["param"] for reply in replies[2:]] == ["input", "previous_response_id"]
    return replies[-1].json()["error"]["message"]


@pytest.mark.parametrize(
    ("written", "how", "body"),
    [
        (ANSWER, {}, {}),
        (CALL, {}, {"tools": [TIDE, {"type": "web_search"}], "instructions": "Be brief.", "metadata": {"a": "b"}}),
        (CALL, {}, {"tools": [TIDE], "tool_choice": {"type": "allowed_tools", "tools": [TIDE]}, "store": False}),
        (ANSWER, {}, {"max_output_tokens": 9, "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}),
        (ANSWER, {"fail_after": 8, "step": 0.3}, {"temperature": 1, "truncation": "auto"}),
    ],
    ids=["answer", "call", "allowed", "incomplete", "failed"],
)
def test_replies_and_events_pass_both_schemas(server, in_memory, written, how, body):
    say(server, written, **how)
    for event in events_of(in_memory, input="Hi", **body):
        check_openai(event)
        if "reasoning_text" not in event["type"]:
            check_open_responses(event)
    assert (event["type"] == "response.failed") == bool(how)
    for event in events_of(in_memory, {"OpenResponses-Version": "latest"}, input="Hi", **body):
        check_open_responses(event)
    server.seen(2)
    if not how:
        response, _ = ask(server, in_memory, written, input="Hi", **body)
        check_openai(response)
        check_open_responses(response)
        assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] <= response["usage"]["output_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_stored_items_give_the_prompt_that_the_whole_conversation_does(server, gateway, stream):
    """Only the instructions are not carried over."""
    shared_body = {"tools": [TIDE], "stream": stream}
    first, _ = ask(server, gateway, CALL, input="Tide?", instructions="Be long.", **shared_body)
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "1.8 m"}
    history = [user("Tide?"), *first["output"], result]
    _, expected = ask(server, gateway, input=history, **shared_body)
    second, by_id = ask(server, gateway, input=[result], previous_response_id=first["id"], **shared_body)
    _, by_reference = ask(server, gateway, input=[user("Tide?"), *references(first), result], **shared_body)
    bare = {"type": "reasoning", "id": first["output"][0]["id"], "summary": []}
    _, by_bare_id = ask(server, gateway, input=[history[0], bare, *history[2:]], **shared_body)
    assert by_id == by_reference == by_bare_id == expected and "Let me look." in expected
    assert (second["previous_response_id"], second["store"]) == (first["id"], True)
    assert gateway.get(f"/v1/responses/{second['id']}").json() == second

    assert gateway.client.responses.delete(first["id"]) is None
    assert_unknown(gateway, first)
    body = {"input": "And wind?", "previous_response_id": second["id"], "tools": [TIDE]}
    third, prompt = ask(server, gateway, **body)
    assert prompt == ask(server, gateway, input=[*history, *second["output"], user("And wind?")], tools=[TIDE])[1]
    assert gateway.client.responses.input_tokens.count(**body).input_tokens == third["usage"]["input_tokens"]


@pytest.mark.parametrize(("name", "words"), [("aisdk-openai-2", "It is low."), ("aisdk-realmodel-2", "Low.")])
def test_captured_requests_that_name_stored_items(server, in_memory, name, words):
    body = json.loads(shared(f"clients/{name}.json").read_text())
    assert in_memory.post("/v1/responses", **body).status_code == 404
    earlier, _ = ask(server, in_memory, input="Hi")
    reference = body["input"][1]
    [reference["id"]] = [item["id"] for item in earlier["output"] if item["id"][:2] == reference["id"][:2]]
    assert words in ask(server, in_memory, **body)[1]


def test_arguments_that_a_client_wrote_anew_are_the_models_own_again(server, in_memory):
    """The Vercel AI SDK names the reasoning by reference, but parses each call and sends it back compact."""
    response, first = ask(server, in_memory, CALL, input="Tide?", tools=[TIDE])
    call = response["output"][1]
    for arguments, is_same in (('{"port":"Oslo"}', True), ('{"port":"Bergen"}', False)):
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "1.8 m"}
        history = [user("Tide?"), references(response)[0], call | {"arguments": arguments}, result]
        _, second = ask(server, in_memory, input=history, tools=[TIDE])
        assert (second.startswith(first + CALL), "Bergen" in second) == (is_same, not is_same)


@pytest.mark.parametrize(("before", "kinds"), [("", "rs fc msg"), ("Wait, wait.\n", "rs msg fc msg")])
def test_words_after_a_call_stay_after_it(server, in_memory, before, kinds):
    written = CALL.replace("<tool_call>", f"{before}<tool_call>").replace("<|im_end|>", "\nSoon.<|im_end|>")
    output = ask(server, in_memory, written, input="Tide?", tools=[TIDE])[0]["output"]
    assert [item["id"].split("_")[0] for item in output] == kinds.split()
    assert output[-1]["content"][0]["text"].lstrip() == "Soon."


def test_only_the_key_that_made_a_response_finds_it(server, gateway):
    response, _ = ask(server, gateway, input="A secret")
    assert_unknown(Gateway(gateway.port, "yours"), response)
    assert Gateway(gateway.port, "wrong").get(f"/v1/responses/{response['id']}").status_code == 401
    other_header = requests.get(
        f"{gateway.url}/v1/responses/{response['id']}", headers={"x-api-key": "mine"}, timeout=99
    )
    assert other_header.json() == response


def test_store_false_keeps_nothing(server, gateway):
    response, _ = ask(server, gateway, input="Hi", store=False)
    assert response["store"] is False
    assert ("--store" in assert_unknown(gateway, response)) != hasattr(gateway, "process")


def test_a_large_conversation_is_loaded_within_the_limit_on_bodies(server, with_store):
    """An unknown key of an item is stored, but is not in the prompt."""
    padded = user("Tide?") | {"padding": "a" * (MOST_BYTES * 3 // 5)}
    first, _ = ask(server, with_store, input=[padded])
    assert "Tide?" in ask(server, with_store, input="And?", previous_response_id=first["id"])[1]
    assert with_store.post("/v1/responses", input=[padded], previous_response_id=first["id"]).status_code == 413


def test_workers_and_replicas_share_the_store(server, with_store, store_url):
    response, _ = ask(server, with_store, input="Tide?")
    with gateway_for(server.grpc_url, "--gateway-workers=2", *KEYS, key="mine", TRITOK_STORE=store_url) as replica:
        for _ in range(8):
            response, prompt = ask(server, replica, input="And?", previous_response_id=response["id"])
    assert "Tide?" in prompt and prompt.count("And?") == 8
    with redis.Redis.from_url(store_url) as client:
        assert all(0 < client.ttl(name) <= KEEP_SECONDS for name in client.scan_iter())


def test_serve_hands_the_store_on_without_showing_its_password(byte_model, with_store, store_url):
    with Served(byte_model, "--backend=echo", "--store", store_url, "--api-key=mine", openai=True) as served:
        response = Gateway(served.openai_port, "mine").post("/v1/responses", input="Hi").json()
        assert with_store.get(f"/v1/responses/{response['id']}").json() == response
        processes = [psutil.Process(served.process.pid), *served.processes(), psutil.Process(with_store.process.pid)]
        assert PASSWORD not in served.log + "".join(map(command_of, processes))


def test_a_store_that_fails_costs_no_reply_and_is_used_again_when_it_is_back(server):
    [port] = free_ports(1)
    with contextlib.ExitStack() as stack:
        with valkey(port) as url:
            gateway = stack.enter_context(gateway_for(server.grpc_url, f"--store={url}"))
            stored, _ = ask(server, gateway, input="Hi")
        assert ask(server, gateway, input="Hi")[0]["store"] is False
        refused = gateway.post("/v1/responses", input="And?", previous_response_id=stored["id"])
        assert refused.status_code == 503 and "--store" in refused.text
        with valkey(port):
            assert ask(server, gateway, input="Hi")[0]["store"] is True
            assert_unknown(gateway, stored)
        assert "was not stored" in gateway.log() and PASSWORD not in gateway.log() + refused.text


def test_a_store_that_cannot_work_is_refused_without_its_password(store_url):
    wrong = store_url.replace(PASSWORD, f"{PASSWORD}s")
    for url, words in ((wrong, "AuthenticationError"), (f"http{wrong[5:]}", "redis://"), (wrong + "?a=b", "valid URL")):
        done = tritok("gateway", "--store", url, "--port", *free_ports(1))
        assert done.returncode and words in done.stderr and "--store" in done.stderr
        assert PASSWORD not in done.stderr and "Traceback" not in done.stderr


def test_websockets_and_compaction_are_refused_by_name(in_memory):
    upgrade = in_memory.headers | {"Connection": "Upgrade", "Upgrade": "websocket"}
    reply = requests.get(f"{in_memory.url}/v1/responses", headers=upgrade, timeout=120)
    assert reply.status_code == 426 and "WebSockets" in reply.json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match="no compaction"):
        in_memory.client.responses.compact(model="any", input="Hi")


def test_memory_is_bounded_in_bytes_and_in_time():
    async def run():
        storage = MemoryStorage(most_bytes=35_000)
        for name in "abc":
            await storage.put({name: bytes(10_000)})
        await storage.get(["a"])
        await storage.put({"d": bytes(10_000)})
        with pytest.raises(UnavailableError):
            await storage.put({"e": bytes(40_000)})
        assert [value is not None for value in await storage.get("abcde")] == [True, False, True, True, False]

        storage = MemoryStorage(seconds=0.01)
        await storage.put({"a": b"{}"})
        while storage.size:
            await asyncio.sleep(0.01)
        assert await storage.get(["a"]) == [None]

    asyncio.run(asyncio.wait_for(run(), 60))
