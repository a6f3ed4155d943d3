"""`tritok serve` and `tritok init` as processes."""

import os
import resource
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.data import ROOT, make_folder
from tests.support.server import Served, free_ports, tritok, wait_for
from tritok.repository.writer import repository_files
from tritok.settings import Settings
from tritok.triton.launcher.endpoints import Endpoints
from tritok.triton.launcher.server import Server
from tritok.triton.launcher.setup import Scratch

WORDS = " ".join(["tide"] * 40)


def gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def serve(*arguments, **options):
    ports = (f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    return tritok("serve", *ports, *arguments, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_streams_finish_and_leaves_nothing_behind(mistral, number):
    with Served(mistral, "--backend", "echo", "--echo-step-ms", 40) as server:
        family, events = server.processes(), server.events(text_input=WORDS)
        first = next(events)
        server.process.send_signal(number)
        assert "".join(event["text_output"] for event in [first, *events]) == WORDS
        assert server.process.wait(60) == 0
        assert gone(family)
        assert not list(Path("/dev/shm").glob(f"tritok_{server.process.pid}_*"))


def test_killing_serve_ends_triton(mistral):
    with Served(mistral, "--backend", "echo", "--no-streaming") as server:
        family = server.processes()
        server.process.kill()
        assert wait_for(lambda: gone(family))
    for region in Path("/dev/shm").glob(f"tritok_{server.process.pid}_*"):
        region.unlink()


@pytest.mark.parametrize("model", ["tensorrt_llm", "preprocessing"])
def test_when_a_model_dies_streams_end_with_an_error_and_serve_fails(mistral, model):
    with Served(mistral, "--backend", "echo", "--echo-step-ms", 200) as server:
        family, events = server.processes(), server.events(text_input=WORDS)
        next(events)
        server.stub(model).kill()
        assert f"{model} died" in list(events)[-1]["error"]
        assert server.process.wait(30) == 1
        assert f"{model} died" in server.log
        assert gone(family)


def test_a_folder_may_have_any_name(tmp_path, mistral):
    with Served(make_folder(tmp_path / "模型 é", base=mistral), "--backend", "echo") as server:
        assert server.generate(text_input="Hi")["text_output"] == "Hi"


def test_no_python_runs_between_fork_and_exec_and_the_child_still_gets_its_limits(tmp_path):
    """The launcher has a thread by then, so Python in the forked child could wait for ever on one of its locks."""
    os.register_at_fork(after_in_child=(tmp_path / "forked").touch)
    with Server(Scratch(tmp_path, "unused"), Endpoints()) as server:
        server.start(["sh", "-c", f"ulimit -s > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/stack"])
        wait_for((tmp_path / "stack").exists)
    assert not (tmp_path / "forked").exists()
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    assert int((tmp_path / "stack").read_text()) * 1024 in (1 << 30, hard)


def test_a_busy_port_is_named(mistral):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = serve(mistral, "--backend", "echo", f"--grpc-port={port}")
    assert done.returncode == 1
    assert f"Port {port} is in use" in done.stderr
    assert "--grpc-port" in done.stderr


def test_numpy_2_is_refused_with_the_wheel(tmp_path, mistral):
    make_folder(tmp_path / "numpy-2.1.0.dist-info", {"METADATA": "Name: numpy\nVersion: 2.1.0\n"})
    done = serve(mistral, "--backend", "echo", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1
    assert "numpy<2" in done.stderr


def test_an_installed_triton_is_preferred(tmp_path, mistral):
    make_folder(tmp_path, {"tritonserver": "#!/bin/sh\necho 'error: the installed one ran'; exit 3\n"})
    (tmp_path / "tritonserver").chmod(0o755)
    done = serve(mistral, "--backend", "echo", env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert done.returncode == 1
    assert "the installed one ran" in done.stderr


def test_a_checkpoint_without_weights_is_refused_before_triton_starts(mistral):
    done = serve(mistral)
    assert done.returncode == 1
    assert "has no weights" in done.stderr
    assert "Starting Triton" not in done.stderr


def test_a_model_that_fails_to_load_says_why(tmp_path, mistral):
    folder = make_folder(tmp_path / "model", {"config.json": {}, "model.safetensors": None}, base=mistral)
    assert tritok("init", folder, "-o", tmp_path / "models", "--backend", "transformers").returncode == 0
    done = serve("--model-repository", tmp_path / "models")
    assert done.returncode == 1
    assert "transformers cannot load the model" in done.stderr
    assert "Traceback" not in done.stderr


def test_init_loses_nothing(tmp_path, mistral):
    command = ("init", mistral, "-o", tmp_path, "--backend", "echo")
    assert tritok(*command).returncode == tritok(*command).returncode == 0
    config = tmp_path / "preprocessing/config.pbtxt"
    config.write_text("# my edit")
    refused = tritok(*command)
    assert (refused.returncode, config.read_text()) == (1, "# my edit")
    assert "--force" in refused.stderr
    assert tritok(*command, "--force").returncode == 0
    assert "tokenizer_dir" in config.read_text()


def test_the_committed_models_are_the_writers_default_output():
    for name, text in repository_files(Settings()).items():
        assert (ROOT / "model_repo" / name).read_text() == text, "run scripts/write_models.py"


def test_the_committed_repository_serves():
    with Served("--model-repository", ROOT / "model_repo") as server:
        assert server.generate(text_input="One, two, three,", max_tokens=1)["text_output"] == " four"
