"""`scripts/gpu_smoke`, as far as it runs without a GPU."""

import os

from tests.support.server import run_script


def test_gpu_smokes_checks_hold_for_a_real_model(smollm, tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = run_script("gpu_smoke", smollm, "--here", "--backend", "transformers", env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "16 of 16 checks passed" in done.stdout, done.stdout + done.stderr
    report = (tmp_path / "gpu-smoke.md").read_text()
    assert "ok     transformers: only a seed repeats" in report and "tensorrt_llm: not installed" in report
