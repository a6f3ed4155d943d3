"""Limits, faults and load: one request must not harm another."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from tritonclient.utils import InferenceServerException

from tests.support.data import ids_of, user
from tests.support.server import Served, tritok, wait_for

WORDS = " ".join(["tide"] * 30)


def test_our_own_engine_stops_when_a_client_leaves_or_a_stop_string_matches(mistral):
    """Triton waits for running requests before it ends, so an engine that ran on would show there."""
    with Served(mistral, "--backend", "echo", "--echo-step-ms", 50, "--drain-seconds", 600) as server:
        long = "a stop. " + WORDS * 200
        events = server.events(text_input=long)
        next(events)
        events.close()
        assert server.generate(text_input=long, stop_words=["top"])["text_output"] == "a s"
        assert wait_for(lambda: server.metric("tritok_finished_total", reason="cancelled") == 1)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_200_streams_at_once_all_complete(mistral):
    with Served(mistral, "--backend", "echo", "--echo-step-ms", 30, "--max-requests", 200) as server:
        texts = [f"{n} {WORDS}" for n in range(200)]
        with ThreadPoolExecutor(200) as pool:
            assert [
                reply["text_output"] for reply in pool.map(lambda text: server.stream(text_input=text), texts)
            ] == texts

        full = [server.events(text_input=[WORDS * 20] * 100, stream=[True] * 100) for _ in range(2)]
        for events in full:
            next(events)
        assert "200 prompts are in flight" in server.refusal(text_input="Hi")
        for events in full:
            events.close()
        assert wait_for(lambda: server.post(text_input="Hi").status_code == 200)
        assert wait_for(lambda: server.metric("tritok_refusals_total", cause="busy"))


@pytest.mark.parametrize("megabytes", [10, 70])
def test_a_huge_prompt_is_refused_and_the_server_lives(echo, megabytes):
    assert "--max-prompt-bytes" in echo.refusal(text_input="a " * (megabytes * 500_000))
    assert echo.generate(text_input="Hi")["text_output"] == "Hi"


def test_short_and_long_prompts_take_different_ways_to_the_same_ids(echo, qwen_chat):
    for words in (3, 1200):
        text = " 潮 tide" * words
        reply = echo.generate(text_input=text)
        assert reply["num_input_tokens"] == len(ids_of(qwen_chat, text_input=text))
        assert text.startswith(reply["text_output"].removesuffix("\ufffd"))
    assert "too long: 200001 tokens" in echo.refusal(text_input=" a" * 200_001)


def test_an_edited_preprocessing_model_sees_every_prompt(tmp_path, mistral):
    tritok("init", mistral, "-o", tmp_path, "--backend", "echo")
    config = tmp_path / "preprocessing/config.pbtxt"
    config.write_text(config.read_text() + 'parameters { key: "max_input_tokens" value { string_value: "2" } }')
    with Served("--model-repository", tmp_path) as server:
        assert "over the limit of 2" in server.refusal(text_input="one two three")


def test_bad_requests_in_a_batch_fail_alone(echo):
    def length(n):
        try:
            return echo.infer("preprocessing", QUERY=np.array([[b"\xff" if n % 5 == 0 else b" a" * n]], object))[
                "INPUT_ID"
            ].size
        except InferenceServerException as error:
            return error.status()

    with ThreadPoolExecutor(32) as pool:
        lengths = list(pool.map(length, range(200)))
    assert lengths == ["StatusCode.INVALID_ARGUMENT" if n % 5 == 0 else n for n in range(200)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{}", "text_input|input"),
        (b'{"max_tokens": 3}', "exactly one of text_input and messages"),
        (b'{"text_input": "a\xff"}', "not valid UTF-8"),
        (b'{"text_input": "a", "temperature": NaN}', "temperature is nan"),
        (b'{"text_input": "a", "max_tokens": 2147483648}', "max_tokens is -2147483648"),
        (b'{"text_input": "a", "Max_Tokens": 2}', "Did you mean max_tokens"),
        (b'{"text_input": "a", "parameters": {"stop_word": "x"}}', "Did you mean stop_words"),
        (b'{"text_input": "a", "note": "\xff"}', "not valid UTF-8"),
    ],
)
def test_refusals_over_http(echo, body, words):
    response = requests.post(f"{echo.url}/v2/models/ensemble/generate", body, timeout=30)
    assert response.status_code == 400
    assert any(word in response.json()["error"] for word in words.split("|"))


def test_unknown_keys_with_odd_values_are_only_logged(echo):
    assert echo.generate(text_input="Hi", tenant='a "quoted"\\ value\n')["text_output"] == "Hi"
    assert "'tenant'" in wait_for(lambda: "tenant" in echo.log and echo.log)


def test_a_client_that_never_reads_holds_up_no_other(echo):
    finished = echo.metric("tritok_finished_total", reason="length")
    body = json.dumps({"text_input": " tide" * 4000, "stream": True, "max_tokens": 3000}).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", echo.http_port))
        stalled.sendall(
            b"POST /v2/models/ensemble/generate_stream HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        assert echo.stream(text_input=WORDS)["text_output"] == WORDS
        assert wait_for(lambda: echo.metric("tritok_finished_total", reason="length") > finished)


def test_metrics_and_a_log_without_prompts(mistral):
    with Served(mistral, "--backend", "echo", "--verbose") as server:
        server.generate(text_input="my secret is", max_tokens=2)
        server.stream(text_input="my secret" + " is" * 999, stop_words=["is"])
        server.refusal(messages=[user("my secret")])
        server.refusal(text_input="my secret", stop_words=["a"] * 999)
        wait_for(lambda: server.metric("tritok_refusals_total") == 2)
        assert server.metric("tritok_input_tokens_total") == 4 + 1002
        assert server.metric("tritok_output_tokens_total") == 2 + 4
        assert [server.metric("tritok_finished_total", reason=reason) for reason in ("stop", "length")] == [1, 1]
        assert [server.metric("tritok_refusals_total", cause=cause) for cause in ("template", "limit")] == [1, 1]
        for name in ("tritok_preprocessing_seconds", "tritok_time_to_first_token_seconds"):
            assert (server.metric(f"{name}_count"), server.metric(f"{name}_sum") > 0) == (2, True)
            assert wait_for(lambda name=name: server.metric(f"{name}_bucket", le="+Inf") == 2)
        assert "secret" not in server.log
        assert not any("libtorch" in area.path for process in server.processes() for area in process.memory_maps())
