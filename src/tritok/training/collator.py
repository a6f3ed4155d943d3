"""Conversations -> a padded batch for a transformers model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from tritok.checkpoint.model import Checkpoint
from tritok.contract.backends import TRANSFORMERS
from tritok.contract.media_tensor import Array
from tritok.errors import RequestError, TritokError, show
from tritok.preprocessing.media.parts import KINDS, read_part
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request, check_values
from tritok.preprocessing.validate import with_defaults
from tritok.processor import Processor
from tritok.repository.flags import FLAG_NAMES, settings_from_flags
from tritok.settings import Settings
from tritok.training.examples import IGNORED, Example, for_evaluation, for_training

_MODES = {"train": False, "eval": True, "evaluation": True}
_REQUEST_FIELDS = ("tools", "chat_template_kwargs", "mm_processor_kwargs")
# Where data sets keep the media of parts that hold none.
_COLUMNS = {"image": ("images", "image"), "audio": ("audios", "audio")}


@dataclass(frozen=True)
class Collator:
    """Makes batches with the code that the server makes prompts with. Build one with `from_pretrained`."""

    settings: Settings
    mode: str = "train"
    return_tensors: str = "pt"
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncate: bool = False
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        mode: str = "train",
        return_tensors: str = "pt",
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        max_length: int | None = None,
        truncate: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Collator:
        """`model` is a folder or a Hugging Face id. `settings` are the server's flags, such as `chat_template`.

        In `mode="train"`, a batch has `labels`. In `mode="eval"`, it ends with the generation prompt, and has
        `answer_ids`, `answer_mask` and each example's other fields.

        >>> collator = Collator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", return_tensors="np")
        >>> chat = [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The Nile."}]
        >>> labels = collator([{"messages": chat}])["labels"]
        >>> labels[labels != -100].tolist()  # The answer and the end of its turn.
        [504, 16642, 30, 2]
        """
        if unknown := settings.keys() - FLAG_NAMES:
            raise TritokError(
                f"{min(unknown)} is no argument of Collator.from_pretrained. It takes mode, return_tensors, "
                "padding_side, pad_to_multiple_of, max_length, truncate, chat_template_kwargs, mm_processor_kwargs, "
                "and the flags of `tritok serve`."
            )
        # A batch is for a transformers model, whatever backend will serve it.
        settings.update(model=model, backend=TRANSFORMERS.name)
        if max_length is not None:
            settings["max_input_tokens"] = max_length
        given = {"chat_template_kwargs": chat_template_kwargs, "mm_processor_kwargs": mm_processor_kwargs}
        collator = cls(
            settings_from_flags(settings),
            mode,
            return_tensors,
            padding_side,
            pad_to_multiple_of,
            truncate,
            {name: dict(value) for name, value in given.items() if value},
        )
        collator._preprocessor.encoder.require_chat()
        return collator

    def __post_init__(self) -> None:
        _choose("mode", self.mode, _MODES)
        _choose("return_tensors", self.return_tensors, ("pt", "np"))
        _choose("padding_side", self.padding_side, ("left", "right", None))
        if self.pad_to_multiple_of is not None and self.pad_to_multiple_of < 1:
            raise TritokError(f"pad_to_multiple_of is {self.pad_to_multiple_of}; use a positive number.")

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return Processor(self.settings).preprocessor

    def __getstate__(self) -> dict[str, Any]:
        """A data loader's worker loads the checkpoint for itself."""
        return {spec.name: getattr(self, spec.name) for spec in fields(self)}

    def __call__(
        self, examples: Iterable[Mapping[str, Any]], *, mode: str | None = None, return_tensors: str | None = None
    ) -> dict[str, Any]:
        """Each example has `messages`, and may have `tools`, `chat_template_kwargs` and `mm_processor_kwargs`."""
        evaluating = _MODES[_choose("mode", mode or self.mode, _MODES)]
        as_torch = _choose("return_tensors", return_tensors or self.return_tensors, ("pt", "np")) == "pt"
        given = [] if isinstance(examples, Mapping) else list(examples)
        if not given:
            raise RequestError('The collator takes a list of one or more examples, each like {"messages": [...]}.')
        rows = []
        for n, example in enumerate(given):
            try:
                rows.append(
                    (for_evaluation if evaluating else for_training)(self._preprocessor, self._request(example))
                )
            except RequestError as error:
                raise RequestError(f"Example {n}: {error}", error.cause) from None
        batch: dict[str, Any] = self._arrays(rows, evaluating)
        if as_torch:
            import torch

            # Losses and `generate` index with int64.
            wide = {name: batch[name].astype(np.int64) for name in ("input_ids", "answer_ids") if name in batch}
            batch = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in (batch | wide).items()}
        if evaluating:
            for name in dict.fromkeys(name for example in given for name in example if name != "messages"):
                if name in batch:
                    raise RequestError(f"The examples' field {name} would replace the batch's own. Rename it.")
                batch[name] = [example.get(name) for example in given]
        return batch

    def _request(self, example: Any) -> Request:
        messages = example.get("messages") if isinstance(example, Mapping) else None
        settings = self._preprocessor.settings
        if isinstance(messages, str):
            messages = check_values({"messages": messages}, settings).get("messages")
        else:
            messages = _copied(messages, nulls=False)
        if not isinstance(messages, (list, tuple)) or not messages:
            raise RequestError(
                f"{show(example)} has no list of messages. With transformers.Trainer, set remove_unused_columns=False."
            )
        values = check_values({name: _copied(example.get(name), nulls=False) for name in _REQUEST_FIELDS}, settings)
        values.update(messages=_with_columns(messages, example), truncate=self.truncate)
        values = with_defaults(values, _copied(self.defaults))
        return self._preprocessor.validator.complete(values, unchecked=["messages"])

    def _arrays(self, rows: Sequence[Example], evaluating: bool) -> dict[str, Array]:
        media, pad = self._preprocessor.encoder.media, _pad_id(self._preprocessor.checkpoint)
        usual = "left" if evaluating or (media and media.modality.pads_left) else "right"
        left, step = (self.padding_side or usual) == "left", self.pad_to_multiple_of or 1

        def padded(values: Iterable[Array], fill: int = 0) -> Array:
            return _pad(list(values), fill, left, step)

        batch = {
            "input_ids": padded((row.ids for row in rows), pad).astype(np.int32),
            "attention_mask": padded(np.ones_like(row.ids) for row in rows),
        }
        if media:
            for name in media.mark_names:
                batch[name] = padded(row.expanded.marks[name] if row.expanded else 0 * row.ids for row in rows)
            if media.modality.marks_answer:
                batch["token_type_ids"] = padded(0 * row.ids if evaluating else row.target != IGNORED for row in rows)
            batch |= media.arrays([row.expanded.items if row.expanded else [] for row in rows])
        if evaluating:
            batch["answer_ids"] = _pad([row.target for row in rows], pad).astype(np.int32)
            batch["answer_mask"] = _pad([np.ones_like(row.target) for row in rows], 0)
        else:
            batch["labels"] = padded((row.target for row in rows), IGNORED)
        return batch


def _pad_id(checkpoint: Checkpoint) -> int:
    """A multimodal model's is its processor's, which may not be the one that an engine is given."""
    choices = []
    if checkpoint.modality:
        named = checkpoint.folder.named_tokens("pad_token")
        choices = [checkpoint.modality.pad_id, *(checkpoint.tokenizer.token_id(text) for text, _ in named)]
    return next((token for token in choices if token is not None), checkpoint.ids.pad.value)


def _choose(name: str, value: Any, choices: Iterable[Any]) -> Any:
    if value not in list(choices):
        raise TritokError(f"{name} is {show(value)}; use one of {', '.join(map(repr, choices))}.")
    return value


def _pad(rows: Sequence[Array], fill: int, left: bool = False, step: int = 1) -> Array:
    width = -(-max(map(len, rows)) // step) * step
    batch = np.full((len(rows), width), fill, dtype=np.int64)
    for line, row in zip(batch, rows, strict=True):
        line[slice(width - len(row), width) if left else slice(len(row))] = row
    return batch


def _copied(value: Any, nulls: bool = True) -> Any:
    """Returns new lists and dicts around the same texts and images, so that nothing changes the caller's data set.

    Arrow gives every object in a column the keys of all the others, as null. `nulls=False` leaves those out.
    """
    if isinstance(value, Mapping):
        return {key: _copied(item, nulls) for key, item in value.items() if nulls or item is not None}
    if isinstance(value, (list, tuple)) and not (value and isinstance(value[0], (int, float))):
        return [_copied(item, nulls) for item in value]
    return value


def _with_columns(messages: Sequence[Any], example: Mapping[str, Any]) -> list[Any]:
    """Gives each part such as `{"type": "image"}` the next item of the example's `images`."""
    messages = _copied(messages)
    contents = [m["content"] for m in messages if isinstance(m, dict) and isinstance(m.get("content"), list)]
    for kind, names in _COLUMNS.items():
        parts = [
            p for content in contents for p in content if isinstance(p, dict) and KINDS.get(str(p.get("type"))) == kind
        ]
        empty = [part for part in parts if read_part("", part, kind)["source"].value is None]
        name = next((name for name in names if example.get(name) is not None), None)
        # Beside parts that hold their own media, or in the singular beside none, it is one more field of the caller's.
        if name and (empty or (not parts and name == names[0])):
            items = example[name] if isinstance(example[name], (list, tuple)) else [example[name]]
            if len(items) != len(empty):
                raise RequestError(
                    f"messages has {len(empty)} {kind} placeholder(s) and {name} has {len(items)} item(s), which must "
                    f'agree. Write {{"type": "{kind}"}} once for each.'
                )
            for part, item in zip(empty, items, strict=True):
                part[kind] = item
    return list(messages)
