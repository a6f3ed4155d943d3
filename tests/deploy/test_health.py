import socket

import pytest
import requests

from tests.support.server import Served, free_ports, tritok, wait_for


@pytest.fixture(scope="module")
def server(qwen_chat):
    with Served(qwen_chat, "--backend", "echo", "--api-key", "secret", openai=True) as served:
        yield served


def failure(*arguments):
    done = tritok("health", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


def test_a_healthy_server_has_really_generated_and_none_of_it_counts_as_traffic(server):
    def generations():
        return server.metric("nv_inference_request_success", model="tensorrt_llm")

    before = generations()
    assert tritok("health", "--url", server.url).stdout == "Healthy.\n"
    plain = wait_for(lambda: generations() - before)

    done = tritok("health", "--url", server.url, "--generate")
    assert done.returncode == 0, done.stderr
    wait_for(lambda: generations() - before > 2 * plain)
    assert tritok("health", "--url", server.url, "--openai-url", f"127.0.0.1:{server.openai_port}").returncode == 0

    reply = server.generate(text_input="The tide is high", max_tokens=1)
    assert wait_for(lambda: server.metric("tritok_finished_total")) == 1
    assert server.metric("tritok_input_tokens_total") == reply["num_input_tokens"]


def test_a_wrong_address_is_named(server):
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    assert f"Triton at {closed} cannot be reached" in failure("--url", closed)
    assert f"The gateway at {closed} cannot be reached" in failure("--url", server.url, "--openai-url", closed)
    assert "not the gRPC one" in failure("--url", server.grpc_url)
    assert "is not healthy" in failure("--url", f"127.0.0.1:{server.metrics_port}")


def test_a_silent_port_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer in 0.2 s" in failure("--url", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout=0.2")


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:port", "127.0.0.1:70000", "grpc://127.0.0.1:1", "[::1", "127.0.0.1:1/x"]
)
def test_a_malformed_address_is_wrong_usage(url):
    done = tritok("health", "--url", url)
    assert done.returncode == 2 and "is not HOST:PORT" in done.stderr


def test_a_hung_preprocessor_fails_the_check_although_triton_is_ready(server):
    """Last, since Triton may give the model up."""
    stub = server.stub("preprocessing")
    stub.suspend()
    try:
        assert requests.get(f"{server.url}/v2/health/ready", timeout=10).status_code == 200
        assert "preprocessing at" in failure("--url", server.url, "--timeout=3")
    finally:
        stub.resume()
