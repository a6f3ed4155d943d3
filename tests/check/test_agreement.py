"""Over random damage to a good repository, `check` and real Triton agree on whether it loads.

TRITOK_DAMAGE_SEEDS=FIRST:LAST tries other seeds.
"""

import os
import random
import shutil

from tests.support.damage import damage
from tests.support.stock import STAGES, PlainTriton
from tritok.cli import main

SEEDS = range(*map(int, os.environ.get("TRITOK_DAMAGE_SEEDS", "0:150").split(":")))
# It loads in a moment, and leaves every verdict to Triton.
PLAIN_MODEL = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"


def renamed_copy(good, served, name, names):
    """So that one Triton can hold every case beside the good models."""
    folder = shutil.copytree(good / name, served / names[name])
    text = (folder / "config.pbtxt").read_text()
    for old, new in names.items():
        text = text.replace(f'name: "{old}"', f'name: "{new}"')
    (folder / "config.pbtxt").write_text(text)


def test_check_and_triton_agree(check, tmp_path, chatml):
    good, served = tmp_path / "good", tmp_path / "served"
    assert main(["init", str(chatml), "--backend=echo", "--no-streaming", "-o", str(good)]) == 0
    for stage in STAGES:
        (good / stage / "1/model.py").write_text(PLAIN_MODEL)
    shutil.copytree(good, served)

    verdicts, disagreements = [], []
    with PlainTriton(tmp_path / "scratch", served, "--model-control-mode=explicit") as triton:
        assert triton.post("repository/models/ensemble/load").ok and not check("--model-repository", good).findings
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
            loads = [triton.post(f"repository/models/{name}/load") for name in changed]
            refusals = [load.text for load in loads if not load.ok]
            errors = [f["found"] for f in check("--model-repository", case).findings if f["level"] == "error"]
            verdicts.append(not refusals)
            if bool(refusals) != bool(errors):
                disagreements.append(f"seed {seed}, {victim}, {what}. Triton: {refusals}. check: {errors}")
            for name in changed:
                triton.post(f"repository/models/{name}/unload")
    print(f"{sum(verdicts)} of {len(verdicts)} loaded")
    assert not disagreements, "\n".join(disagreements)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9
