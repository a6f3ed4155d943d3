"""One Triton that holds tritok's models, the baseline and the floor, all on the same `echo` engine."""

import random
import shutil
import string
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from tests.support import nvidia
from tritok.checkpoint.model import Checkpoint
from tritok.contract.tensors import MANY, PREPROCESSING_INPUTS, PREPROCESSING_OUTPUTS, STOCK_OUTPUT_NAMES, Tensor
from tritok.repository.deployment import deployment_files, resolve
from tritok.repository.writer import model_config, write_repository
from tritok.settings import Settings

# Engine input -> output of preprocessing, for the ten that NVIDIA's always makes.
TEN = {name: output for name, output in STOCK_OUTPUT_NAMES.items() if name != "prompt_table_extra_ids"}
# What an engine needs of a plain prompt.
NEEDED = ["INPUT_ID", "REQUEST_INPUT_LEN", "REQUEST_OUTPUT_LEN", "OUT_END_ID", "OUT_PAD_ID"]
OURS = ("preprocessing", "postprocessing", "ensemble", "ensemble_unary")
BASELINE = ("baseline_preprocessing", "baseline_postprocessing")


def write_rig(folder: Path, model: str) -> None:
    settings = resolve(Settings(model=model, backend="echo", max_sequence_tokens=300_000), serving=True)
    write_repository(folder, deployment_files(settings, folder))
    ensemble = _baseline_ensemble()
    first = ensemble.ensemble_scheduling.step[0]
    inputs = [tensor for tensor in PREPROCESSING_INPUTS if tensor.name in first.input_map]
    outputs = [tensor for tensor in PREPROCESSING_OUTPUTS if tensor.name in first.output_map]
    tokens = [Tensor("TOKENS_BATCH", "INT32", (-1, -1), required=True), Tensor("SEQUENCE_LENGTH", "INT32", MANY, True)]
    for source, config in (
        ("preprocessing", model_config("baseline_preprocessing", inputs, outputs, 64)),
        ("postprocessing", model_config("baseline_postprocessing", tokens, [Tensor("OUTPUT", "STRING", MANY)], 64)),
        ("floor", model_config("floor", inputs, outputs, 64)),
    ):
        config.backend = "python"
        config.instance_group.add(kind="KIND_CPU", count=1)
        config.dynamic_batching.SetInParent()
        config.parameters["tokenizer_dir"].string_value = settings.model
        shutil.copy(Path(__file__).parent / f"baseline/{source}.py", _write(folder, config) / "model.py")
    _write(folder, ensemble)


def _write(folder, config):
    (folder / config.name / "1").mkdir(parents=True)
    (folder / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))
    return folder / config.name / "1"


def _baseline_ensemble():
    """NVIDIA's text ensemble of 0.19, with all its tensors, around the baseline's two models."""
    config = text_format.Parse(nvidia.ensemble_config("0.19.0", batch=64), model_config_pb2.ModelConfig())
    config.name = "baseline_ensemble"
    first, _, last = config.ensemble_scheduling.step
    first.model_name, last.model_name = BASELINE
    return config


class FreshText:
    """Text that never repeats: words drawn evenly from the vocabulary's, and a share of newly made-up ones."""

    def __init__(self, model: str, made_up: float = 0.1, seed: int = 0) -> None:
        self._tokenizer = Checkpoint.load(Settings(model=model)).tokenizer
        self._tokenizer.accelerate()
        pieces = (self._tokenizer.decode([token]) for token in range(self._tokenizer.size))
        self._words = [piece for piece in pieces if piece[:1] == " " and piece[1:].isalpha() and piece.isascii()]
        self._made_up = made_up
        self._random = random.Random(seed)

    def __call__(self, tokens: int) -> str:
        rng = self._random
        words = [
            " " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9)))
            if rng.random() < self._made_up
            else word
            for word in rng.choices(self._words, k=tokens)
        ]
        return self._tokenizer.decode(self._tokenizer.encode("".join(words))[:tokens].tolist())
