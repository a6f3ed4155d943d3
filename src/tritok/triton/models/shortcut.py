"""Runs preprocessing's code inside `ensemble` for short prompts, where calling the model costs more than the work."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tritok import contract
from tritok.preprocessing.pipeline import Preprocessor, size_of
from tritok.prompt import Prompt
from tritok.serving import tensors
from tritok.serving.tensors import Array
from tritok.triton.models.common import Model
from tritok.triton.models.metrics import Metrics
from tritok.triton.repository.deployment import engine_capacity
from tritok.triton.repository.writer import parameters_of, read_config

# Even a reference tokenizer takes under a millisecond for this much, so it holds up no stream.
_MOST_BYTES = 1024


class Shortcut:
    def __init__(self, preprocessor: Preprocessor, metrics: Metrics) -> None:
        self._preprocessor = preprocessor
        self._metrics = metrics
        self.checkpoint = preprocessor.checkpoint

    @classmethod
    def load(cls, model: Model, metrics: Metrics) -> Shortcut | None:
        """None where `preprocessing` has been edited, since it might then do something else.

        `ensemble_unary` does without, to save a third tokenizer's memory.
        """
        config = read_config(model.repository, contract.PREPROCESSING)
        same = config and parameters_of(config) == model.parameters and model.is_ours(contract.PREPROCESSING)
        if not (same and model.decoupled):
            return None
        return cls(Preprocessor(model.settings, engine_capacity(model.settings, model.repository)), metrics)

    def prepare(self, inputs: Mapping[str, Array]) -> list[Prompt] | None:
        """None for a request that is `preprocessing`'s to do."""
        fields = {name: array for name, array in inputs.items() if name in contract.FIELD_NAMES}
        if sum(array.size for array in fields.values()) > _MOST_BYTES // 16:
            return None
        rows = tensors.rows_of(fields)
        host, size = self._preprocessor, size_of(rows)
        # Refusing a huge text here saves copying it to preprocessing. Messages may be large for their media.
        refused = size > host.settings.max_prompt_bytes and "messages" not in fields
        if not refused and (size > _MOST_BYTES or host.is_slow(rows) or host.has_media(rows)):
            return None
        started = time.perf_counter()
        prompts = host.prepare(rows)
        self._metrics.prepared(prompts, time.perf_counter() - started)
        return prompts
