"""What Kubernetes sees of a server that is full, frozen or draining."""

import contextlib
import http.client
import json
import socket
import time

import pytest

from tests.support.gateway import Gateway, gateway_without
from tests.support.server import Served, wait_for
from tritok.cli import main
from tritok.triton.probe import Probe, TooSlowError


@pytest.fixture(scope="module")
def server(byte_model):
    with Served(byte_model, "--backend=echo", "--echo-step-ms=20", "--max-requests=2", openai=True) as served:
        yield served


@pytest.fixture(scope="module")
def remote(server, byte_model):
    with gateway_without(byte_model, server) as gateway:
        assert "goes through Triton's models" in gateway.log()
        yield gateway


def send(connection, tokens, stream=False):
    body = {"prompt": "a" * tokens, "max_tokens": tokens, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection.getresponse()


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def test_a_full_server_is_ready_and_alive(server, remote):
    with connect(server.openai_port) as first, connect(server.openai_port) as second:
        assert [send(connection, 1000, stream=True).status for connection in (first, second)] == [200, 200]
        assert "busy" in server.post(text_input="a", max_tokens=1).text
        assert Gateway(server.openai_port).get("/health").status_code == remote.get("/health").status_code == 200
        assert main(["health", "--url", server.url, "--generate"]) == 0
    wait_for(lambda: server.post(text_input="a", max_tokens=1).status_code == 200)


def test_a_probe_that_times_out_passes_only_if_the_engine_served_others_meanwhile(server, monkeypatch):
    """`echo` has no queue, so the wait is staged."""

    def wait_behind(others):
        def check_generation(probe, names):
            before = probe.progress(names)
            if others:
                server.generate(text_input="tide", max_tokens=2)
                wait_for(lambda: probe.progress(names) > before)
            raise TooSlowError("No answer.")

        monkeypatch.setattr(Probe, "check_generation", check_generation)
        return main(["health", "--url", server.url, "--generate"])

    assert wait_behind(others=True) == 0
    wait_for(lambda: wait_behind(others=False) == 1)


def test_a_frozen_engine_is_not_ready_until_it_goes_on(server, remote):
    gateways = [Gateway(server.openai_port), remote]
    engine = server.stub("tensorrt_llm")
    engine.suspend()
    try:
        for gateway in gateways:
            assert gateway.get("/health").status_code == 503
    finally:
        engine.resume()
    for gateway in gateways:
        assert gateway.get("/health").status_code == 200
        assert gateway.complete("tide", max_tokens=2).choices[0].text == "ti"


def test_a_drain_tells_each_connection_before_it_closes(server):
    """Last, since it stops the server."""
    port = server.openai_port

    def is_refused():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) != 0

    with connect(port) as idle, connect(port) as streaming, connect(port) as uploading:
        assert send(idle, 1).read()
        stream = send(streaming, 200, stream=True)
        body = json.dumps({"prompt": "tide", "max_tokens": 2}).encode()
        uploading.request("POST", "/v1/completions", body[:5], {"Content-Length": str(len(body))})
        server.process.terminate()
        wait_for(is_refused)
        replies = [send(idle, 1)]
        assert stream.read().endswith(b"data: [DONE]\n\n") and not stream.will_close
        time.sleep(0.2)
        replies.append(send(streaming, 1))
        uploading.send(body[5:])
        replies.append(uploading.getresponse())
        assert [(reply.status, reply.will_close) for reply in replies] == [(200, True)] * 3
    assert server.process.wait(60) == 0
