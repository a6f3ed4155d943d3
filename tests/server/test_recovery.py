"""Whichever process dies, pauses or is replaced, the server recovers or says that it cannot answer."""

import json
import os
import resource
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.data import make_byte_model, make_folder, user
from tests.support.gateway import Gateway, gateway_for
from tests.support.server import Served, command_of, tritok, wait_for
from tritok.triton.processes import is_alive

PLUGIN = """
def edit_request(request):
    if request.get("text_input") in ("KeyError", "OSError"):
        raise getattr(__import__("builtins"), request["text_input"])("from the plugin")
    return request
"""
LONG = {"text_input": "tide " * 40_000, "truncate": True, "max_tokens": 1}


@pytest.fixture(scope="module")
def server(byte_model):
    with Served(byte_model, "--backend=echo", "--max-requests=200", openai=True) as served:
        yield served


def fork_servers(server):
    pool = [process for process in server.processes() if "run_fork_server" in command_of(process)]
    return [process for process in pool if "run_fork_server" not in command_of(process.parent())]


def test_large_requests_are_served_after_the_workers_parents_are_killed(server):
    gateway = Gateway(server.openai_port)
    for _ in range(2):
        assert server.generate(**LONG)["num_output_tokens"] == 1
        reply = gateway.post("/v1/completions", prompt="tide " * 80_000, truncate=True, max_tokens=1)
        assert reply.status_code == 200, reply.text
        found = fork_servers(server)
        assert len(found) == 2
        for process in found:
            process.kill()
    assert server.metric("nv_inference_count", model="preprocessing") == 0


def test_an_engine_that_pauses_only_delays_requests_and_is_not_called_healthy(server):
    gateway, engine = Gateway(server.openai_port), server.stub("tensorrt_llm")
    with ThreadPoolExecutor() as pool:
        engine.suspend()
        try:
            replies = pool.submit(server.generate, text_input="Hi"), pool.submit(gateway.complete, "Hi")
            health = tritok("health", "--url", server.url)
        finally:
            engine.resume()
        assert replies[0].result()["text_output"] == replies[1].result().choices[0].text == "Hi"
    assert health.returncode == 1 and "paused" in health.stderr
    assert tritok("health", "--url", server.url).stdout == "Healthy.\n"


def test_a_gateway_raises_its_limit_on_open_files(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with gateway_for(
        server.grpc_url, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    ) as own:
        assert psutil.Process(own.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] >= min(soft, 1024)


def test_replies_that_nobody_reads_count_against_max_requests(byte_model):
    body = json.dumps({"prompt": "a" * 30_000, "stream": True, "n": 2}).encode()
    with Served(byte_model, "--backend=echo", "--max-requests=1", "--max-sequence-tokens=70000", openai=True) as served:
        gateway = Gateway(served.openai_port)
        with socket.socket() as unread:
            unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            unread.connect(("127.0.0.1", served.openai_port))
            head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            unread.sendall(head.encode() + body)
            wait_for(lambda: served.metric("tritok_finished_total") == 2, 120)
            assert gateway.post("/v1/completions", prompt="a").json()["error"]["code"] == "overloaded"
        assert wait_for(lambda: gateway.post("/v1/completions", prompt="a").status_code == 200)


def test_after_a_killed_server_a_gateway_sends_the_next_one_its_own_ids(tmp_path, mistral):
    model = make_byte_model(tmp_path / "model")
    first, second = Served(model, "--backend=echo"), Served(model, "--backend=echo")
    second.command[-3:] = first.command[-3:]
    with gateway_for(first.grpc_url) as gateway:
        with first:
            assert gateway.complete("the").usage.prompt_tokens == 3
            assert first.generate(**LONG) and first.stream(text_input="the")
            family = first.processes()
            first.process.kill()
            assert not psutil.wait_procs(family, 20)[1] or all(p.status() == "zombie" for p in family if p.is_running())
        assert gateway.post("/v1/chat/completions", messages=[user("Hi")]).status_code == 503
        shutil.rmtree(model)
        make_folder(model, base=mistral)
        with second:
            assert gateway.complete("the").usage.prompt_tokens == 2


def test_a_model_that_is_publishing_metrics_ends_with_triton_too(byte_model):
    with Served(byte_model, "--backend=echo") as served:
        family, triton = served.processes(), served.stub("ensemble").parent()
        served.generate(text_input="Hi")
        # The request's counts are published within a tenth of a second, and then get no answer.
        triton.suspend()
        time.sleep(0.5)
        served.process.kill()
        try:
            wait_for(lambda: not any(map(is_alive, family)), 25)
        finally:
            for process in filter(is_alive, family):
                process.kill()


def test_a_model_is_loaded_again_under_traffic_and_every_error_is_logged_whole(tmp_path, byte_model):
    plugin = make_folder(tmp_path, {"house.py": PLUGIN}) / "house.py"
    assert tritok("init", byte_model, "-o", tmp_path / "models", "--backend=echo", "--plugin", plugin).returncode == 0
    control = ("--triton-arg=--model-control-mode=explicit", "--triton-arg=--load-model=*")
    with Served("--model-repository", tmp_path / "models", *control) as served, ThreadPoolExecutor() as pool:
        done = threading.Event()

        def traffic():
            while not done.is_set():
                assert served.generate(text_input="Hi")["text_output"] == "Hi"

        clients = [pool.submit(traffic) for _ in range(4)]
        try:
            for _ in range(3):
                os.utime(tmp_path / "models/preprocessing/1/model.py")
                assert requests.post(f"{served.url}/v2/repository/models/preprocessing/load", timeout=120).ok
        finally:
            done.set()
        for client in clients:
            client.result()
        assert tritok("health", "--url", served.url, "--generate").returncode == 0
        assert wait_for(lambda: served.metric("tritok_slow_requests") == 0)

        for kind in ("KeyError", "OSError", "KeyError"):
            assert kind in served.post(text_input=kind).text
        assert wait_for(lambda: served.log.count("Traceback") == 3)
