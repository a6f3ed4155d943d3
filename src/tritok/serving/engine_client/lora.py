"""An adapter that a request names -> the tensors of NVIDIA's C++ backend, which knows adapters only by number."""

import asyncio
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from tritok.checkpoint.adapters import WEIGHTS, read_adapters
from tritok.errors import EngineError
from tritok.serving.engine_client.triton import as_type
from tritok.serving.tensors import Array, pad_rows

_FLOATS = {"F32": np.float32, "F16": np.float16}


class EngineAdapters:
    """Use it on one event loop."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = tuple(entries)
        self._tensors: dict[str, dict[str, Array]] = {}
        self._converting = asyncio.Lock()

    def task_id(self, name: str) -> int:
        """The same in every process, and far from the small numbers that clients give their own adapters."""
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6], "little") | 1 << 48

    async def tensors(self, name: str, weights_type: str) -> dict[str, Array]:
        """`lora_weights` and `lora_config`. They are kept, since the engine may drop an adapter at any time."""
        async with self._converting:
            if name not in self._tensors:
                self._tensors[name] = await asyncio.to_thread(self._convert, name, weights_type)
        return self._tensors[name]

    def _convert(self, name: str, weights_type: str) -> dict[str, Array]:
        """A row for each module: both its matrices, flat, with the adapter's scale in the second."""
        from safetensors import deserialize

        adapter = read_adapters(self._entries)[name]
        stored: dict[str, Any] = dict(deserialize((adapter.path / WEIGHTS).read_bytes()))
        rows, config = [], []
        for module in adapter.modules_for_tensorrt_llm():
            inward, outward = _as_floats(stored[module.inward]), _as_floats(stored[module.outward])
            rows.append(as_type(np.concatenate([inward, outward * adapter.scale(module.rank)]), weights_type))
            config.append([module.number, module.layer, module.rank])
        return {"lora_weights": pad_rows(rows)[None], "lora_config": np.array([config], dtype=np.int32)}


def is_not_cached(error: Exception) -> bool:
    """Whether the engine asks for an adapter's weights."""
    return "not found in cache. Please send LoRA weights" in str(error)


def _as_floats(stored: dict[str, Any]) -> Array:
    if stored["dtype"] == "BF16":
        return (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    if stored["dtype"] not in _FLOATS:
        raise EngineError(f"An adapter has weights of the type {stored['dtype']}. Save it in 16 or 32 bits.")
    return np.frombuffer(stored["data"], _FLOATS[stored["dtype"]]).astype(np.float32)
