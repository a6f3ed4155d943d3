"""`serve` proves an engine before it says "Ready", and ends when the engine dies or hangs."""

import os
import shutil
import signal
import time

import pytest

from tests.support import nvidia
from tests.support.server import tritok, wait_for
from tests.support.tensorrt_llm import HANG, SLOW, TEXT, WithDouble, double_environment, refused
from tritok.triton.launcher.setup import find_triton

MISMATCH = "Assertion failed: input_ids: expected 2 dims, provided 1 dims"


def test_a_first_generation_that_fails_stops_serve_with_the_cause_and_the_fix(rig):
    rig.write_ours("1.2.1")
    (rig.engine / "broken").write_text(MISMATCH)
    message = refused("--model-repository", rig.repository)
    assert "expected 2 dims" in message and "different TensorRT-LLM releases" in message
    assert message.count("No change to the request") == 1

    rig.start("--skip-version-check")
    assert "WARNING: The first generation failed" in rig.log


def test_in_a_repository_that_is_not_ours_it_is_a_warning(rig):
    rig.write_stock("1.2.1")
    (rig.engine / "broken").write_text(MISMATCH)
    rig.start()
    assert "WARNING: The first generation failed" in rig.log and "different TensorRT-LLM releases" in rig.log


def test_a_worker_that_dies_while_it_loads_stops_serve(tmp_path, mistral):
    environment = double_environment(tmp_path) | {"LLM_DOUBLE_FAULT": "start"}
    assert "A worker process of TensorRT-LLM died" in refused(mistral, env=environment)


@pytest.mark.parametrize(("fault", "words"), [(signal.SIGKILL, "worker process"), (signal.SIGSTOP, "no step in 3 s")])
def test_a_worker_that_dies_or_hangs_ends_the_streams_and_serve(tmp_path, mistral, fault, words):
    with WithDouble(tmp_path, mistral, "max_seq_len: 64", "--stall-seconds=3") as server:
        stream = server.events(text_input=TEXT, seed=SLOW)
        next(stream)
        os.kill(server.calls("worker")[0]["pid"], fault)
        assert words in list(stream)[-1]["error"]
        assert server.process.wait(30) == 1 and words in server.log


def as_backend_tensorrtllm(rig, folder):
    """Makes the stand-in a backend of Triton's under NVIDIA's name, and returns the options that serve it."""
    find_triton(folder)
    # `serve` tells a Python model by the folder two above its file.
    backends = (folder / "backends").rename(folder / "tensorrt_llm")
    library = backends / "python/libtriton_python.so"
    original = library.resolve()
    library.unlink()
    shutil.copy(original, library)
    (backends / "tensorrtllm").mkdir()
    shutil.move(rig.repository / "tensorrt_llm/1/model.py", backends / "tensorrtllm")
    config = rig.repository / "tensorrt_llm/config.pbtxt"
    config.write_text(config.read_text().replace('backend: "python"', 'backend: "tensorrtllm"'))
    return "--runtime-version=1.2.1", f"--triton-arg=--backend-directory={backends}"


def test_an_engine_may_be_idle_or_slow_but_not_hang(rig, tmp_path):
    rig.write_ours("1.2.1")
    rig.start(*as_backend_tensorrtllm(rig, tmp_path), "--stall-seconds=2")
    time.sleep(3)
    slow = rig.events(text_input=TEXT, seed=SLOW)
    next(slow)
    time.sleep(3)
    assert rig.process.poll() is None

    assert "has made no step" in rig.post(text_input=TEXT, seed=HANG).text
    assert "has made no step" in list(slow)[-1]["error"]
    assert rig.process.wait(30) == 1


def test_serve_does_not_wait_for_an_engine_that_a_stop_keeps_from_unloading(rig, tmp_path):
    rig.write_ours("1.2.1")
    rig.start(*as_backend_tensorrtllm(rig, tmp_path), "--drain-seconds=600")
    assert rig.generate(text_input=TEXT, seed=SLOW, stop_words=["ne t"])["finish_reason"] == "stop"
    wait_for(lambda: "stop" in rig.seen())
    rig.process.terminate()
    assert rig.process.wait(100) == 0


def test_a_window_that_an_engine_lowers_is_shown_and_kept_to(rig, tmp_path):
    rig.write_ours("1.2.1", "--engine-param", "max_tokens_in_paged_kv_cache=9")
    server = rig.start(*as_backend_tensorrtllm(rig, tmp_path))
    assert "lowered the window to 9 tokens" in server.log
    reply = server.generate(text_input=TEXT)
    assert (reply["num_output_tokens"], reply["finish_reason"]) == (3, "length")


def test_a_release_without_a_known_image_gets_a_warning(tmp_path, mistral):
    assert tritok("init", mistral, "--backend", "llmapi", "-o", tmp_path / "models").returncode == 0
    environment = nvidia.install(tmp_path / "site", tensorrt_llm="1.4.0rc4")
    done = tritok("check", "--model-repository", tmp_path / "models", env=environment)
    assert done.returncode == 0 and "newer than any image" in done.stdout + done.stderr
