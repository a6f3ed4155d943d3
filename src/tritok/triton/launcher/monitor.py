"""Tells a model's process that has died from one that Triton has ended. See `quirks.LETS_REQUESTS_HANG`."""

from __future__ import annotations

import time

import psutil

from tritok.errors import TritokError
from tritok.triton import processes
from tritok.triton.probe import Probe

WORKER_DIED = "A worker process of TensorRT-LLM died. It may have run out of memory, on the GPU or on the host."
# Under model control: how often to look for the processes of newly loaded models, and how long after its workers
# the process of an engine that is being replaced may live.
_LOOK_SECONDS, _UNLOAD_SECONDS = 2.0, 10.0
# So many questions in a row take about a minute.
_MOST_UNANSWERED = 15


class Lifelines:
    """The processes under Triton whose death it would not notice."""

    def __init__(self, triton_pid: int, http: Probe, has_model_control: bool) -> None:
        self._pid, self._http = triton_pid, http
        self._has_model_control = has_model_control
        # Each with its model's name.
        self.stubs: dict[psutil.Process, str] = {}
        self.workers: set[psutil.Process] = set()
        self._looked_at = self._workers_seen_at = self._asked_at = time.monotonic()
        self._unanswered = 0

    def find_workers(self) -> None:
        self.workers.update(processes.llm_workers(self._pid))

    def find_stubs(self) -> None:
        self.stubs = processes.stubs(self._pid)
        self._looked_at = time.monotonic()

    def seconds_without_a_worker(self) -> float:
        """0 while all live."""
        if all(map(processes.is_alive, self.workers)):
            self._workers_seen_at = time.monotonic()
            return 0.0
        return time.monotonic() - self._workers_seen_at

    def death(self) -> str:
        """What has died or hangs; empty for nothing. Call it often."""
        ended = [model for stub, model in self.stubs.items() if not processes.is_alive(stub)]
        worker_seconds = 0.0
        if self._has_model_control:
            worker_seconds = _UNLOAD_SECONDS
            if ended:
                self.workers.clear()
            if ended or time.monotonic() - self._looked_at > _LOOK_SECONDS:
                self.find_stubs()
                self.find_workers()
            ended = [model for model in ended if self._lacks_a_process(model)]
        if ended:
            return f"The process of the model {ended[0]} died."
        if self.seconds_without_a_worker() > worker_seconds:
            return WORKER_DIED
        if time.monotonic() - self._asked_at > _LOOK_SECONDS:
            self._unanswered = 0 if self._http.answers("/v2/health/live") else self._unanswered + 1
            self._asked_at = time.monotonic()
        if self._unanswered >= _MOST_UNANSWERED:
            return "Triton hangs: it no longer answers on its HTTP port."
        return ""

    def _lacks_a_process(self, model: str) -> bool:
        """A model that is loaded again has its new processes before the old ones end."""
        try:
            if model not in self._http.ready_models():
                return False
            config = self._http.config(model)
        except TritokError:
            return True
        instances = sum(group["count"] for group in config.get("instance_group", ()))
        running = [stub for stub, name in self.stubs.items() if name == model and processes.is_alive(stub)]
        return len(running) < max(instances, 1)
