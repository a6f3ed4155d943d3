"""Replies with the prompt's own ids, one a step. For trying a tokenizer without weights, and for load tests."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from tritok.checkpoint.model import Checkpoint
from tritok.contract.backends import ECHO
from tritok.contract.fields import OPTIONS, Role
from tritok.contract.tensors import SCORE_PROMPT, TOP_COUNT
from tritok.engines.job import SAMPLING_OPTIONS, Chunk, Job, Sink
from tritok.repository.engine import read_engine
from tritok.settings import Settings


class EchoBackend:
    name = ECHO.name
    window = 0
    encoder_decoder = False
    # Each next token is certain, so sampling has nothing to change. A checkpoint's defaults must not be refused.
    honours = SAMPLING_OPTIONS.union(
        [row.engine_name for row in OPTIONS if row.role is Role.SAMPLING],
        ["return_log_probs", "multimodal_data", "lora_name", "cache_salt"],
        [TOP_COUNT.name, SCORE_PROMPT.name],
    )

    def __init__(self, vocab_size: int, step_seconds: float = 0.0, openers: Collection[int] = ()) -> None:
        """`openers` are stop ids that may also open a prompt. As its first token, they do not end the reply."""
        self._openers = openers
        self.vocab_size = vocab_size
        self._step_seconds = step_seconds
        self.after_step: Callable[[], None] = lambda: None
        self._arrivals: queue.SimpleQueue[tuple[Iterator[bool], Sink] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="echo", daemon=True)
        self._thread.start()

    def submit(self, job: Job, sink: Sink) -> None:
        for sequence in range(job.separate_sequences):
            self._arrivals.put((_steps(job, sink, sequence, bool(self._step_seconds), self._openers), sink))

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        """In-flight batching: each round gives every running sequence one step."""
        running: list[tuple[Iterator[bool], Sink]] = []
        due = 0.0
        while True:
            while not running or not self._arrivals.empty():
                arrival = self._arrivals.get()
                if arrival is None:
                    return
                if not running:
                    due = time.monotonic()
                running.append(arrival)
            if self._step_seconds:
                # As on a GPU, a step takes its time while the tokens of the one before are sent.
                due = max(due + self._step_seconds, time.monotonic())
                time.sleep(max(due - time.monotonic(), 0))
            running = [entry for entry in running if _advance(*entry)]
            self.after_step()


def start(settings: Settings) -> EchoBackend:
    checkpoint = Checkpoint.load(settings)
    vocab_size = max(checkpoint.vocab_size, checkpoint.tokenizer.size)
    if settings.engine:
        vocab_size = read_engine(Path(settings.engine)).vocab_size
    return EchoBackend(vocab_size, settings.echo_step_ms / 1000, checkpoint.stop_ids)


def _advance(steps: Iterator[bool], sink: Sink) -> bool:
    try:
        return next(steps, False)
    except Exception as error:
        sink.fail(error)
        return False


def _steps(job: Job, sink: Sink, sequence: int, paced: bool, openers: Collection[int]) -> Iterator[bool]:
    # A prompt that is shorter than `min_tokens` is repeated.
    source = itertools.cycle(job.ids[: job.max_tokens].tolist())
    length = min(max(len(job.ids), job.min_tokens), job.max_tokens)
    output: list[int] = []
    sent = 0
    for token in source:
        if (token == job.end_id and len(output) >= job.min_tokens) or sink.cancelled():
            break
        output.append(token)
        only_opens = len(output) == 1 and token in openers
        if len(output) == length or (job.hits_stop_word(output) and not only_opens):
            break
        if job.streaming:
            sink.send(_chunk(job, output[sent:], sequence), last=False)
            # Beams come whole each time.
            if job.beam_width == 1:
                sent = len(output)
        if job.streaming or paced:
            yield True
    sink.send(_chunk(job, output[sent:], sequence), last=True)


def _chunk(job: Job, ids: list[int], sequence: int) -> Chunk:
    beams = job.sequences // job.separate_sequences
    chunk = Chunk([ids] * beams, sequence)
    if "return_log_probs" in job.options:
        chunk.extras["output_log_probs"] = np.zeros((beams, len(ids)), dtype=np.float32)
        chunk.extras["cum_log_probs"] = np.zeros(beams, dtype=np.float32)
    scored = {"": ids}
    if SCORE_PROMPT.name in job.options:
        scored["prompt_"] = job.ids[1:].tolist()
        chunk.extras["prompt_log_probs"] = np.zeros(len(job.ids) - 1, dtype=np.float32)
    if TOP_COUNT.name in job.options:
        for prefix, tokens in scored.items():
            chunk.extras[f"{prefix}top_log_prob_ids"] = np.array(tokens, dtype=np.int32).reshape(-1, 1)
            chunk.extras[f"{prefix}top_log_probs"] = np.zeros((len(tokens), 1), dtype=np.float32)
    return chunk
