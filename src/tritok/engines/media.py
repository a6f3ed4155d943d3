"""A job's `multimodal_data` -> what each backend hands to its model."""

from __future__ import annotations

from typing import Any

import numpy as np

from tritok.contract import media_tensor
from tritok.contract.media_tensor import Array


def model_inputs(data: Array, length: int) -> dict[str, Array]:
    """For transformers: the processor's arrays for a prompt of `length` ids, with its placeholders expanded."""
    arrays, _ = media_tensor.unpack(data)
    for name, array in arrays.items():
        marks_tokens = name.endswith("token_type_ids") and array.shape == (1, length)
        if not marks_tokens and not media_tensor.is_media_name(name):
            raise media_tensor.not_ours()
    return arrays


def llm_inputs(data: Array) -> dict[str, Any]:
    """For `LLM.generate_async`: the entries to put beside `prompt_token_ids`, which has one placeholder an item.

    Images are PIL images, and clips are (samples, rate). A prompt without media gets no entries.
    """
    arrays, notes = media_tensor.unpack(data)
    if not arrays:
        return {}
    kind, options, rate = notes.get("kind"), notes.get("options"), notes.get("rate")
    items = [arrays.get(str(n), np.empty(0)) for n in range(len(arrays))]
    decoded: list[Any]
    if kind == "image" and all(a.size and a.dtype == np.uint8 and a.shape[2:] == (3,) for a in items):
        from PIL import Image

        decoded = [Image.fromarray(item) for item in items]
    elif kind == "audio" and type(rate) is int and all(a.dtype == np.float32 and a.ndim == 1 for a in items):
        decoded = [(item, rate) for item in items]
    else:
        raise media_tensor.not_ours()
    if not isinstance(options, dict) or not options.keys() <= media_tensor.PROCESSOR_OPTIONS:
        raise media_tensor.not_ours()
    return {"multi_modal_data": {kind: decoded}, "mm_processor_kwargs": options}
