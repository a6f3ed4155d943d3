"""Over random damage to a good repository, `check` and real Triton agree on whether it loads.

TRITOK_DAMAGE_SEEDS=FIRST:LAST tries other seeds.
"""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support.damage import damage
from tests.support.server import wait_for
from tests.support.stock import STAGES, PlainTriton
from tritok.cli import main

SEEDS = range(*map(int, os.environ.get("TRITOK_DAMAGE_SEEDS", "0:80").split(":")))
HANGS = "it never ends"
# It loads in a moment, and leaves every verdict to Triton.
PLAIN_MODEL = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"


def renamed_copy(good, served, name, names):
    """So that one Triton can hold every case beside the good models."""
    folder = shutil.copytree(good / name, served / names[name])
    text = (folder / "config.pbtxt").read_text()
    for old, new in names.items():
        text = text.replace(f'name: "{old}"', f'name: "{new}"')
    (folder / "config.pbtxt").write_text(text)


def refusal(triton, pool, name):
    """Empty if it loads. Where a Python model's file is missing, Triton logs that and then waits for ever."""
    start = triton.log_file.stat().st_size
    load = pool.submit(triton.post, f"repository/models/{name}/load")
    wait_for(lambda: load.done() or b"model file not found" in triton.log_file.read_bytes()[start:], 120)
    if not load.done():
        return HANGS
    return load.result().text


def test_check_and_triton_agree(check, tmp_path, chatml):
    good, served = tmp_path / "good", tmp_path / "served"
    assert main(["init", str(chatml), "--backend=echo", "--no-streaming", "-o", str(good)]) == 0
    for stage in STAGES:
        (good / stage / "1/model.py").write_text(PLAIN_MODEL)
    shutil.copytree(good, served)

    verdicts, disagreements = [], []
    options = ("--model-control-mode=explicit", "--http-thread-count=64", "--model-load-thread-count=64")
    with ThreadPoolExecutor(64) as pool, PlainTriton(tmp_path / "scratch", served, *options) as triton:
        assert not refusal(triton, pool, "ensemble") and not check("--model-repository", good).findings
        triton.post("repository/models/ensemble/unload")
        for seed in SEEDS:
            rng = random.Random(seed)
            victim = rng.choice([*STAGES, "ensemble", "ensemble"])
            names = {name: f"{name}_{seed}" for name in (victim, "ensemble")}
            for name in names:
                renamed_copy(good, served, name, names)
            what = damage(served / names[victim], rng)

            case = tmp_path / f"case_{seed}"
            case.mkdir()
            present = [path for name in (*STAGES, "ensemble") if (path := served / names.get(name, name)).exists()]
            for path in present:
                (case / path.name).symlink_to(path)
            changed = [path.name for path in present if path.name in names.values()]
            refused = next(filter(None, (refusal(triton, pool, name) for name in changed)), "")
            errors = [f["found"] for f in check("--model-repository", case).findings if f["level"] == "error"]
            verdicts.append(not refused)
            if bool(refused) != bool(errors):
                disagreements.append(f"seed {seed}, {victim}, {what}. Triton: {refused}. check: {errors}")
            if refused != HANGS:
                for name in reversed(changed):
                    triton.post(f"repository/models/{name}/unload")
    print(f"{sum(verdicts)} of {len(verdicts)} loaded")
    assert not disagreements, "\n".join(disagreements)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9
