"""Monitors a running Triton for what it would not notice itself: a dead process, or an engine that hangs."""

import re
import time

import psutil

from tritok.contract.messages import Notices
from tritok.errors import TritokError
from tritok.repository.read import ModelSet
from tritok.triton import processes
from tritok.triton.probe import MetricValues, Probe, TooSlowError

WORKER_DIED = "A worker process of TensorRT-LLM died. It may have run out of memory, on the GPU or on the host."
# Under model control: how often to look for the processes of newly loaded models, and how long after its workers
# the process of an engine that is being replaced may live.
_LOOK_SECONDS, _UNLOAD_SECONDS = 2.0, 10.0
# So many questions in a row take about a minute.
_MOST_UNANSWERED = 15

_MOST_PAUSE_SECONDS = 5.0
_CONFIRM_SECONDS = 10.0
_NVIDIAS_OPEN = ("nv_trt_llm_request_metrics", 'request_type="active"')

# The metrics are a moment late, and a request that is between two models is in none of them.
_QUIET_SECONDS = 0.7

_LOWERED = re.compile(
    r"(?:Adjusted max_seq_len to|in kvCache\. they are reduced to|maxSequenceLen is reduced to maxAttentionWindow:"
    r"|allocated in kv cache manager, setting max_seq_len to) (\d+)"
)
_TRIAL_ENDED = re.compile(r"Estimated max (?:memory|tokens) in KV cache")
_CAPPED = re.compile(r"larger than what the model can support.*Setting max_seq_len to (\d+)")
_TURNED_OFF = re.compile(r"(KV cache reuse|Chunked context)\b.*\bdisabled\b.*", re.IGNORECASE)


class ProcessMonitor:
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


class EngineWatch:
    def __init__(self, http: Probe, metrics: Probe, names: ModelSet) -> None:
        self._names = names
        self._http, self._metrics = http, metrics
        self._progress: list[float] = []
        self._looked_at = self._moved_at = time.monotonic()

    def hangs(self, seconds: float) -> bool:
        """Whether requests have been open for that long, and the engine has made no step. Call it often."""
        now = time.monotonic()
        if now - self._looked_at < min(seconds / 10, _MOST_PAUSE_SECONDS):
            return False
        self._looked_at = now
        metrics = self._read_metrics()
        if metrics is None or not open_requests(metrics) or progress(metrics) != self._progress:
            self._moved_at = now
        if metrics:
            self._progress = progress(metrics)
        if now - self._moved_at < seconds:
            return False
        # A client that was killed, such as another gateway, leaves its requests counted as open.
        self._moved_at = now
        try:
            Probe(self._http.url, min(seconds, _CONFIRM_SECONDS)).check_engine(self._names)
        except TritokError as error:
            return isinstance(error, TooSlowError)
        return False

    def nvidias_backend_is_idle(self) -> bool:
        metrics = self._read_metrics()
        return metrics is not None and metrics.matching(*_NVIDIAS_OPEN) == [0]

    def _read_metrics(self) -> MetricValues | None:
        return self._metrics.metrics(self._names.by_role.values())


def open_requests(metrics: MetricValues) -> float:
    """By the count of tritok's own callers, or by the engine's, which also has its direct clients."""
    opened = sum(metrics.matching("tritok_engine_calls_total", 'event="opened"'))
    closed = sum(metrics.matching("tritok_engine_calls_total", 'event="closed"'))
    own_count = metrics.matching(*_NVIDIAS_OPEN) + metrics.matching("tritok_engine_requests", 'state="open"')
    return max(opened - closed, sum(own_count))


def progress(metrics: MetricValues) -> list[float]:
    """Tokens are not enough, since a reply that does not stream shows none until its end."""
    return [
        *metrics.matching("nv_trt_llm_general_metrics", 'general_type="iteration_counter"'),
        *metrics.matching("tritok_engine_steps_total"),
        *metrics.matching("tritok_output_tokens_total"),
    ]


class Activity:
    def __init__(self, metrics: Probe, has_foreign_models: bool) -> None:
        """No metric shows the running requests of a model that is neither tritok's nor NVIDIA's engine."""
        self._metrics = metrics
        self._has_foreign_models = has_foreign_models
        self._busy_at = time.monotonic()

    def running_requests(self) -> int | None:
        """None where that is not known."""
        metrics = self._metrics.metrics()
        if metrics is None or self._has_foreign_models:
            return None
        waiting = metrics.matching("nv_inference_pending_request_count")
        return int(open_requests(metrics) + sum(metrics.matching("tritok_slow_requests")) + sum(waiting))

    def start_watching(self) -> None:
        self._busy_at = time.monotonic()

    def is_idle(self) -> bool:
        """Call it often."""
        if self.running_requests() != 0:
            self._busy_at = time.monotonic()
        return time.monotonic() - self._busy_at > _QUIET_SECONDS


class EngineLog:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        # False where several engines write to the log, which does not say whose window it means.
        self.sets_window = True
        self._capped = self._lowered = 0
        self._turned_off: dict[str, None] = {}

    def read(self, line: str) -> None:
        if match := _CAPPED.search(line):
            self._capped = int(match[1])
        elif match := _LOWERED.search(line):
            self._lowered = int(match[1])
        elif _TRIAL_ENDED.search(line):
            # LLM first measures its memory with a tiny cache, for which it always lowers the window.
            self._lowered = 0
        else:
            if "[WARNING]" in line or "[W]" in line:
                self._note_turned_off(line)
            return
        if self.sets_window:
            self._notices.post_window(self._lowered or self._capped)

    def warnings(self) -> list[str]:
        found = [f"TensorRT-LLM says: {line}" for line in self._turned_off]
        if self._lowered:
            found.append(
                f"The KV cache cannot hold one full sequence, so TensorRT-LLM has lowered the window to "
                f"{self._lowered} tokens. One request without max_tokens then takes the whole cache. Give it more "
                "memory, or set --max-sequence-tokens and a default max_tokens."
            )
        elif self._capped:
            found.append(
                f"TensorRT-LLM has lowered the window to {self._capped} tokens, the most that the model takes."
            )
        return found

    def _note_turned_off(self, line: str) -> None:
        if (match := _TURNED_OFF.search(line)) and len(self._turned_off) < 8:
            self._turned_off[match[0]] = None
