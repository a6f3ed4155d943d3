"""The bytes of the engine's `multimodal_data` input: their own length, then named arrays as safetensors.

A batch pads them with zeros, and a client may send any bytes at all, so they hold nothing that runs.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from tritok.errors import RequestError

Array = npt.NDArray[Any]

# Every key of `mm_processor_kwargs` that some family takes.
PROCESSOR_OPTIONS = frozenset(("min_pixels", "max_pixels", "size", "do_image_splitting"))

# The words in the names of processors' arrays. No argument of `generate` has one.
_MEDIA_WORDS = frozenset(
    (
        *("pixel", "image", "images", "patch", "patches", "tile", "tiles", "grid", "grids"),
        *("sizes", "spatial", "aspect", "feature", "features"),
    )
)

_NOTES = "notes"
_HEAD = 8


def is_media_name(name: str) -> bool:
    """Whether an array of this name may go to a model. Any other would be an argument of the client's choosing."""
    return not _MEDIA_WORDS.isdisjoint(name.split("_"))


def pack(arrays: Mapping[str, Array], **notes: Any) -> bytes:
    """`notes` are JSON values."""
    import safetensors.numpy

    # A pixel mask comes as int64, which would nearly double an image's size.
    masks = [name for name, a in arrays.items() if a.dtype == np.int64 and a.size and a.min() >= 0 and a.max() < 256]
    stored = {name: np.ascontiguousarray(a, np.uint8 if name in masks else None) for name, a in arrays.items()}
    stored[_NOTES] = np.frombuffer(json.dumps({**notes, "int64": masks}).encode(), dtype=np.uint8)
    body: bytes = safetensors.numpy.save(stored)
    return len(body).to_bytes(_HEAD, "little") + body


def unpack(data: bytes | Array) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and the notes. The row of a prompt without media is all padding, and has neither."""
    import safetensors.numpy

    view = memoryview(data if isinstance(data, bytes) else np.ascontiguousarray(data).data)
    length = int.from_bytes(view[:_HEAD], "little")
    if not length:
        return {}, {}
    try:
        arrays = safetensors.numpy.load(bytes(view[_HEAD : _HEAD + length]))
        notes = json.loads(arrays.pop(_NOTES).tobytes())
        arrays |= {name: arrays[name].astype(np.int64) for name in notes.pop("int64")}
    except Exception:
        raise not_ours() from None
    return arrays, notes


def not_ours() -> RequestError:
    return RequestError(
        "multimodal_data is not what preprocessing makes for this backend. Send media in messages, to ensemble."
    )


def model_inputs(data: Array, length: int) -> dict[str, Array]:
    """For transformers: the processor's arrays for a prompt of `length` ids, with its placeholders expanded."""
    arrays, _ = unpack(data)
    for name, array in arrays.items():
        if name.endswith("token_type_ids") and array.shape[:-1] == (1,) and array.shape[-1] <= length:
            # Text may have been added to the prompt since, such as reasoning that has reached its budget.
            arrays[name] = np.pad(array, ((0, 0), (0, length - array.shape[-1])))
        elif not is_media_name(name):
            raise not_ours()
    return arrays


def llm_inputs(data: Array) -> dict[str, Any]:
    """For `LLM.generate_async`: the entries to put beside `prompt_token_ids`, which has one placeholder an item.

    Images are PIL images, and clips are (samples, rate). A prompt without media gets no entries.
    """
    arrays, notes = unpack(data)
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
        raise not_ours()
    if not isinstance(options, dict) or not options.keys() <= PROCESSOR_OPTIONS:
        raise not_ours()
    return {"multi_modal_data": {kind: decoded}, "mm_processor_kwargs": options}
