"""What Kubernetes sees of a server that is full, frozen or draining."""

import contextlib
import http.client
import json
import socket
import time
from urllib.parse import urlsplit

import pytest

from tests.support.gateway import Gateway, gateway_without
from tests.support.server import Served, wait_for
from tritok.cli import main
from tritok.triton.probe import Probe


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
    probe = Probe(urlsplit(server.url))
    with connect(server.openai_port) as first, connect(server.openai_port) as second:
        assert [send(connection, 1000, stream=True).status for connection in (first, second)] == [200, 200]
        assert "busy" in server.post(text_input="a", max_tokens=1).text
        assert Gateway(server.openai_port).get("/health").status_code == remote.get("/health").status_code == 200
        assert main(["health", "--url", server.url, "--generate"]) == 0
        assert probe.is_streaming("tensorrt_llm")
    wait_for(lambda: server.post(text_input="a", max_tokens=1).status_code == 200)
    wait_for(lambda: not probe.is_streaming("tensorrt_llm"))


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
