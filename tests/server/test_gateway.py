"""The official `openai` package against `tritok gateway`, alone in front of a Triton that runs SmolLM2."""

import json
import re
import socket
from typing import Literal

import openai
import pydantic
import pytest
import requests

from tests.support.data import SMOLLM, ids_of, user
from tests.support.gateway import gateway_for, summary
from tests.support.server import tritok
from tritok.gateway.catalog import public_name

QUESTION = [user("What is the capital of France?")]
KEY = "a-test-key"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


@pytest.fixture(scope="module")
def gateway(smollm_server):
    with gateway_for(smollm_server.grpc_url, key=KEY, TRITOK_API_KEY=KEY, TRITOK_MAX_BODY_BYTES="200000") as running:
        yield running


def test_chat_gives_what_generate_gives_streamed_or_not(gateway, smollm_server):
    direct = smollm_server.generate(messages=QUESTION, temperature=0, max_tokens=30, stop_words=["."])
    options = {"temperature": 0, "max_completion_tokens": 30, "stop": "."}
    whole = gateway.chat(QUESTION, **options)
    assert "Paris" in direct["text_output"]
    usage = direct["num_input_tokens"], direct["num_output_tokens"]
    assert summary(whole) == ([(direct["text_output"], "", [], "stop")], usage)
    assert summary(gateway.streamed_chat(QUESTION, **options)) == summary(whole)
    assert (whole.model, whole.object, whole.usage.total_tokens) == (SMOLLM, "chat.completion", sum(usage))
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())


def test_a_stream_opens_with_the_role_and_ends_with_the_reason_and_usage(gateway):
    *chunks, usage = gateway.events(CHAT, messages=QUESTION, max_tokens=3, stream_options={"include_usage": True})
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 3)
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(usage["id"], None)}
    for chunk in [*chunks, usage]:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    assert not any("usage" in chunk for chunk in gateway.events(CHAT, messages=QUESTION, max_tokens=1))


def test_choices_are_seeded_and_the_prompt_is_counted_once(gateway, smollm):
    options = {"n": 3, "seed": -7, "temperature": 2, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    choices, usage = summary(gateway.chat(QUESTION, **options))
    assert len({text for text, *_ in choices}) == 3
    assert usage == (len(ids_of(smollm, messages=QUESTION)), 9)
    assert summary(gateway.streamed_chat(QUESTION, **options)) == (choices, usage)


def test_completions_take_text_ids_and_lists_of_either(gateway, smollm):
    prompts, options = ["The capital of France is", "One, two,"], {"temperature": 0, "max_tokens": 2}
    ids = [ids_of(smollm, text_input=prompt) for prompt in prompts]
    alone = [
        gateway.complete(prompts[0], **options).choices[0].text,
        gateway.complete(ids[1], **options).choices[0].text,
    ]
    assert alone[1] == " three,"
    batch = gateway.complete(ids, n=2, **options)
    expected = [alone[0], alone[0], alone[1], alone[1]]
    assert [(c.index, c.text, c.finish_reason) for c in batch.choices] == [(*c, "length") for c in enumerate(expected)]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (sum(map(len, ids)), 8)

    streamed = ["", ""]
    for chunk in gateway.complete(prompts, stream=True, echo=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompt + text for prompt, text in zip(prompts, alone, strict=True)]


def test_logit_bias_reaches_the_engine(gateway, smollm):
    [token] = ids_of(smollm, text_input=" tide")
    assert gateway.complete("Hi", logit_bias={str(token): 100}, max_tokens=2).choices[0].text == " tide tide"


class Country(pydantic.BaseModel):
    capital: Literal["Paris", "Oslo"]
    is_island: bool


def test_a_schema_holds_the_answer(gateway):
    reply = gateway.client.chat.completions.parse(
        model=SMOLLM, messages=QUESTION, response_format=Country, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Country)
    assert reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"guided_regex": r"[0-9]{2}-[a-c]"}, r"\d\d-[a-c]"),
        ({"structured_outputs": {"choice": ["a.b (c)", "d|e"]}}, r"a\.b \(c\)|d\|e"),
        ({"guided_grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_other_guides_hold_the_answer(gateway, guide, pattern):
    text = gateway.chat(QUESTION, max_tokens=8, temperature=0, extra_body=guide).choices[0].message.content
    assert re.fullmatch(pattern, text, re.DOTALL)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": None}, "messages", "missing"),
        ({"messages": []}, "messages", "empty"),
        ({"messages": "Hi"}, "messages", "a list"),
        ({"messages": [{"role": "cook", "content": "Hi"}]}, "messages", "cook"),
        ({"messages": [user("\udc00")]}, "messages", "UTF-8"),
        ({"max_tokens": 2**32 + 3}, "max_tokens", "4294967299"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "from 1"),
        ({"max_completion_tokens": 2, "min_tokens": 3}, "min_tokens", "at most max_completion_tokens"),
        ({"n": 1000}, "n", "n is 1000"),
        ({"n": True}, "n", "whole number"),
        ({"seed": 2**64}, "seed", "whole number"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"temperature": 1e300}, "temperature", "finite"),
        ({"stream": "yes"}, "stream", "true or false"),
        ({"stop": [1]}, "stop", "strings"),
        ({"stop": "x" * 2000}, "stop", "one of stop is 2000"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids", "stop_token_ids is 1000000"),
        ({"logit_bias": {"tide": 1}}, "logit_bias", "token id"),
        ({"logprobs": 0}, "logprobs", "true or false"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"documents": [{"text": "a"}]}, "documents", "would drop documents"),
        ({"reasoning_effort": "hard"}, "reasoning_effort", "one of none"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"temprature": 1}, "temprature", "Did you mean temperature?"),
        ({"prompt": "Hi"}, "prompt", "does not apply"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
        (schema({"type": "tide"}), "response_format", "not a valid JSON schema"),
        (schema({"$ref": "#/$defs/none"}), "response_format", "/$defs/none"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "cannot be used"),
        ({"guided_regex": "(a"}, "guided_regex", "not a valid regex"),
        ({"guided_regex": "a(?=b)"}, "guided_regex", "cannot be used"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar", "cannot be used"),
        ({"guided_regex": "a", "min_tokens": 3, "max_tokens": 3, "stream": False}, "guided_regex", "min_tokens"),
        ({"guided_regex": "a", **schema({})}, "response_format", "only one"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tools", "would drop the tools"),
    ],
)
def test_a_mistake_is_a_400_that_names_the_field(gateway, body, param, words):
    for stream in (False, True):
        response = gateway.post(CHAT, **{"messages": QUESTION, "max_tokens": 1, "stream": stream, **body})
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param), error
        assert words in error["message"] and "guided_decoding" not in error["message"]


def test_what_asks_for_nothing_is_accepted(gateway):
    neutral = {"logprobs": False, "best_of": 1, "stop": [], "tools": [], "top_k": -1, "min_p": 0.0, "seed": None}
    neutral |= {"store": True, "reasoning_effort": "high", "cache_salt": "a"}
    labels = {"model": "gpt-4o", "user": "u", "x_trace": 1, "response_format": {"type": "text"}}
    assert gateway.post(CHAT, messages=QUESTION, max_tokens=1, **neutral, **labels).json()["model"] == SMOLLM


def test_one_long_prompt_refuses_the_whole_stream(gateway):
    with pytest.raises(openai.BadRequestError, match="8191") as refusal:
        gateway.complete(["Hi", "tide " * 9000], stream=True, max_tokens=5)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("prompt", ["", [], [[]], ["Hi", 3], [1, "Hi"], [2**32 + 5], [-1], [10**6], 7, ["a"] * 129])
def test_a_bad_prompt_is_refused(gateway, prompt):
    response = gateway.post(COMPLETIONS, prompt=prompt)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"", 400), (b"[]", 400), (b'{"n": NaN}', 400), (b"\xff", 400), (b"[" * 100_000, 400), (b" " * 200_001, 413)],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_body_is_refused_with_or_without_a_length(gateway, data, status):
    for body in (data, iter([data])):
        response = requests.post(gateway.url + CHAT, body, headers=gateway.headers, timeout=60)
        assert response.status_code == status and "body" in response.json()["error"]["message"]


def test_everything_but_health_needs_the_key(gateway):
    for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize"):
        assert requests.post(gateway.url + path, json={}, timeout=60).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        gateway.client.with_options(api_key=KEY + "x").models.list()
    assert requests.get(f"{gateway.url}/health", timeout=60).status_code == 200


def test_models_and_other_routes(gateway):
    assert [model.id for model in gateway.client.models.list()] == [SMOLLM]
    assert {gateway.client.models.retrieve(name).id for name in (SMOLLM, SMOLLM.split("/")[1], "ensemble")} == {SMOLLM}
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        gateway.client.models.retrieve("other")
    for path, status in (("/v1/embeddings", 404), (CHAT, 405)):
        response = gateway.get(path)
        assert response.status_code == status and path in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("source", "name"),
    [("Org/Name", "Org/Name"), ("/data/tuned/", "tuned"), ("/hub/models--Org--Na-me/snapshots/0a1b", "Org/Na-me")],
)
def test_the_name_is_never_a_path(source, name):
    assert public_name(source) == name


def test_tokenize_and_detokenize(gateway, smollm):
    text = " 潮 tide 🦩<|im_end|>"
    ids = ids_of(smollm, text_input=text)
    expected = {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": None}
    assert gateway.post("/tokenize", model=SMOLLM, prompt=text).json() == expected
    assert gateway.post("/detokenize", tokens=ids).json() == {"prompt": text}
    assert gateway.post("/detokenize", tokens=ids, skip_special_tokens=True).json() == {"prompt": " 潮 tide 🦩"}
    assert gateway.post("/detokenize", tokens=[]).json() == {"prompt": ""}
    chat = {"messages": QUESTION, "add_generation_prompt": False}
    assert gateway.post("/tokenize", **chat).json()["tokens"] == ids_of(smollm, **chat)
    for path, body in (("/tokenize", {}), ("/tokenize", {"messages": [3]}), ("/detokenize", {"tokens": [2**32]})):
        assert gateway.post(path, **body).status_code == 400


def test_without_triton_it_runs_and_says_503():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with gateway_for(f"127.0.0.1:{held.getsockname()[1]}") as gateway:
            answers = (
                gateway.get("/health"),
                gateway.post(CHAT, messages=QUESTION),
                gateway.post("/tokenize", prompt="a"),
            )
            assert [(r.status_code, json.loads(r.text)["error"]["code"]) for r in answers] == [(503, "not_ready")] * 3
            taken = tritok("gateway", "--url", f"127.0.0.1:{held.getsockname()[1]}", "--port", gateway.port)
            assert taken.returncode == 1 and "is in use" in taken.stderr
    assert tritok("gateway", "--url", "no-port").returncode == 2
