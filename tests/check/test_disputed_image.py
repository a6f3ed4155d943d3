"""Nobody has confirmed which names the 25.05 image reads, so what `init` writes for it sends both."""

import json
import shutil

from tests.support import nvidia
from tests.support.data import ROOT
from tests.support.server import Served
from tritok.cli import main

BOTH = {"seed": [7], "random_seed": [7], "min_tokens": [2], "min_length": [2]}


def written(tmp_path, model, *options):
    engine = nvidia.make_engine(tmp_path / "engine", "0.19.0", model={"vocab_size": 320})
    assert (
        main(["init", str(model), f"--engine={engine}", "--image=25.05", "-o", str(tmp_path / "models"), *options]) == 0
    )
    return tmp_path / "models"


def test_a_true_ensemble_maps_both(check, tmp_path, chatml):
    repository = written(tmp_path, chatml, "--no-streaming")
    mapped = nvidia.read_config(repository, "ensemble").ensemble_scheduling.step[1].input_map
    assert [mapped[name] for name in BOTH] == ["_seed", "_seed", "_min_tokens", "_min_tokens"]
    assert not check("--model-repository", repository, "--image=25.05", "--gpus=1").findings


def test_the_default_ensemble_sends_both(tmp_path, chatml):
    repository = written(tmp_path, chatml)
    shutil.rmtree(repository / "ensemble_unary")
    config = repository / "tensorrt_llm/config.pbtxt"
    config.write_text(config.read_text().replace('backend: "tensorrtllm"', 'backend: "python"'))
    shutil.copy(ROOT / "tests/support/strict_engine.py", repository / "tensorrt_llm/1/model.py")
    with Served("--model-repository", repository) as server:
        server.generate(text_input=" one two three", temperature=0.5, seed=7, min_tokens=2)
    seen = json.loads((tmp_path / "engine/seen.jsonl").read_text().splitlines()[-1])
    assert {name: seen[name] for name in BOTH} == BOTH
