"""One image or clip -> its ids and arrays, through the checkpoint's transformers processor."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritok.checkpoint.files import Folder
from tritok.checkpoint.modality import Modality
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.errors import EngineError, RequestError, one_line
from tritok.media_tensor import Array
from tritok.preprocessing.media import files
from tritok.preprocessing.media.arrays import is_per_token, normalise
from tritok.preprocessing.media.parts import Source
from tritok.settings import Settings

# Outputs of a processor that tritok makes from the text itself. Older releases of Fuyu's processor also give
# `image_patches_indices`, which no model needs.
_NOT_MEDIA = ("input_ids", "attention_mask", "labels", "token_type_ids", "image_patches_indices")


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

    def __init__(self, folder: Folder, modality: Modality, settings: Settings) -> None:
        self._modality, self._settings = modality, settings
        try:
            self._processor = _load(folder, modality, settings.trust_remote_code)
        except Exception as error:
            fix = "Install tritok[media]." if isinstance(error, ImportError) else "Check the processor's config files."
            raise EngineError(
                f"transformers cannot load this checkpoint's {modality.processor} ({one_line(str(error), 300)}). {fix}"
            ) from None
        if modality.plain == "fuyu":
            _bridge_patches(self._processor.image_processor)
        extractor = getattr(self._processor, "feature_extractor", None)
        self.rate = int(getattr(extractor, "sampling_rate", 0))
        self._heard_seconds = float(getattr(extractor, "chunk_length", math.inf))

    def mark_names(self) -> list[str]:
        """The arrays with a value for each token that the processor returns even for text alone."""
        if self._modality.plain:
            return []
        return [name for name in self._processor(text=["a"]) if is_per_token(name) and name not in _NOT_MEDIA]

    def item(self, source: Source, anchor: int, options: Mapping[str, Any], keep_file: bool) -> Item:
        """Shows the processor a prompt that holds nothing but this item, and takes what it makes of it."""
        modality = self._modality
        if modality.kind == "audio":
            decoded = files.samples_of(source, self.rate, self._heard_seconds, self._settings)
            given: dict[str, Any] = {"audio": [decoded], "sampling_rate": self.rate}
        else:
            decoded = files.image_of(source, self._settings)
            given = {"images": [decoded]}
            if modality.guesses_channels:
                given["input_data_format"] = "channels_last"
        before, after = (getattr(self._processor, name) for name in modality.frame) if modality.frame else ("", "")
        # Fuyu's processor writes the anchor itself.
        text = "" if modality.plain == "fuyu" else before + modality.anchor + after
        try:
            output = self._processor(text=[text], add_special_tokens=False, **given, **options)
        except (ValueError, ArithmeticError) as error:
            raise RequestError(
                f"{modality.name}'s processor refuses {source.where}: {one_line(str(error), 300)}"
            ) from None
        arrays = normalise(output)
        ids = arrays["input_ids"][0]
        start, end = self._span(ids.tolist())
        if np.count_nonzero(ids[start:end] == anchor) < modality.least_tokens:
            raise RequestError(f"{source.where} is too small for this model. Send a larger one.")
        kept = {name: array for name, array in arrays.items() if name not in _NOT_MEDIA}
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


def _bridge_patches(pixels: Any) -> None:
    """Without torchvision, Fuyu's processor hands a tensor to code for arrays, and expects a batch of tensors back."""
    if type(pixels).__name__.endswith("Pil"):
        import torch

        cut = pixels.patchify_image

        def patchify_image(image: Any, **options: Any) -> Any:
            patches = torch.as_tensor(cut(np.asarray(image), **options))
            return patches.reshape(1, *patches.shape[-2:])

        pixels.patchify_image = patchify_image


def _load(folder: Folder, modality: Modality, trust_remote_code: bool) -> Any:
    import transformers

    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        named = getattr(transformers, modality.processor, None)
        if named is None:
            raise ImportError(f"release {transformers.__version__} does not have it")
        # Its warnings are about calls that the user did not make.
        transformers.logging.get_logger(named.__module__).setLevel(transformers.logging.ERROR)
        options = {"trust_remote_code": trust_remote_code}
        if "video_processor" not in inspect.signature(named.__init__).parameters:
            return named.from_pretrained(folder.path, **options)
        # Loading the video part needs torchvision, and a processor refuses to be built without one.
        still = type(named.__name__, (named,), {"check_argument_for_proper_class": lambda *_: None})
        # Some exports name the areas in `size` in a way that transformers 4.57 refuses.
        saved, sizes = folder.json("preprocessor_config.json"), {}
        if "max_pixels" in (saved.get("size") or ()) and {"min_pixels", "max_pixels"} <= saved.keys():
            sizes["size"] = {"shortest_edge": saved["min_pixels"], "longest_edge": saved["max_pixels"]}
        return still(
            image_processor=transformers.AutoImageProcessor.from_pretrained(folder.path, **options, **sizes),
            tokenizer=transformers.AutoTokenizer.from_pretrained(folder.path, **options),
        )
    finally:
        transformers.logging.set_verbosity(level)
