"""Runs the checkpoint's transformers processor on one image or clip, and puts its ids in the placeholder's place."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from tritok.checkpoint.modality import Modality
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.media_tensor import Array
from tritok.errors import EngineError, RequestError, one_line
from tritok.preprocessing.media import files
from tritok.preprocessing.media.load import load_processor
from tritok.preprocessing.media.parts import Source
from tritok.settings import Settings

# Outputs of a processor that tritok makes from the text itself. Older releases of Fuyu's processor also give
# `image_patches_indices`, which no model needs.
_NOT_MEDIA = ("input_ids", "attention_mask", "labels", "image_patches_indices")


@dataclass(frozen=True)
class Item:
    # What takes the anchor's place.
    ids: Ids
    # Arrays with a value for each of `ids`, and for one token on each side.
    marks: dict[str, Array]
    # Pixels or features. For a backend that runs the processor itself, the decoded file instead.
    arrays: dict[str, Array]


class MediaProcessor:
    """Not for two threads at once."""

    def __init__(self, checkpoint: Checkpoint, modality: Modality, settings: Settings) -> None:
        self._modality, self._settings = modality, settings
        self._processor = load_processor(checkpoint, modality, settings.trust_remote_code)
        # Asked for no tensors, Llama 4's processor lays its tiles out in a way that its model does not take.
        self._tensors = {}
        if not modality.processor:
            self._tensors["return_tensors"] = "pt" if find_spec("torch") else "np"
        extractor = getattr(self._processor, "feature_extractor", None)
        self.rate = int(getattr(extractor, "sampling_rate", 0))
        self._heard_seconds = float(getattr(extractor, "chunk_length", math.inf))

    def mark_names(self) -> list[str]:
        """The arrays with a value for each token that the processor returns even for text alone."""
        if self._modality.plain:
            return []
        return [name for name in self._processor(text=["a"]) if is_per_token(name) and self._keeps(name)]

    def whole_prompt(self, text: str, images: list[Any]) -> dict[str, Array]:
        """What transformers alone makes of a rendered chat."""
        options: dict[str, Any] = dict(self._tensors)
        # As in `apply_chat_template`, the processor decides about BOS unless the template wrote one.
        bos = self._processor.tokenizer.bos_token
        if bos and text.startswith(bos):
            options["add_special_tokens"] = False
        arrays = normalise(self._processor(text=[text], images=[images], **options))
        return {name: array for name, array in arrays.items() if name == "input_ids" or self._keeps(name)}

    def encode(self, text: str) -> list[int]:
        """By transformers' tokenizer, with the placeholders not expanded."""
        return list(self._processor.tokenizer.encode(text, add_special_tokens=False))

    def _keeps(self, name: str) -> bool:
        # Gemma 3 marks its images with these. In the families with a named processor, they come from the text.
        if name == "token_type_ids":
            return not self._modality.processor
        return name not in _NOT_MEDIA

    def item(self, source: Source, options: Mapping[str, Any], keep_file: bool) -> Item:
        """Shows the processor a prompt that holds nothing but this item, and takes what it makes of it."""
        modality = self._modality
        if modality.kind == "audio":
            decoded = files.samples_of(source, self.rate, self._heard_seconds, self._settings)
            given: dict[str, Any] = {"audio": [decoded], "sampling_rate": self.rate}
        else:
            decoded = files.image_of(source, self._settings)
            given = {"images": [decoded], **self._tensors}
            if modality.guesses_channels:
                given["input_data_format"] = "channels_last"
        before, after = (getattr(self._processor, name) for name in modality.frame) if modality.frame else ("", "")
        # Fuyu's processor writes the anchor itself.
        text = "" if modality.plain == "fuyu" else before + modality.anchor + after
        try:
            output = self._processor(text=[text], add_special_tokens=False, **given, **options)
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
            raise RequestError(
                f"{modality.name}'s processor refuses {source.where}: {one_line(str(error), 300)}"
            ) from None
        arrays = normalise(output)
        ids = arrays["input_ids"][0]
        start, end = self._span(ids.tolist())
        if end - start < modality.least_tokens:
            raise RequestError(f"{source.where} is too small for this model. Send a larger one.")
        kept = {name: array for name, array in arrays.items() if self._keeps(name)}
        marks = {name: np.pad(kept.pop(name)[0], 1)[start : end + 2] for name in list(kept) if is_per_token(name)}
        return Item(ids[start:end], marks, {"file": np.asarray(decoded)} if keep_file else kept)

    def _span(self, ids: list[int]) -> tuple[int, int]:
        """Where the item is, without what the processor puts round every prompt."""
        modality, tokenizer = self._modality, self._processor.tokenizer
        if modality.frame:
            return 1, len(ids) - 1
        if modality.plain == "paligemma":
            return 0, ids.index(tokenizer.bos_token_id)
        closer = tokenizer.encode(modality.closer, add_special_tokens=False) if modality.closer else []
        return int(modality.adds_bos and ids[0] == tokenizer.bos_token_id), len(ids) - len(closer)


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


@dataclass(frozen=True)
class Expanded:
    ids: Ids
    # For each id before expansion: whether it was an anchor, and how many of `ids` it became.
    anchors: Array
    widths: Array
    # Arrays with a value for each of `ids`, such as `mm_token_type_ids`.
    marks: dict[str, Array]
    items: list[Item]


class Splicer:
    """A processor expands text and then encodes it, so plain text at an item's edge merges with the text beside it.

    Gemma 3 puts two line breaks before an image. After a template's own line break, the three are one token.
    With `joins_text`, such text is encoded again together with its neighbour.
    """

    def __init__(self, tokenizer: Tokenizer, anchor: int, joins_text: bool) -> None:
        self._tokenizer = tokenizer
        self._anchor = anchor
        self._joins_text = joins_text
        self._controls = {token.id: token.content for token in tokenizer.added.values() if token.is_control}

    def splice(self, ids: Ids, items: list[Item]) -> Expanded:
        anchors = ids == self._anchor
        places = np.flatnonzero(anchors).tolist()
        tokens = ids.tolist()
        spliced: list[int] = tokens[: places[0]]
        widths = np.ones(len(ids), dtype=np.int64)
        spans = []
        for item, place, following in zip(items, places, [*places[1:], len(ids)], strict=True):
            own, after = item.ids.tolist(), tokens[place + 1 : following]
            first, last = 0, len(own)
            if self._joins_text:
                first, last = self._plain_start(own), len(own) - self._plain_start(own[::-1])
            length = len(spliced)
            self._append_text(spliced, own[:first])
            spans.append((len(spliced), first, last))
            spliced += own[first:]
            if last < len(own):
                plain = self._plain_start(after)
                self._append_text(spliced, after[:plain])
                spliced += after[plain:]
            else:
                spliced += after
            # What merging takes or adds is counted to the anchor.
            widths[place] = len(spliced) - length - len(after)

        marks: dict[str, Array] = {}
        for item, (start, first, last) in zip(items, spans, strict=True):
            for name, values in item.marks.items():
                padded = marks.setdefault(name, np.zeros(len(spliced) + 2, dtype=np.int64))
                padded[start : start + last - first + 2] |= values[first : last + 2]
        marks = {name: padded[1:-1] for name, padded in marks.items()}
        return Expanded(np.array(spliced, dtype=np.int32), anchors, widths, marks, items)

    def _plain_start(self, tokens: list[int]) -> int:
        """How many ids come before the first control token."""
        return next((n for n, token in enumerate(tokens) if token in self._controls), len(tokens))

    def _append_text(self, spliced: list[int], text_ids: list[int]) -> None:
        """Encodes the plain text at the end of `spliced` again, with that of `text_ids` after it."""
        if not text_ids:
            return
        start = len(spliced) - self._plain_start(spliced[::-1])
        mask = self._tokenizer.control_mask()
        text = mask.hide(self._tokenizer.decode(spliced[start:] + text_ids))
        # After a control token, text is not encoded as it is at the start of a prompt.
        if start:
            start -= 1
            text = self._controls[spliced[start]] + text
        spliced[start:] = self._tokenizer.encode(text, mask).tolist()
