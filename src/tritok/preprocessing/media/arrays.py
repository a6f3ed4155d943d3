"""The normaliser: whatever a processor returns -> typed arrays with a batch axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritok.contract.media_tensor import Array
from tritok.errors import EngineError


def is_per_token(name: str) -> bool:
    return name in ("input_ids", "attention_mask", "labels") or name.endswith("token_type_ids")


def normalise(output: Mapping[str, Any]) -> dict[str, Array]:
    """Takes tensors, arrays, numbers, and lists of them to any depth. Ragged lists are padded with zeros.

    `input_ids` is 2-D int32. Other arrays keep their type; Python's ints become int64, and its floats float32.
    """
    arrays = {}
    for name, value in output.items():
        if value is None:
            continue
        try:
            array = np.atleast_1d(_array(value))
            if is_per_token(name):
                array = np.atleast_2d(array)
                if array.ndim != 2 or (array.size and array.dtype.kind == "f"):
                    raise ValueError(f"it is {array.dtype} of the shape {array.shape}, not rows of whole numbers")
        except (TypeError, ValueError) as error:
            raise EngineError(f"The processor's output {name} cannot be made an array: {error}.") from None
        arrays[name] = array.astype(np.int32) if name == "input_ids" else array
    return arrays


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        if set(map(type, value)) <= {int}:
            return np.array(value, dtype=np.int64)
        items = [_array(item) for item in value]
        # An empty list is a row without items, of whatever type and depth its neighbours have.
        full = next((item for item in items if item.size), items[0])
        return join([(item if item.size else np.empty((0,) * full.ndim, full.dtype))[None] for item in items])
    array = np.asarray(value, dtype=np.float32 if type(value) is float else None)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds a {type(value).__name__}")
    return array


def join_items(prompts: Sequence[Sequence[Mapping[str, Array]]], nested: bool) -> dict[str, Array]:
    """Each item's arrays -> a batch's. With `nested`, the first axis counts prompts, and the second their items."""
    items = [item for prompt in prompts for item in prompt]
    arrays = {}
    # An image that is too small to be tiled may have no array of tiles.
    for name in dict.fromkeys(name for item in items for name in item):
        found = [item[name] for item in items if name in item]
        if nested:
            rows = [[item[name] for item in prompt if name in item] or [found[0][:, :0]] for prompt in prompts]
            arrays[name] = join([join(row, axis=1) for row in rows])
        else:
            arrays[name] = join(found)
    return arrays


def join(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Concatenates, and pads every other axis at its end with zeros."""
    if len(arrays) == 1:
        return arrays[0]
    if len({array.ndim for array in arrays}) > 1:
        raise ValueError("its items differ in their number of axes")
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    shape[axis] = sum(array.shape[axis] for array in arrays)
    joined, start = np.zeros(shape, np.result_type(*{array.dtype for array in arrays})), 0
    for array in arrays:
        place = [slice(size) for size in array.shape]
        place[axis] = slice(start, start := start + array.shape[axis])
        joined[tuple(place)] = array
    return joined
