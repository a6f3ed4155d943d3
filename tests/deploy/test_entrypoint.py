"""The entry point, on the real command."""

import json
import os
import subprocess

import pytest

from tests.support.containers import program
from tests.support.data import ROOT, make_folder
from tests.support.server import free_ports

ENTRYPOINT = ROOT / "deploy/entrypoint"


def test_the_guard_reads_the_llm_arguments(tmp_path, byte_model):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2048}
    variables = {
        "TRITOK_MODEL": str(make_folder(tmp_path / "model", {"config.json": config}, byte_model)),
        "TRITOK_BACKEND": "llmapi",
        "TRITOK_RUNTIME_VERSION": "1.2.1",
        "TRITOK_LLM_ARGS": '{"tensor_parallel_size": 8}',
    }
    command = [ENTRYPOINT, "check", "--gpus=1", "--json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1 and "too-few-gpus" in done.stdout, done.stdout + done.stderr
    assert json.loads(done.stdout)["findings"]


def test_a_read_only_tmp_is_named_before_triton_starts(tmp_path):
    read_only = [program("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    read_only += ['mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp && exec "$@"', "sh"]
    if subprocess.run([*read_only, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    ports = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]
    variables = {"TRITOK_HOST": "127.0.0.1", "TRITOK_OPENAI_PORT": "off", "TMPDIR": "/dev/shm"}
    command = [*read_only, ENTRYPOINT, "serve", tmp_path, *ports]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1 and "needs a writable /tmp" in done.stderr, done.stderr
