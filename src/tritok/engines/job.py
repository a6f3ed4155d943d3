"""The engine's tensors -> jobs, checked as strictly as NVIDIA's backend checks them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from tritok.checkpoint.adapters import unknown_adapter
from tritok.contract.fields import FIELDS, OPTIONS, field_for_input
from tritok.contract.tensors import OLD_NAMES, TOP_COUNT
from tritok.errors import RequestError
from tritok.settings import Settings

Array = npt.NDArray[Any]

_NEW_SPELLINGS = {old: new for new, old in OLD_NAMES.items()}
_ARRAYS = frozenset(
    (
        *("embedding_bias", "decoder_input_ids", "multimodal_data", "prompt_embedding_table"),
        *("prompt_table_extra_ids", "lora_weights", "lora_config"),
    )
)
_OPTION_CHECKS = {row.engine_name: row.check for row in OPTIONS}
_OPTION_CHECKS[TOP_COUNT.name] = FIELDS["top_logprobs"].check
_ASK_FOR_NOTHING = (("lora_name", ""), ("cache_salt", ""), (TOP_COUNT.name, 0))
_LIMITS = Settings()
# The options of NVIDIA's engine that shape the choice of each token. Every backend acts on these.
SAMPLING_OPTIONS = frozenset(
    (
        *("temperature", "runtime_top_k", "runtime_top_p", "seed", "min_tokens", "len_penalty"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "embedding_bias"),
    )
)


@dataclass
class Job:
    """One row of a request."""

    ids: npt.NDArray[np.int32]
    max_tokens: int
    # -1 for none.
    end_id: int
    pad_id: int
    streaming: bool
    exclude_input: bool
    stop_words: list[list[int]]
    bad_words: list[list[int]]
    beam_width: int
    # Separate sequences to generate; with beams, how many of them to return.
    sequences: int
    # Every other input that was given and is not off, under its newest name.
    options: dict[str, Any]

    @property
    def separate_sequences(self) -> int:
        """How many times the job ends with a last chunk. All beams come together, in one."""
        if self.beam_width > 1:
            return 1
        return self.sequences

    @property
    def greedy(self) -> bool:
        top_k, top_p = self.options.get("runtime_top_k", 0), self.options.get("runtime_top_p", 0)
        return bool(top_k == 1 or not (top_k or top_p))

    @property
    def min_tokens(self) -> int:
        return int(self.options.get("min_tokens", 0))

    @property
    def stop_ids(self) -> list[int]:
        """The stop words of one token."""
        return [word[0] for word in self.stop_words if len(word) == 1]

    def hits_stop_word(self, output: list[int]) -> bool:
        """Whether `output` ends with a stop word, after its first `min_tokens` tokens."""
        if len(output) <= self.min_tokens:
            return False
        return any(output[-len(word) :] == word for word in self._stop_words_by_last_id.get(output[-1], ()))

    @cached_property
    def _stop_words_by_last_id(self) -> dict[int, list[list[int]]]:
        """There may be hundreds, and the loop that every request shares looks at each step."""
        words: dict[int, list[list[int]]] = {}
        for word in filter(None, self.stop_words):
            words.setdefault(word[-1], []).append(word)
        return words


@dataclass
class Chunk:
    """New tokens of one sequence, or all tokens of every beam. No end id; a stop word stays in."""

    beams: list[list[int]]
    sequence: int = 0
    # Further outputs by name, such as `output_log_probs`, without their batch axis.
    extras: dict[str, Array] = field(default_factory=dict)


class Sink(Protocol):
    """Takes a job's results, from any thread. Each sequence ends with one `last` chunk, or the job fails.

    No method raises, so one request's trouble cannot end a backend's loop.
    """

    def send(self, chunk: Chunk, last: bool) -> None: ...
    def fail(self, error: Exception) -> None: ...
    def cancelled(self) -> bool: ...


@dataclass(frozen=True)
class Load:
    """A backend's current load: its requests and its KV cache."""

    # It rises for as long as the backend gets anywhere.
    steps: int = 0
    # Requests that it was given, and has not ended.
    open: int = 0
    running: int = 0
    waiting: int = 0
    # From 0 to 1.
    kv_cache_use: float = 0.0


@runtime_checkable
class Measured(Protocol):
    """A backend that knows its load."""

    def load(self) -> Load: ...


@runtime_checkable
class Queueing(Protocol):
    """A backend that runs a fixed number of requests at once, while the others wait."""

    most_running: int


@runtime_checkable
class Dependent(Protocol):
    """A backend whose engine is another server, and so may be down."""

    def check_ready(self) -> None:
        """Raises `NotReadyError` while the engine cannot serve. It does not block."""


@runtime_checkable
class Batching(Protocol):
    """A backend whose running jobs all get a token in one step. It calls `after_step` when it has sent those."""

    after_step: Callable[[], None]


class Runner(Protocol):
    """A backend that has started."""

    name: str
    vocab_size: int
    # Prompt plus reply; 0 for no limit.
    window: int
    encoder_decoder: bool
    # Names in `Job.options` that it acts on. A job with any other is refused.
    honours: frozenset[str]

    def submit(self, job: Job, sink: Sink) -> None:
        """Starts the job and returns. May raise `RequestError`."""

    def close(self) -> None: ...


def adapter_of(job: Job, known: Collection[str]) -> str:
    """The name of the adapter that the job asks for; empty for the base model."""
    name = str(job.options.get("lora_name", ""))
    if name and name not in known:
        raise unknown_adapter(name, known)
    return name


def read_jobs(tensors: Mapping[str, Array], backend: Runner, exclude_input: bool = False) -> list[Job]:
    ids = tensors.get("input_ids")
    if ids is None or ids.ndim != 2:
        raise RequestError("input_ids is missing, or its shape is not [batch, length].")
    return [_read_job(tensors, row, backend, exclude_input) for row in range(len(ids))]


def _read_job(tensors: Mapping[str, Array], row: int, backend: Runner, exclude_input: bool) -> Job:
    options = _options(tensors, row)
    ids, length = tensors["input_ids"][row], options.pop("input_lengths")
    # With one row, NVIDIA's backend takes the whole row as the prompt.
    if len(tensors["input_ids"]) > 1:
        if not 0 < length <= len(ids):
            raise RequestError(f"input_lengths is {length} for a row of {len(ids)} ids.")
        ids = ids[:length]
    if not len(ids):
        raise RequestError("input_ids is empty.")
    decoder_length = options.pop("decoder_input_lengths", None)
    if "decoder_input_ids" in options:
        options["decoder_input_ids"] = options["decoder_input_ids"][:decoder_length]
        # NVIDIA's ensemble always sends one placeholder id.
        if not backend.encoder_decoder and len(options["decoder_input_ids"]) == 1:
            del options["decoder_input_ids"]
    if "exclude_input_in_output" in tensors:
        exclude_input = options.pop("exclude_input_in_output", False)

    beam_width = options.pop("beam_width", 1)
    job = Job(
        ids=ids.copy(),
        max_tokens=options.pop("request_output_len"),
        end_id=options.pop("end_id", -1),
        pad_id=options.pop("pad_id", -1),
        streaming=options.pop("streaming", False),
        exclude_input=exclude_input,
        stop_words=_words("stop_words_list", tensors, row),
        bad_words=_words("bad_words_list", tensors, row),
        beam_width=beam_width,
        sequences=options.pop("num_return_sequences", beam_width),
        options=options,
    )
    _check(job, backend)
    return job


def _options(tensors: Mapping[str, Array], row: int) -> dict[str, Any]:
    """One row of every input but the ids and the word lists. Switches that are off and empty arrays are left out."""
    options: dict[str, Any] = {}
    for spelling, tensor in tensors.items():
        name = _NEW_SPELLINGS.get(spelling, spelling)
        if name in ("input_ids", "stop_words_list", "bad_words_list"):
            continue
        if name in _ARRAYS:
            if tensor[row].size:
                options[name] = tensor[row]
            continue
        value = tensor.item(row)
        if isinstance(value, bytes):
            value = value.decode()
        if name in _OPTION_CHECKS:
            _OPTION_CHECKS[name](name, value, _LIMITS)
        if value is not False and (name, value) not in _ASK_FOR_NOTHING:
            options[name] = value
    return options


def _check(job: Job, backend: Runner) -> None:
    if unknown := job.options.keys() - backend.honours:
        name = min(unknown)
        raise RequestError(
            f"The {backend.name} backend cannot honour {name}. Leave it out.", fields=field_for_input(name)
        )
    size = backend.vocab_size
    _check_ids("input_ids", [int(job.ids.min()), int(job.ids.max())], size)
    _check_ids("bad_words_list", [token for word in job.bad_words for token in word], size)
    if job.end_id != -1:
        _check_ids("end_id", [job.end_id], size)
    if "embedding_bias" in job.options and len(job.options["embedding_bias"]) != size:
        raise RequestError(
            f"embedding_bias has {len(job.options['embedding_bias'])} values for a vocabulary of {size}."
        )
    if job.max_tokens < 1:
        raise RequestError(f"request_output_len is {job.max_tokens}, but must be at least 1.")
    if job.sequences > job.beam_width > 1:
        raise RequestError(f"num_return_sequences is {job.sequences}, over beam_width {job.beam_width}.")
    if backend.window:
        _fit_window(job, backend)


def _check_ids(name: str, ids: list[int], size: int) -> None:
    for token in ids:
        if not 0 <= token < size:
            raise RequestError(f"{name} has the id {token}, outside the vocabulary of {size}.")


def _fit_window(job: Job, backend: Runner) -> None:
    """An encoder-decoder's reply shares the window only with its start token."""
    longest, room = backend.window - 1, backend.window - len(job.ids)
    if backend.encoder_decoder:
        longest, room = backend.window, backend.window - 1
    if len(job.ids) > longest:
        raise RequestError(f"Prompt length ({len(job.ids)}) exceeds maximum input length ({longest}).")
    job.max_tokens = min(job.max_tokens, room)


def _words(name: str, tensors: Mapping[str, Array], row: int) -> list[list[int]]:
    """Row 0 is all words' ids, joined. Row 1 is where each word ends, then -1."""
    if name not in tensors:
        return []
    ids, ends = tensors[name][row].tolist()
    count = ends.index(-1) if -1 in ends else len(ends)
    starts = [0, *ends[:count]]
    if any(end != -1 for end in ends[count:]) or any(
        not a < b <= len(ids) for a, b in zip(starts, ends[:count], strict=False)
    ):
        raise RequestError(f"{name} has the offsets {ends[:20]}. They must rise up to {len(ids)}, then be -1.")
    return [ids[start:end] for start, end in zip(starts, ends[:count], strict=False)]
