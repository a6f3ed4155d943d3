"""Tells an engine that hangs from one that is busy or idle, by Triton's metrics."""

from __future__ import annotations

import time

from tritok.errors import TritokError
from tritok.repository.model_sets import ModelSet
from tritok.triton.connection import TooSlowError
from tritok.triton.probe import MetricValues, Probe

_MOST_PAUSE_SECONDS = 5.0
_CONFIRM_SECONDS = 10.0
_NVIDIAS_OPEN = ("nv_trt_llm_request_metrics", 'request_type="active"')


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
        if metrics is None or not open_requests(metrics) or _progress(metrics) != self._progress:
            self._moved_at = now
        if metrics:
            self._progress = _progress(metrics)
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
        metrics = self._metrics.metrics()
        if metrics is None:
            return None
        return metrics.of_models(self._names.by_role.values())


def open_requests(metrics: MetricValues) -> float:
    """By the count of tritok's own callers, or by the engine's, which also has its direct clients."""
    opened = sum(metrics.matching("tritok_engine_calls_total", 'event="opened"'))
    closed = sum(metrics.matching("tritok_engine_calls_total", 'event="closed"'))
    own_count = metrics.matching(*_NVIDIAS_OPEN) + metrics.matching("tritok_engine_requests", 'state="open"')
    return max(opened - closed, sum(own_count))


def _progress(metrics: MetricValues) -> list[float]:
    """Tokens are not enough, since a reply that does not stream shows none until its end."""
    return [
        *metrics.matching("nv_trt_llm_general_metrics", 'general_type="iteration_counter"'),
        *metrics.matching("tritok_engine_steps_total"),
        *metrics.matching("tritok_output_tokens_total"),
    ]
