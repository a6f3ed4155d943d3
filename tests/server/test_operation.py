"""Model control, IPv6, several workers and shutdown, as an operator meets them."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.gateway import Gateway, gateway_for
from tests.support.server import TRITOK, Served, wait_for

COMPLETIONS = "/v1/completions"
ENDLESS = "a" * 20_000
PACED = ("--backend", "echo", "--echo-step-ms", 20)


def text_of(gateway, prompt):
    return "".join(event["choices"][0]["text"] for event in gateway.events(COMPLETIONS, prompt=prompt))


def test_models_can_be_reloaded_and_unloaded_and_a_death_still_counts(byte_model):
    control = ("--triton-arg=--model-control-mode=explicit", "--triton-arg=--load-model=*")
    with Served(byte_model, *PACED, *control, openai=True) as server:

        def change(model, verb):
            assert requests.post(f"{server.url}/v2/repository/models/{model}/{verb}", timeout=120).ok

        old = server.stub("tensorrt_llm")
        change("tensorrt_llm", "unload")
        old.wait(30)
        assert "error" in server.post(text_input="tide").json()
        change("tensorrt_llm", "load")
        old = server.stub("ensemble")
        with open(old.cmdline()[1], "a") as code:
            code.write("# Triton loads only what has changed.\n")
        change("ensemble", "load")
        old.wait(30)
        assert server.stream(text_input="tide")["text_output"] == text_of(Gateway(server.openai_port), "tide") == "tide"

        server.stub("tensorrt_llm").kill()
        assert server.process.wait(30) == 1
        assert "tensorrt_llm died" in server.log


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_every_port_listens_on_ipv6_and_a_dead_gateway_is_named(byte_model):
    if not has_ipv6():
        pytest.skip("this machine has no IPv6")
    with Served(byte_model, *PACED, "--host", "::1", openai=True) as server:
        server.url = f"http://[::1]:{server.http_port}"
        assert server.generate(text_input="tide")["text_output"] == "tide"
        assert "tritok_" in requests.get(f"http://[::1]:{server.metrics_port}/metrics", timeout=30).text
        reply = requests.post(f"http://[::1]:{server.openai_port}{COMPLETIONS}", json={"prompt": "tide"}, timeout=30)
        assert reply.json()["choices"][0]["text"] == "tide"

        next(process for process in server.processes() if "gateway" in process.cmdline()).kill()
        assert server.process.wait(30) == 1
        assert "the gateway was killed" in server.log.splitlines()[-1]


def test_streams_that_outlast_a_shutdown_end_with_an_error(byte_model):
    with Served(byte_model, *PACED, "--drain-seconds", 2, openai=True) as server, ThreadPoolExecutor() as pool:
        through_gateway = pool.submit(Gateway(server.openai_port).events, COMPLETIONS, prompt=ENDLESS)
        direct = pool.submit(list, server.events(text_input=ENDLESS))
        wait_for(lambda: server.metric("tritok_time_to_first_token_seconds_count") == 2)
        server.process.terminate()
        assert "shutting down" in through_gateway.result()[-1]["error"]["message"]
        assert "shutting down" in direct.result()[-1]["error"]
        assert server.process.wait(30) == 0
        assert "waits up to 2 s for its running requests (1)" in server.log


def test_an_idle_connection_and_half_a_body_do_not_hold_up_a_shutdown(byte_model):
    with Served(byte_model, *PACED, "--drain-seconds", 600, openai=True) as server, requests.Session() as idle:
        assert idle.get(f"{server.url}/v2/health/ready", timeout=30).ok
        with socket.create_connection(("127.0.0.1", server.openai_port)) as upload:
            upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
            assert text_of(Gateway(server.openai_port), "tide") == "tide"
            events = server.events(text_input="a" * 200)
            first = next(events)
            server.process.terminate()
            assert upload.recv(100).startswith(b"HTTP/1.1 503")
            assert "".join(event["text_output"] for event in [first, *events]) == "a" * 200
        assert server.process.wait(60) == 0
        assert "for Triton's running requests (1)" in server.log


def test_limits_and_metrics_hold_across_the_gateways_workers(byte_model):
    served = Served(byte_model, *PACED, "--max-requests", 24)
    with served as server, gateway_for(server.grpc_url, "--gateway-workers", "2") as gateway:
        workers = psutil.Process(gateway.process.pid).children()
        wait_for(lambda: gateway.log().count("calls the engine directly") == len(workers) == 2)
        streams = [gateway.complete(ENDLESS, stream=True) for _ in range(24)]
        for worker in workers:
            assert any(one.laddr.port == gateway.port and one.raddr for one in worker.net_connections())
        assert {gateway.post(COMPLETIONS, prompt="a").status_code for _ in range(8)} == {503}
        for stream in streams:
            stream.close()
        assert wait_for(lambda: server.metric("tritok_finished_total", reason="cancelled") == 24)
        assert wait_for(lambda: server.metric("tritok_refusals_total", cause="busy") == 8)
        workers[0].kill()
        assert gateway.process.wait(30) == 1
        assert "A worker of the gateway ended" in gateway.log() and not workers[1].is_running()


def test_encode_works_in_an_ascii_locale(byte_model):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [*TRITOK, "encode", byte_model, "café"]
    assert b"5 tokens" in subprocess.check_output(command, env=ascii_only)
    assert json.loads(subprocess.check_output([*command, "--json"], env=ascii_only))["input_ids"] == [
        [*"café".encode()]
    ]
