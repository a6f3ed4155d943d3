"""One image or clip -> its ids and arrays, through the checkpoint's transformers processor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from tritok.checkpoint.modality import Modality
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.media_tensor import Array
from tritok.errors import RequestError, one_line
from tritok.preprocessing.media import files
from tritok.preprocessing.media.arrays import is_per_token, normalise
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
