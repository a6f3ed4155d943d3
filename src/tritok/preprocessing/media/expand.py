"""Ids with one anchor for each item -> the ids and arrays that the model takes."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from tritok import media_tensor
from tritok.backends import MEDIA_ADVICE
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.errors import RequestError
from tritok.media_tensor import Array
from tritok.preprocessing.media import files
from tritok.preprocessing.media.arrays import join
from tritok.preprocessing.media.parts import Source, check_given
from tritok.preprocessing.media.processor import Item, MediaProcessor
from tritok.settings import MIB, Settings

# gRPC carries 2 GiB, and the arrays are copied several times on their way.
_MOST_ARRAY_BYTES = 1024 * MIB

Items = Mapping[Source, Item]


@dataclass(frozen=True)
class Expanded:
    ids: Ids
    # For each id before expansion: whether it was an anchor, and how many of `ids` it became.
    anchors: Array
    widths: Array
    # Arrays with a value for each of `ids`, such as `mm_token_type_ids`.
    marks: dict[str, Array]
    items: list[Item]


class Media:
    """A multimodal checkpoint's media. Text alone never loads the processor, nor waits for it."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        assert checkpoint.modality
        self.modality = checkpoint.modality
        self._checkpoint, self._settings = checkpoint, settings
        token = checkpoint.tokenizer.token_id(self.modality.anchor)
        self.anchor = -1 if token is None else token
        self._backend = settings.backend_row
        # One item at a time, so that their memory does not add up.
        self._lock = threading.Lock()

    @cached_property
    def _processor(self) -> MediaProcessor:
        return MediaProcessor(self._checkpoint.folder, self.modality, self._settings)

    @cached_property
    def mark_names(self) -> list[str]:
        with self._lock:
            return self._processor.mark_names()

    def load(self, sources: Sequence[Source]) -> None:
        """Gets the files of one request. A slow URL holds no lock."""
        if not self._backend.takes_media:
            raise RequestError(
                f"{sources[0].where} is media, which the {self._backend.name} backend does not take. {MEDIA_ADVICE}",
                "unsupported",
            )
        if self.anchor < 0:
            raise RequestError(
                f"This checkpoint's tokenizer has no {self.modality.anchor}, so it cannot take media. "
                "Serve it with the tokenizer that the model was trained with.",
                "unsupported",
            )
        check_given(sources, self.modality.kind)
        files.load(sources, self._settings)

    def process(self, sources: Sequence[Source], options: Mapping[str, Any]) -> Items:
        items, size = {}, 0
        for source in sources:
            with self._lock:
                item = items[source] = self._processor.item(source, self.anchor, options, self._backend.processes_media)
            check_array_size(size := size + sum(array.nbytes for array in item.arrays.values()))
        return items

    def check_count(self, name: str, ids: Ids, items: int) -> None:
        if (anchors := int(np.count_nonzero(ids == self.anchor))) != items:
            modality = self.modality
            fix = (
                f"Send each {modality.kind} as a part of messages, and write no placeholder by hand."
                if anchors > items
                else "The chat template leaves some out; move them to a user message, or use another --chat-template."
            )
            raise RequestError(
                f"The prompt in {name} has {anchors} {modality.anchor} placeholder(s) and {items} "
                f"{modality.kind} item(s), which must agree. {fix}"
            )

    def expand(self, ids: Ids, items: list[Item]) -> Expanded:
        anchors = ids == self.anchor
        widths = np.ones(len(ids), dtype=np.int64)
        widths[anchors] = [len(item.ids) for item in items]
        expanded = np.repeat(ids, widths)
        marks: dict[str, Array] = {}
        for end, item in zip(np.cumsum(widths)[anchors], items, strict=True):
            start = end - len(item.ids)
            expanded[start:end] = item.ids
            for name, values in item.marks.items():
                marks.setdefault(name, np.zeros(len(expanded) + 2, dtype=np.int64))[start : end + 2] |= values
        return Expanded(expanded, anchors, widths, {name: values[1:-1] for name, values in marks.items()}, items)

    def arrays(self, prompts: Sequence[Sequence[Item]]) -> dict[str, Array]:
        """The pixels or features of a batch, laid out as the processor lays out its own."""
        items = [item for prompt in prompts for item in prompt]
        arrays = {}
        for name, first in items[0].arrays.items() if items else ():
            if self.modality.nested:
                rows = [[item.arrays[name] for item in prompt] or [first[:, :0]] for prompt in prompts]
                arrays[name] = join([join(row, axis=1) for row in rows])
            else:
                arrays[name] = join([item.arrays[name] for item in items])
        return arrays

    def for_engine(self, ids: Ids, expanded: Expanded, options: Mapping[str, Any]) -> tuple[Ids, bytes]:
        """`input_ids` and `multimodal_data`."""
        if self._backend.processes_media:
            self._check_survives_decoding(ids)
            decoded = {str(n): item.arrays["file"] for n, item in enumerate(expanded.items)}
            return ids, media_tensor.pack(decoded, kind=self.modality.kind, options=options, rate=self._processor.rate)
        marks = dict(expanded.marks)
        if self.modality.marks_answer:
            marks["token_type_ids"] = np.zeros(len(expanded.ids), dtype=np.int64)
        rows = {name: values[None] for name, values in marks.items()}
        return expanded.ids, media_tensor.pack(self.arrays([expanded.items]) | rows)

    def _check_survives_decoding(self, ids: Ids) -> None:
        """TensorRT-LLM turns a prompt with media back into text, where a user's control string would come alive."""
        tokenizer, tokens = self._checkpoint.tokenizer, ids.tolist()
        control = {token.id for token in tokenizer.added.values() if token.is_control}
        if match := tokenizer.control.search(" ".join(map(tokenizer.decode, _runs_without(tokens, control)))):
            raise RequestError(
                f"messages has the control string {match[0]} in its text. Beside media, the {self._backend.name} "
                "backend cannot keep that as text. Remove it.",
                "unsupported",
            )


def _runs_without(tokens: list[int], dividers: set[int]) -> list[list[int]]:
    return [list(run) for divides, run in groupby(tokens, dividers.__contains__) if not divides]


def check_array_size(size: int) -> None:
    if size > _MOST_ARRAY_BYTES:
        raise RequestError(
            f"The request's media makes at least {size} bytes of arrays, over the limit of {_MOST_ARRAY_BYTES}. "
            "Send fewer or smaller items, or fewer prompts.",
            "limit",
        )
