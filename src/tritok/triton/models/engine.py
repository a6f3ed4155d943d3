"""`tensorrt_llm` as a Python model: NVIDIA's tensor contract around one of tritok's backends."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tritok.contract.messages import CheckHealth, OpenFeed, Question, UseFeed, question_in
from tritok.engines import start_backend
from tritok.engines.job import Batching, Chunk, Dependent, Job, Load, Measured, Queueing, Runner, read_jobs
from tritok.errors import SHUTTING_DOWN, EngineError, RequestError, one_line
from tritok.serving import tensors
from tritok.serving.metrics import Series
from tritok.serving.tensors import Array
from tritok.support.memory import keep_large_blocks
from tritok.support.parsing import parse_boolean
from tritok.triton.models import common
from tritok.triton.models.common import Publisher
from tritok.triton.models.feeds import FeedPlace, FeedSenders
from tritok.triton.models.responses import Responder

# Asking Triton whether a request was cancelled is a round trip between processes. A front end that uses a feed sends
# `stop`, so asking only notices its death.
_POLL_SECONDS, _POLL_SECONDS_IN_A_FEED = 0.01, 1.0
# On a stream, which carries no code, this tells the engine's direct clients a refusal from a failure.
_REFUSAL_PREFIX = "invalid request: "


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            keep_large_blocks()
            self._backend = start_backend(model.settings)
            self._decoupled = model.decoupled
            self._exclude_input = bool(parse_boolean(model.parameters.get("exclude_input_in_output", "")))
            self._running: set[_Exchange] = set()
            self._publisher = Publisher(model.name, _LoadChanges(self._backend, self._running).take)
            self._feeds: FeedSenders | None = None
            if isinstance(self._backend, Batching) and model.decoupled:
                self._feeds = FeedSenders()
                self._backend.after_step = self._feeds.flush

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            exchange = _Exchange(request, self._decoupled, self._running)
            try:
                inputs = common.inputs_of(request)
                question = question_in(common.parameters_of(request))
                if self._feeds and isinstance(question, OpenFeed):
                    self._feeds.open(question.name, exchange.responder)
                elif isinstance(question, CheckHealth):
                    if isinstance(self._backend, Dependent):
                        self._backend.check_ready()
                    exchange.acknowledge()
                elif "stop" in inputs and inputs["stop"].any():
                    self._stop(exchange)
                else:
                    self._start(exchange, inputs, question)
            except Exception as error:
                exchange.fail(error)

    def finalize(self) -> None:
        for exchange in list(self._running):
            exchange.fail(EngineError(SHUTTING_DOWN))
        if self._feeds:
            self._feeds.close()
        self._publisher.close()
        self._backend.close()

    def _stop(self, exchange: _Exchange) -> None:
        """Stops the running request that has this one's id."""
        if not exchange.id:
            raise RequestError("stop needs the id of the request to stop.")
        for other in list(self._running):
            if other.id == exchange.id:
                other.stopped.set()
        exchange.acknowledge()

    def _start(self, exchange: _Exchange, inputs: dict[str, Array], question: Question | None) -> None:
        jobs = read_jobs(inputs, self._backend, self._exclude_input)
        if not self._decoupled and any(job.streaming for job in jobs):
            raise RequestError("Streaming is only supported if model is deployed using decoupled mode.")
        exchange.expect(jobs)
        if self._feeds and isinstance(question, UseFeed) and (place := self._feeds.find(question)):
            exchange.take_place(place)
        for row, job in enumerate(jobs):
            self._backend.submit(job, _RowSink(exchange, row))


class _LoadChanges:
    def __init__(self, backend: Runner, running: Collection[_Exchange]) -> None:
        self._measured = backend if isinstance(backend, Measured) else None
        self._running = running
        self._most_running = backend.most_running if isinstance(backend, Queueing) else 0
        self._published: Load | None = None

    def take(self) -> dict[Series, float]:
        count = len(self._running)
        running = min(count, self._most_running or count)
        earlier, load = self._published, Load(open=count, running=running, waiting=count - running)
        if self._measured:
            load = self._measured.load()
        if load == earlier:
            return {}
        self._published = load
        changes = {Series("engine_kv_cache_use"): load.kv_cache_use}
        if self._measured:
            changes[Series("engine_steps_total")] = load.steps - (earlier or Load()).steps
        for state, count in (("open", load.open), ("running", load.running), ("waiting", load.waiting)):
            changes[Series("engine_requests", label="state", label_value=state)] = count
        return changes


class _Exchange:
    """One request's responses, from any thread. Decoupled, each chunk is one; otherwise all rows make one batch."""

    def __init__(self, request: Any, decoupled: bool, running: set[_Exchange]) -> None:
        self.id: str = request.request_id()
        # It is set without the lock, which a poll holds for a whole round trip. Nothing ever clears it.
        self.stopped = threading.Event()
        self.responder = Responder(request, _REFUSAL_PREFIX)
        self._decoupled = decoupled
        self._running = running
        self._lock = threading.Lock()
        self._polled_at = time.monotonic()
        self._jobs: list[Job] = []
        self._unfinished = 0
        # Where the model is not decoupled: each row's outputs, by sequence, until all have finished.
        self._finished: list[dict[int, dict[str, Array]]] = []
        self._place: FeedPlace | None = None
        # Ids that have gone into the feed, and into none of the request's own responses yet.
        self._held: list[int] = []

    def take_place(self, place: FeedPlace) -> None:
        """Call it before the jobs start."""
        [job, *others] = self._jobs
        if job.streaming and job.sequences == 1 and job.beam_width == 1 and not others:
            self._place = place
            place.feed.count_user(1)

    def expect(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._finished = [{} for _ in jobs]
        self._unfinished = sum(job.separate_sequences for job in jobs)
        self._running.add(self)

    def send(self, row: int, chunk: Chunk, last: bool) -> None:
        with self._lock:
            if last:
                self._unfinished -= 1
            try:
                is_fed = self._place and not last and self._place.add(chunk.beams[0], len(self._held))
                if is_fed and not chunk.extras:
                    self._held += chunk.beams[0]
                elif self._decoupled:
                    self._send_chunk(row, chunk)
                else:
                    self._keep_chunk(row, chunk)
            except Exception as error:
                self.responder.fail(error)
            self._leave_if_ended()

    def acknowledge(self) -> None:
        self.responder.finish({})

    def fail(self, error: Exception) -> None:
        if not isinstance(error, (RequestError, EngineError)):
            common.log.error("Generation failed: %s", type(error).__name__, exc_info=error)
            error = EngineError(f"{type(error).__name__}: {one_line(str(error), 300)}")
        with self._lock:
            if self._held:
                self._send_chunk(0, Chunk([[]]))
            self.responder.fail(error)
            self._leave_if_ended()

    def cancelled(self) -> bool:
        interval = _POLL_SECONDS_IN_A_FEED if self._place else _POLL_SECONDS
        if not self.stopped.is_set() and time.monotonic() - self._polled_at > interval:
            with self._lock:
                self._polled_at = time.monotonic()
                if self.responder.client_left():
                    self.stopped.set()
        return self.stopped.is_set()

    def _send_chunk(self, row: int, chunk: Chunk) -> None:
        job = self._jobs[row]
        if self._held:
            chunk = replace(chunk, beams=[self._held + chunk.beams[0]])
            self._held = []
        outputs = _outputs_of(job, chunk)
        if len(self._jobs) > 1:
            outputs["batch_index"] = np.array([row], dtype=np.int32)
        if job.separate_sequences > 1:
            outputs["sequence_index"] = np.array([chunk.sequence], dtype=np.int32)
        batch = {name: array[None] for name, array in outputs.items()}
        if self._unfinished:
            self.responder.send(batch)
        else:
            self.responder.finish(batch)

    def _keep_chunk(self, row: int, chunk: Chunk) -> None:
        self._finished[row][chunk.sequence] = _outputs_of(self._jobs[row], chunk)
        if not self._unfinished:
            rows = [[sequences[number] for number in sorted(sequences)] for sequences in self._finished]
            self.responder.finish(tensors.join_outputs(rows))

    def _leave_if_ended(self) -> None:
        if self.responder.ended:
            self.stopped.set()
            self._running.discard(self)
            if self._place:
                self._place.feed.count_user(-1)
                self._place = None


def _outputs_of(job: Job, chunk: Chunk) -> dict[str, Array]:
    """A chunk's tensors, without their batch axis."""
    prompt = []
    if not job.streaming and not job.exclude_input:
        prompt = job.ids.tolist()
    width = max(map(len, chunk.beams))
    ids = np.array([prompt + beam + [-1] * (width - len(beam)) for beam in chunk.beams], dtype=np.int32)
    lengths = np.array([len(prompt) + len(beam) for beam in chunk.beams], dtype=np.int32)
    return {"output_ids": ids, "sequence_length": lengths, **chunk.extras}


class _RowSink:
    def __init__(self, exchange: _Exchange, row: int) -> None:
        self._exchange, self._row = exchange, row

    def send(self, chunk: Chunk, last: bool) -> None:
        self._exchange.send(self._row, chunk, last)

    def fail(self, error: Exception) -> None:
        self._exchange.fail(error)

    def cancelled(self) -> bool:
        return self._exchange.cancelled()
