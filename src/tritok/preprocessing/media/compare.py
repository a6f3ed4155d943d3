"""Tries a processor before any request needs it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritok.checkpoint.modality import part_spellings
from tritok.checkpoint.model import Checkpoint
from tritok.contract.media_tensor import Array, is_media_name
from tritok.errors import CheckpointError, RequestError, one_line
from tritok.preprocessing.media.parts import Source
from tritok.preprocessing.media.processor import Item, MediaProcessor, Splicer, join_items

# The parts of a user's message. A number is an image, by its place in `_HEIGHTS_AND_WIDTHS`.
_SEVERAL_IMAGES = ("Look:\n", 0, "\nand", 1, 2, "here")
_ONE_IMAGE = ("Look:\n", 1, "here")
# One is large enough to be cut into tiles.
_HEIGHTS_AND_WIDTHS = ((90, 400), (900, 420), (64, 64))
# Resizing images together or apart can change a pixel's last digits.
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class OutputForm:
    """How a processor lays out what it returns."""

    # As `Modality.nested`.
    nested: bool
    # The arrays that have a value for each token.
    mark_names: list[str]
    # It treats an image otherwise when there are more, so tritok's result is right only for one.
    one_image: bool = False


class _DiffersError(CheckpointError):
    pass


def check_processor(processor: MediaProcessor, splicer: Splicer, checkpoint: Checkpoint) -> OutputForm:
    """Raises `CheckpointError` if the processor does not work, or if tritok would not give what it gives."""
    modality = checkpoint.modality
    assert modality
    if modality.processor:
        with _trial():
            if modality.kind == "image":
                _item(processor, _trial_image(0))
            return OutputForm(modality.nested, processor.mark_names())
    try:
        return _compare(processor, splicer, checkpoint, _SEVERAL_IMAGES)
    except _DiffersError:
        return replace(_compare(processor, splicer, checkpoint, _ONE_IMAGE), one_image=True)


def _compare(
    processor: MediaProcessor, splicer: Splicer, checkpoint: Checkpoint, parts: Sequence[str | int]
) -> OutputForm:
    """Gives one chat to the processor whole, and an image at a time as tritok does."""
    images = [_trial_image(part) for part in parts if isinstance(part, int)]
    text = _trial_prompt(checkpoint, parts)
    with _trial():
        expected = processor.whole_prompt(text, images)
        items = [_item(processor, image) for image in images]
        # Both start from transformers' ids, since some of its releases do not follow tokenizer.json on plain text.
        ids = processor.encode(text)
        prefix = list(checkpoint.tokenizer.prefix)
        if ids[: len(prefix)] != prefix:
            ids = prefix + ids
        expanded = splicer.splice(np.array(ids, dtype=np.int32), items)
    rows = {name: row[None] for name, row in {"input_ids": expanded.ids, **expanded.marks}.items()}

    differences: list[list[str]] = []
    for nested in (False, True):
        arrays = _joined(items, nested)
        differing = _differing(rows | arrays, expected)
        if not differing:
            _check_names(arrays)
            return OutputForm(nested, list(expanded.marks))
        differences.append(differing)
    fewest = min(differences, key=len)
    names = ", ".join(fewest)
    raise _DiffersError(
        f"On a trial prompt with an image, tritok's {names} would differ from its processor's. "
        "tritok does not support this family's images."
    )


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"Its processor fails on a trial image ({one_line(str(error), 300)}). "
            "Check the processor's config files, and that this release of transformers supports the model."
        ) from None


def _trial_prompt(checkpoint: Checkpoint, parts: Sequence[str | int]) -> str:
    """One message through the chat template: as parts or, if it takes only strings, as one string."""
    modality, template = checkpoint.modality, checkpoint.template
    assert modality
    if template is None:
        raise CheckpointError("It has no chat template to place images. Pass one with --chat-template.")
    contents: list[Any] = []
    for image in part_spellings("image"):
        contents.append([image if isinstance(part, int) else {"type": "text", "text": part} for part in parts])
    marker = modality.marker.format(anchor=modality.anchor, n=1)
    contents.append("".join(marker if isinstance(part, int) else part for part in parts))
    for content in contents:
        with contextlib.suppress(RequestError):
            prompt = template.render([{"role": "user", "content": content}])
            if prompt.count(modality.anchor) == sum(isinstance(part, int) for part in parts):
                return prompt
    raise _DiffersError(
        f"Its chat template does not write one {modality.anchor} for each image. Pass another with --chat-template."
    )


def _trial_image(number: int) -> Any:
    from PIL import Image

    shape = (*_HEIGHTS_AND_WIDTHS[number], 3)
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8))


def _item(processor: MediaProcessor, image: Any) -> Item:
    return processor.item(Source("a trial image", image), {}, keep_file=False)


def _joined(items: list[Item], nested: bool) -> dict[str, Array]:
    """Nothing, if the arrays do not fit together this way."""
    try:
        return join_items([[item.arrays for item in items]], nested)
    except (IndexError, ValueError):
        return {}


def _differing(found: Mapping[str, Array], expected: Mapping[str, Array]) -> list[str]:
    names = list(found.keys() ^ expected.keys())
    for name in found.keys() & expected.keys():
        ours, theirs = found[name], expected[name]
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE):
            names.append(name)
    return sorted(names)


def _check_names(arrays: Mapping[str, Array]) -> None:
    for name in arrays:
        if not is_media_name(name):
            raise CheckpointError(
                f"Its processor returns {name}, which tritok does not pass to a model. "
                "tritok does not support this family's images."
            )
