"""Nobody gets in, or reads, what is not theirs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.support.gateway import Gateway, gateway_for
from tests.support.server import Served, tritok, wait_for
from tritok.triton.launcher import child

# Loopback too, but not the address that a key keeps Triton on.
HOST = "127.0.0.2"


def listens(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0


def regions_of(server):
    return list(Path("/dev/shm").glob(f"tritok_{server.process.pid}_*"))


def status(server, key):
    url, headers = f"http://{HOST}:{server.openai_port}/v1/completions", {"x-api-key": key}
    return requests.post(url, json={"prompt": ["a", "b"]}, headers=headers, timeout=60).status_code


@pytest.fixture(scope="module")
def server(byte_model):
    options = ("--backend=echo", f"--host={HOST}", "--api-key", "first-key", "--api-key=second-key")
    with Served(byte_model, *options, "--max-batch-rows=2", openai=True) as served:
        yield served


def test_with_a_key_only_the_gateway_generates_on_the_host(server):
    assert not listens(HOST, server.http_port) and not listens(HOST, server.grpc_port)
    assert listens(HOST, server.metrics_port)
    assert server.generate(text_input="Hi")["text_output"] == "Hi"


def test_a_file_of_keys_keeps_triton_on_loopback_too(byte_model, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("search: s-1\n")
    with Served(byte_model, "--backend=echo", f"--host={HOST}", f"--api-keys={keys}", openai=True) as served:
        assert not listens(HOST, served.http_port) and not listens(HOST, served.grpc_port)
        assert listens(HOST, served.openai_port)


def test_every_key_works_and_none_shows_in_a_command_line(server):
    assert [status(server, key) for key in ("first-key", "second-key", "other", "")] == [200, 200, 401, 401]
    with gateway_for(server.grpc_url, "--api-key", "third-key", "--gateway-workers=2", key="third-key") as gateway:
        assert gateway.complete("Hi").choices[0].text == "Hi"
        for pid in (server.process.pid, gateway.process.pid, *(process.pid for process in server.processes())):
            assert b"-key\0" not in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_the_gateway_has_the_limits_of_generate(server):
    url, headers = f"http://{HOST}:{server.openai_port}/v1/completions", {"x-api-key": "first-key"}
    response = requests.post(url, json={"prompt": ["a", "b", "c"]}, headers=headers, timeout=60)
    assert response.json()["error"]["message"] == server.refusal(text_input=["a", "b", "c"])


@pytest.mark.parametrize("option", [f"--triton-host={HOST}", f"--triton-arg=--grpc-address={HOST}"])
def test_the_gateway_reaches_triton_wherever_that_listens(byte_model, option):
    with Served(byte_model, "--backend=echo", "--api-key=key", option, openai=True) as served:
        assert listens(HOST, served.grpc_port) and not listens("127.0.0.1", served.grpc_port)
        assert Gateway(served.openai_port, "key").complete("Hi").choices[0].text == "Hi"


@pytest.mark.parametrize("command", [("serve", "--openai-port=9000"), ("gateway",)])
def test_a_blank_key_is_refused(command):
    for done in (tritok(*command, "--api-key", " "), tritok(*command, env=os.environ | {"TRITOK_API_KEY": ""})):
        assert done.returncode and "is blank" in done.stderr


def test_shared_memory_is_private(server):
    assert {region.stat().st_mode & 0o777 for region in regions_of(server)} == {0o600}


def test_a_file_is_private_from_its_creation_although_triton_sets_its_mode(tmp_path):
    program = "import os, sys; os.fchmod(os.open(sys.argv[1], os.O_CREAT, 0o644), 0o644)"
    subprocess.run([sys.executable, child.__file__, "0", sys.executable, "-c", program, tmp_path / "file"], check=True)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_start_clears_what_a_killed_server_left_and_nothing_of_a_running_one(server, byte_model, tmp_path):
    with Served(byte_model, "--backend=echo", "--no-streaming", env=os.environ | {"TMPDIR": str(tmp_path)}) as killed:
        killed.process.kill()
        killed.process.wait()
    running = regions_of(server)
    # It ends at once, since there is no such model.
    ports = [option for option in killed.command if "-port=" in option]
    wait_for(lambda: not listens("127.0.0.1", killed.metrics_port))
    assert "Port" not in tritok("serve", tmp_path / "nothing", *ports).stderr
    assert not regions_of(killed) and not list(tmp_path.glob("tritok-*"))
    assert regions_of(server) == running
