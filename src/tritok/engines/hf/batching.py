"""Runs the next step of several `generate` calls as one batch.

Each call keeps its own sampling, guide and seed, and only the model's forward pass is shared. Prompts are read alone.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

log = logging.getLogger(__name__)

# What this release of transformers calls the KV cache, in a model's arguments and in its outputs.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
# A shorter sequence is padded to the longest, so only those of similar length share a batch.
_MOST_PADDING_FACTOR, _FREE_PADDING = 2, 256
# Such positions depend on the longest sequence in the batch.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
_TOLERANCE = 1e-3


@dataclass(eq=False)
class Row:
    """One sequence's place in the batches."""

    adapter: str = ""
    # Its waiting step: the last token, and the cache of those before.
    token: Any = None
    cache: Any = None
    # The step's result.
    logits: Any = None
    error: Exception | None = None
    # The batch of its last step, of whose cache its own is a view.
    batch: "_Batch | None" = None

    @property
    def length(self) -> int:
        return int(self.cache.get_seq_length())


@dataclass
class _Batch:
    row_ids: list[int]
    cache: Any


class Batcher:
    """Use it only while holding the turn of `RoundRobin`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._waiting: list[Row] = []

    def add(self, row: Row, token: Any, cache: Any) -> None:
        row.token, row.cache, row.logits = token, cache, None
        self._waiting.append(row)

    def logits_of(self, row: Row) -> Any:
        """Returns the logits of a row's step. Unless another row has done so, it runs the step for all that fit."""
        if row in self._waiting:
            rows = sorted((other for other in self._waiting if _fit_together(row, other)), key=id)
            self._waiting = [other for other in self._waiting if other not in rows]
            try:
                self._step(rows)
            except Exception as error:
                for failed in rows:
                    failed.error = error
        if row.error:
            raise row.error
        return row.logits

    def _step(self, rows: Sequence[Row]) -> None:
        lengths = torch.tensor([row.length for row in rows])
        longest = int(lengths.max())
        padding = longest - lengths
        batch = rows[0].batch
        if batch is None or batch.row_ids != list(map(id, rows)) or any(row.batch is not batch for row in rows):
            batch = _Batch(list(map(id, rows)), _joined([row.cache for row in rows], longest))
        output = self._forward(
            input_ids=torch.cat([row.token for row in rows]),
            position_ids=lengths[:, None],
            attention_mask=(torch.arange(longest + 1) >= padding[:, None]).long(),
            use_cache=True,
            **{CACHE: batch.cache},
        )
        for number, (row, start) in enumerate(zip(rows, padding.tolist(), strict=True)):
            row.logits, row.batch = output.logits[number : number + 1], batch
            for own, shared in zip(row.cache.layers, batch.cache.layers, strict=True):
                own.keys = shared.keys[number : number + 1, :, start:]
                own.values = shared.values[number : number + 1, :, start:]


def _fit_together(one: Row, other: Row) -> bool:
    shorter, longer = sorted((one.length, other.length))
    return one.adapter == other.adapter and longer <= _MOST_PADDING_FACTOR * shorter + _FREE_PADDING


def _joined(caches: Sequence[Any], length: int) -> Any:
    """Returns one cache with a row for each of these, padded on the left."""

    def stacked(states: Sequence[Any]) -> Any:
        return torch.cat([torch.nn.functional.pad(state, (0, 0, length - state.shape[2], 0)) for state in states])

    joined = transformers.DynamicCache()
    for number, layers in enumerate(zip(*(cache.layers for cache in caches), strict=True)):
        joined.update(stacked([layer.keys for layer in layers]), stacked([layer.values for layer in layers]), number)
    return joined


def can_batch(model: Any) -> bool:
    """Whether a batch gives each row the logits that it gets alone. In 16 bits, it would round differently."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    if model.dtype != torch.float32 or model.device.type != "cpu" or model.config.is_encoder_decoder:
        return False
    if config is not model.config or any(kind in rope for kind in _LENGTH_DEPENDENT_ROPE):
        return False
    try:
        with torch.inference_mode():
            return _passes_trial(model)
    except Exception as error:
        log.debug("This model is not batched: %r", error)
        return False


def _passes_trial(model: Any) -> bool:
    batcher, rows, expected = Batcher(model.forward), [], []
    for ids in (torch.tensor([[5, 6]]), torch.tensor([[7, 8, 9, 10, 11]])):
        expected.append(model(input_ids=ids).logits[:, -1:])
        cache = model(input_ids=ids[:, :-1], use_cache=True)[CACHE]
        # A sliding window or a recurrent state cannot be padded.
        if type(cache) is not transformers.DynamicCache:
            return False
        if any(type(layer) is not transformers.DynamicLayer for layer in cache.layers):
            return False
        rows.append(Row())
        batcher.add(rows[-1], ids[:, -1:], cache)
    found = [batcher.logits_of(row) for row in rows]
    return bool(torch.allclose(torch.cat(found), torch.cat(expected), atol=_TOLERANCE, rtol=_TOLERANCE))
