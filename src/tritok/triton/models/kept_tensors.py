"""Making a tensor costs about as much as sending it, and most small ones have been sent before."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from tritok.serving.tensors import Array

_LARGEST_BYTES = 32


class KeptTensors:
    """Keeps the `most` latest small tensors. Triton copies one to shared memory without a lock, so use one thread."""

    def __init__(self, most: int) -> None:
        self._kept = lru_cache(most)(_make_tensor)

    def of(self, name: str, array: Array) -> Any:
        if size_of(array) > _LARGEST_BYTES:
            return pb_utils.Tensor(name, array)
        if array.dtype.kind == "O":
            return self._kept(name, array.shape, tuple(array.flat))
        return self._kept(name, array.shape, array.tobytes(), array.dtype)

    def of_text(self, name: str, text: str) -> Any:
        """As `of`, for one string. This runs for every token, so it makes no array for a tensor that is kept."""
        data = text.encode()
        if len(data) > _LARGEST_BYTES:
            return _make_tensor(name, (1,), (data,))
        return self._kept(name, (1,), (data,))

    def release(self) -> None:
        """They live in Triton's shared memory, so this must be done before the model is unloaded."""
        self._kept.cache_clear()


def size_of(array: Array) -> int:
    if array.dtype.kind == "O":
        # Each string is sent with four bytes for its length.
        return sum(map(len, array.flat)) + 4 * array.size
    return array.nbytes


def _make_tensor(name: str, shape: tuple[int, ...], content: bytes | tuple[bytes, ...], dtype: Any = object) -> Any:
    if isinstance(content, bytes):
        return pb_utils.Tensor(name, np.frombuffer(content, dtype).reshape(shape).copy())
    return pb_utils.Tensor(name, np.array(content, dtype).reshape(shape))
