"""The model's own log-probabilities, before any penalty, bias or temperature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tritok.engines.job import Array


class Scores:
    """Collects them place by place."""

    def __init__(self, top_count: int) -> None:
        self._top_count = top_count
        self.total = 0.0
        self._values: list[float] = []
        self._top_ids: list[list[int]] = []
        self._top_values: list[list[float]] = []

    def add(self, logits: Any, tokens: Sequence[int]) -> None:
        """`logits` has a row for each token, from the place before it."""
        for row, token in zip(logits, tokens, strict=True):
            values = row.float().log_softmax(-1)
            self._values.append(float(values[token]))
            self.total += self._values[-1]
            if self._top_count:
                top = values.topk(self._top_count)
                self._top_ids.append(top.indices.tolist())
                self._top_values.append(top.values.tolist())

    def take(self, prefix: str = "") -> tuple[Array, dict[str, Array]]:
        """Those since the last call: the tokens' own, and the outputs that hold the likeliest."""
        values = np.array(self._values, dtype=np.float32)
        top: dict[str, Array] = {}
        if self._top_count:
            shape = (len(values), self._top_count)
            top[f"{prefix}top_log_prob_ids"] = np.array(self._top_ids, dtype=np.int32).reshape(shape)
            top[f"{prefix}top_log_probs"] = np.array(self._top_values, dtype=np.float32).reshape(shape)
        self._values, self._top_ids, self._top_values = [], [], []
        return values, top
