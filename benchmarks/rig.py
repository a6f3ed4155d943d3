"""One Triton that holds tritok's models, the baseline and the floor, all on the same `echo` engine."""

import random
import shutil
import string
from pathlib import Path

from google.protobuf import text_format

from tritok.checkpoint.model import Checkpoint
from tritok.settings import Settings
from tritok.triton import contract
from tritok.triton.contract import MANY, Tensor
from tritok.triton.deployment import deployment_files, resolve
from tritok.triton.repository import model_config, write_repository

# Engine input -> output of preprocessing, for the ten that NVIDIA's always makes.
TEN = {name: output for name, output in contract.STOCK_OUTPUT_NAMES.items() if name != "prompt_table_extra_ids"}
# What an engine needs of a plain prompt.
NEEDED = ["INPUT_ID", "REQUEST_INPUT_LEN", "REQUEST_OUTPUT_LEN", "OUT_END_ID", "OUT_PAD_ID"]
OURS = ("preprocessing", "postprocessing", "ensemble", "ensemble_unary")
BASELINE = ("baseline_preprocessing", "baseline_postprocessing")


def write_rig(folder: Path, model: str) -> None:
    settings = resolve(Settings(model=model, backend="echo", max_sequence_tokens=300_000), serving=True)
    write_repository(folder, deployment_files(settings, folder))
    inputs = [Tensor("QUERY", "STRING", required=True), Tensor("REQUEST_OUTPUT_LEN", "INT32", required=True)]
    outputs = [tensor for tensor in contract.PREPROCESSING_OUTPUTS if tensor.name in TEN.values()]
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
    _write(folder, _baseline_ensemble())


def _write(folder, config):
    (folder / config.name / "1").mkdir(parents=True)
    (folder / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))
    return folder / config.name / "1"


def _baseline_ensemble():
    """Leaner than NVIDIA's, which also maps some thirty optional tensors."""
    inputs = [Tensor("text_input", "STRING"), Tensor("max_tokens", "INT32"), Tensor("stream", "BOOL")]
    inputs = [Tensor(t.name, t.type, required=t.name != "stream") for t in inputs]
    config = model_config("baseline_ensemble", inputs, [Tensor("text_output", "STRING", MANY)], 64)
    config.platform = "ensemble"
    first, engine, last = (
        config.ensemble_scheduling.step.add(model_name=name, model_version=-1)
        for name in ("baseline_preprocessing", "tensorrt_llm", "baseline_postprocessing")
    )
    first.input_map.update(QUERY="text_input", REQUEST_OUTPUT_LEN="max_tokens")
    first.output_map.update({output: f"_{name}" for name, output in TEN.items()})
    engine.input_map.update({name: f"_{name}" for name in TEN}, streaming="stream")
    engine.output_map.update(output_ids="_ids", sequence_length="_length")
    last.input_map.update(TOKENS_BATCH="_ids", SEQUENCE_LENGTH="_length")
    last.output_map.update(OUTPUT="text_output")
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
