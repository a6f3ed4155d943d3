"""Costly requests end, in a reply or a refusal, and others pass them. `scripts/benchmark` has the times."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from benchmarks.costly import CHAT, COMPLETIONS, costly_requests
from benchmarks.isolation import port_for
from benchmarks.soak import WINDOW, soak
from tests.support.data import checkpoint, make_folder, user
from tests.support.gateway import Gateway
from tests.support.server import Served, wait_for

# It would loop for hours on the message "spin".
SPINS = (
    "{% if messages[0].content.startswith('spin') %}"
    "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def server():
    with Served(checkpoint("qwen3"), "--backend", "echo", "--max-sequence-tokens", WINDOW, openai=True) as served:
        yield served


def test_each_gets_a_reply_or_a_refusal_that_names_its_fix(server):
    outcomes = {}
    for request in costly_requests():
        url = f"http://127.0.0.1:{port_for(server, request.path)}{request.path}"
        response = requests.post(url, request.body, timeout=120)
        assert response.status_code in (200, 400, 413), (request.name, response.text)
        outcomes[request.name] = response.text
    assert len(json.loads(outcomes["128 prompts, and 512 stop strings of 1 KB"])["choices"]) == 128
    assert "context_length_exceeded" in outcomes["2 MB of digits and a control string"]
    assert "millions of values" in outcomes["47 MB of empty lists"]


def test_a_short_soak(server):
    result = asyncio.run(soak(server, seconds=8, clients=32))
    assert result.failures == []
    assert len(result.counts) == 10


def test_streams_that_share_a_feed_get_their_own_tokens_as_they_come(server):
    def stream(prompt):
        events = Gateway(server.openai_port).events(COMPLETIONS, prompt=prompt)
        return "".join(event["choices"][0]["text"] for event in events), len(events)

    prompts = [f"{number} 潮" + " tide" * 500 for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        texts, counts = zip(*pool.map(stream, prompts), strict=True)
    assert list(texts) == prompts and min(counts) > 2


def test_slow_work_holds_up_no_other_and_ends_with_its_client_or_its_time(byte_model, tmp_path):
    model = make_folder(tmp_path / "model", {"chat_template.jinja": SPINS}, base=byte_model)
    limits = ("--max-template-seconds", 600, "--max-prepare-seconds", 4)
    slow = {"messages": [user("spin" + " " * 200_000)]}
    with Served(model, "--backend", "echo", *limits, openai=True) as served:
        gateway, body = Gateway(served.openai_port), json.dumps(slow).encode()
        with socket.create_connection(("127.0.0.1", served.openai_port)) as leaving:
            leaving.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            wait_for(lambda: served.metric("tritok_slow_requests") == 1)
            assert served.infer("preprocessing", QUERY=[["tide"]])["INPUT_ID"].size == 4
        wait_for(lambda: served.metric("tritok_slow_requests") == 0)
        assert wait_for(lambda: served.metric("tritok_finished_total", reason="cancelled") == 1)
        assert "--max-prepare-seconds" in gateway.post(CHAT, **slow).json()["error"]["message"]
