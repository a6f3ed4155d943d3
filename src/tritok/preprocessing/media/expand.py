"""Expands a prompt's media with the checkpoint's processor, which it first tries on a sample."""

import contextlib
import fcntl
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from tritok.checkpoint.modality import part_spellings
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract import media_tensor
from tritok.contract.backends import MEDIA_ADVICE
from tritok.contract.media_tensor import Array, is_media_name
from tritok.errors import CheckpointError, RequestError, one_line
from tritok.preprocessing.media import files
from tritok.preprocessing.media.parts import Source, check_given
from tritok.preprocessing.media.processor import Expanded, Item, MediaProcessor, Splicer, join_items
from tritok.settings import MIB, Settings
from tritok.support.work_budget import before_slow_work

# The parts of a user's message. A number is an image, by its place in `_HEIGHTS_AND_WIDTHS`.
_SEVERAL_IMAGES = ("Look:\n", 0, "\nand", 1, 2, "here")
_ONE_IMAGE = ("Look:\n", 1, "here")
# One is large enough to be cut into tiles.
_HEIGHTS_AND_WIDTHS = ((90, 400), (900, 420), (64, 64))
# Resizing images together or apart can change a pixel's last digits.
_TOLERANCE = 1e-5

__all__ = ["Expanded", "Items", "Media", "check_array_size"]

# gRPC carries 2 GiB, and the arrays are copied several times on their way.
_MOST_ARRAY_BYTES = 1024 * MIB

Items = Mapping[Source, Item]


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


@dataclass(frozen=True)
class _Loaded:
    processor: MediaProcessor
    form: OutputForm


class Media:
    """A multimodal checkpoint's media. Text alone never loads the processor, nor waits for it."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        assert checkpoint.modality
        self.modality = checkpoint.modality
        self._checkpoint, self._settings = checkpoint, settings
        token = checkpoint.tokenizer.token_id(self.modality.anchor)
        self.anchor = -1 if token is None else token
        self._backend = settings.backend_row
        self._splicer = Splicer(checkpoint.tokenizer, self.anchor, joins_text=not self.modality.processor)
        self._lock = threading.Lock()
        self._lock_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._loading = threading.Lock()

    @cached_property
    def _loaded(self) -> _Loaded | str:
        """The processor, or why it cannot be used."""
        modality = self.modality
        if not modality.anchor:
            return (
                "Neither its configs nor its chat template name a placeholder for images. "
                "Set image_token in tokenizer_config.json."
            )
        if self.anchor < 0:
            return (
                f"Its tokenizer has no {modality.anchor}. Serve it with the tokenizer that the model was trained with."
            )
        try:
            processor = MediaProcessor(self._checkpoint, modality, self._settings)
            return _Loaded(processor, check_processor(processor, self._splicer, self._checkpoint))
        except CheckpointError as error:
            return str(error)

    def refusal(self) -> str:
        """Loads and checks the processor. Says why this checkpoint's media is refused, or nothing if it is not."""
        with self._loading:
            loaded = self._loaded
        if isinstance(loaded, str):
            return f"This {self.modality.name} checkpoint can take only text. {loaded}"
        return ""

    def _ready(self) -> _Loaded:
        if refusal := self.refusal():
            raise RequestError(refusal, "unsupported")
        assert isinstance(self._loaded, _Loaded)
        return self._loaded

    @property
    def mark_names(self) -> list[str]:
        if self.refusal():
            return []
        return self._ready().form.mark_names

    def load(self, sources: Sequence[Source]) -> None:
        """Gets the files of one request. A slow URL holds no lock."""
        if not self._backend.takes_media:
            raise RequestError(
                f"{sources[0].where} is media, which the {self._backend.name} backend does not take. {MEDIA_ADVICE}",
                "unsupported",
            )
        check_given(sources, self.modality.kind)
        before_slow_work()
        files.load(sources, self._settings)

    def process(self, sources: Sequence[Source], options: Mapping[str, Any]) -> Items:
        items, size = {}, 0
        for source in sources:
            processor = self._ready().processor
            with self._one_at_a_time():
                item = items[source] = processor.item(source, options, self._backend.processes_media)
            check_array_size(size := size + sum(array.nbytes for array in item.arrays.values()))
        return items

    @contextlib.contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Keeps the items' memory from adding up, among threads and among forks. A killed fork lets go of a file."""
        with self._lock:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._lock_file, fcntl.LOCK_UN)

    def check_count(self, name: str, ids: Ids, items: int) -> None:
        if items:
            # A checkpoint whose media is refused may have no placeholder to count.
            self._ready()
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
        if len(items) > 1 and self._ready().form.one_image:
            raise RequestError(
                f"messages has {len(items)} images. tritok takes one on this {self.modality.name} checkpoint, since "
                "with more its prompt would differ from the processor's. Send one image in a conversation.",
                "unsupported",
            )
        return self._splicer.splice(ids, items)

    def arrays(self, prompts: Sequence[Sequence[Item]]) -> dict[str, Array]:
        """The pixels or features of a batch, laid out as the processor lays out its own."""
        if not any(prompts):
            return {}
        return join_items([[item.arrays for item in prompt] for prompt in prompts], self._ready().form.nested)

    def for_engine(self, ids: Ids, expanded: Expanded, options: Mapping[str, Any]) -> tuple[Ids, bytes]:
        """`input_ids` and `multimodal_data`."""
        if self._backend.processes_media:
            self._check_survives_decoding(ids)
            decoded = {str(n): item.arrays["file"] for n, item in enumerate(expanded.items)}
            rate = self._ready().processor.rate
            return ids, media_tensor.pack(decoded, kind=self.modality.kind, options=options, rate=rate)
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
