"""`tensorrt_llm` as a Python model: NVIDIA's tensor contract around one of tritok's backends."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tritok.engines.backends import start_backend
from tritok.engines.job import Chunk, Job, read_jobs
from tritok.errors import REFUSAL, EngineError, RequestError, one_line
from tritok.triton import tensors
from tritok.triton.models import common
from tritok.triton.tensors import Array

# Asking Triton whether a request was cancelled is a round trip between processes.
_POLL_SECONDS = 0.01


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._backend = start_backend(model.settings)
            self._decoupled = model.decoupled
            self._exclude_input = model.parameters.get("exclude_input_in_output", "").lower() == "true"
            self._running: set[_Exchange] = set()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            exchange = _Exchange(request, self._decoupled, self._running)
            try:
                self._start(exchange, common.inputs_of(request))
            except Exception as error:
                exchange.fail(error)

    def finalize(self) -> None:
        for exchange in list(self._running):
            exchange.fail(EngineError("The server is shutting down."))
        self._backend.close()

    def _start(self, exchange: _Exchange, inputs: dict[str, Array]) -> None:
        if "stop" in inputs and inputs["stop"].any():
            if not exchange.id:
                raise RequestError("stop needs the id of the request to stop.")
            for other in list(self._running):
                other.stopped = other.stopped or other.id == exchange.id
            return exchange.close(common.response({}))
        jobs = read_jobs(inputs, self._backend, self._exclude_input)
        if not self._decoupled and any(job.streaming for job in jobs):
            raise RequestError("Streaming is only supported if model is deployed using decoupled mode.")
        exchange.expect(jobs)
        for row, job in enumerate(jobs):
            self._backend.submit(job, _RowSink(exchange, row))
        return None


class _Exchange:
    """One request's responses. Decoupled, each chunk is one; otherwise all rows make one batch."""

    def __init__(self, request: Any, decoupled: bool, running: set[_Exchange]) -> None:
        self.id: str = request.request_id()
        self.stopped = False
        self._sender = request.get_response_sender()
        self._decoupled = decoupled
        self._running = running
        self._lock = threading.Lock()
        self._closed = False
        self._polled = time.monotonic()
        self._jobs: list[Job] = []
        self._open = 0
        self._kept: list[dict[int, dict[str, Array]]] = []

    def expect(self, jobs: list[Job]) -> None:
        self._jobs, self._kept = jobs, [{} for _ in jobs]
        self._open = sum(job.sequences if job.beam_width == 1 else 1 for job in jobs)
        self._running.add(self)

    def send(self, row: int, chunk: Chunk, last: bool) -> None:
        job = self._jobs[row]
        prompt = [] if job.streaming or job.exclude_input else job.ids.tolist()
        width = max(map(len, chunk.beams))
        ids = np.array([prompt + beam + [-1] * (width - len(beam)) for beam in chunk.beams], dtype=np.int32)
        lengths = np.array([len(prompt) + len(beam) for beam in chunk.beams], dtype=np.int32)
        outputs = {"output_ids": ids, "sequence_length": lengths, **chunk.extras}
        with self._lock:
            self._open -= last
            if self._closed:
                return
            if self._decoupled:
                if len(self._jobs) > 1:
                    outputs["batch_index"] = np.array([row], dtype=np.int32)
                if job.sequences > 1 and job.beam_width == 1:
                    outputs["sequence_index"] = np.array([chunk.sequence], dtype=np.int32)
                answer = common.response({name: array[None] for name, array in outputs.items()})
                if self._open:
                    self._sender.send(answer)
                    return
            else:
                self._kept[row][chunk.sequence] = outputs
                if self._open:
                    return
                answer = common.response(tensors.join_outputs([[kept[n] for n in sorted(kept)] for kept in self._kept]))
        self.close(answer)

    def fail(self, error: Exception) -> None:
        if not isinstance(error, (RequestError, EngineError)):
            common.log.error("Generation failed: %s", type(error).__name__, exc_info=error)
            error = EngineError(f"{type(error).__name__}: {one_line(str(error), 300)}")
        self.close(common.error_response(error, REFUSAL))

    def close(self, last: Any) -> None:
        with self._lock:
            if not self._closed:
                self._closed = self.stopped = True
                self._running.discard(self)
                common.send_last(self._sender, last)

    def cancelled(self) -> bool:
        if not self.stopped and time.monotonic() - self._polled > _POLL_SECONDS:
            with self._lock:
                self._polled = time.monotonic()
                self.stopped = self.stopped or self._sender.is_cancelled()
        return self.stopped


class _RowSink:
    def __init__(self, exchange: _Exchange, row: int) -> None:
        self._exchange, self._row = exchange, row

    def send(self, chunk: Chunk, last: bool) -> None:
        self._exchange.send(self._row, chunk, last)

    def fail(self, error: Exception) -> None:
        self._exchange.fail(error)

    def cancelled(self) -> bool:
        return self._exchange.cancelled()
