"""`scripts/gpu_smoke`, as far as it runs without a GPU."""

import os
import sys

from tests.support import nvidia
from tests.support.data import ROOT, edited, make_folder
from tests.support.server import run_script
from tests.support.tensorrt_llm import double_environment
from tritok.contract.releases import parse_version


def test_gpu_smokes_checks_hold_for_a_real_model(smollm, tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = run_script("gpu_smoke", smollm, "--here", "--backend", "transformers", env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "16 of 16 checks passed" in done.stdout, done.stdout + done.stderr
    report = (tmp_path / "gpu-smoke.md").read_text()
    assert "ok     transformers: only a seed repeats" in report and "tensorrt_llm: not installed" in report


def test_on_a_host_it_builds_both_images_and_joins_their_reports(tmp_path):
    environment = nvidia.program(tmp_path / "bin", "docker", '#!/bin/sh\necho "$@"\n')
    done = run_script("gpu_smoke", env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "--target=gpu " in done.stderr and "--target=gpu-1.3 " in done.stderr
    first, second = (tmp_path / "gpu-smoke.md").read_text().splitlines()
    assert "tritok:gpu-smoke" in first and "tritok:gpu-1.3-smoke" in second and "--adapter-model=Qwen/" in second


def test_it_starts_trtllm_serve_for_the_remote_backend(tmp_path, byte_model):
    """The double only repeats its prompt, so the checks of what a model writes fail here."""
    script = f'#!/bin/sh\nexec {sys.executable} -m tensorrt_llm.serve "$@" --guided-decoding-backend\n'
    path = nvidia.program(tmp_path / "bin", "trtllm-serve", script)["PATH"]
    environment = double_environment(tmp_path, "1.3.0") | {"PATH": path}
    done = run_script("gpu_smoke", byte_model, "--backend=remote", env=environment, cwd=tmp_path)
    for name in ("starts", "the length limit holds", "only a seed repeats", "stops cleanly and soon"):
        assert f"ok     remote: {name}" in done.stdout, done.stdout + done.stderr


def test_the_qwen_adapter_must_be_refused_on_1_2_and_applied_on_1_3(tmp_path, byte_model, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from smoke import scenes

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = make_folder(tmp_path / "qwen", edited(byte_model, "config.json", model_type="qwen3", **sizes), byte_model)
    old, new = (scenes.with_adapter("", str(model), parse_version(text), tmp_path) for text in ("1.2.1", "1.3.0"))
    assert old.refusal and not new.refusal and new.checks
    assert [str(model)] in [
        scene.arguments for scene in scenes.for_llm(str(model), "", 1, parse_version("1.2.1"), tmp_path)
    ]
