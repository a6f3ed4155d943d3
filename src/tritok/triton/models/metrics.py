"""Prometheus metrics on Triton's own endpoint."""

from __future__ import annotations

import logging
from typing import Any

import triton_python_backend_utils as pb_utils

log = logging.getLogger(__name__)

_COUNTERS = {
    "input_tokens_total": "Prompt tokens sent to the engine",
    "output_tokens_total": "Generated tokens in replies",
    "finished_total": "Replies, by finish reason",
    "refusals_total": "Refused requests, by cause",
}
_HISTOGRAMS = {
    "preprocessing_seconds": "Time to turn a request into ids",
    "time_to_first_token_seconds": "Time from a request's arrival to its first text",
}
_BUCKETS = [
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, ...], Any] = {}

    def count(self, name: str, amount: int = 1, **labels: str) -> None:
        if metric := self._metric(name, labels):
            metric.increment(amount)

    def observe(self, name: str, seconds: float) -> None:
        if metric := self._metric(name, {}):
            metric.observe(seconds)

    def _metric(self, name: str, labels: dict[str, str]) -> Any:
        key = (name, *labels.values())
        if key not in self._series:
            try:
                self._series[key] = self._create(name, {"model": self._model, **labels})
            except Exception as error:  # Metrics are off, or this Triton has no histograms.
                log.warning("The metric tritok_%s is not available: %s", name, error)
                self._series[key] = None
        return self._series[key]

    def _create(self, name: str, labels: dict[str, str]) -> Any:
        family = pb_utils.MetricFamily
        if name not in self._families:
            kind = family.COUNTER if name in _COUNTERS else family.HISTOGRAM
            about = (_COUNTERS | _HISTOGRAMS)[name]
            self._families[name] = family(name=f"tritok_{name}", description=about, kind=kind)
        options = {} if name in _COUNTERS else {"buckets": _BUCKETS}
        return self._families[name].Metric(labels=labels, **options)

    def close(self) -> None:
        """Triton needs each series deleted before its family."""
        self._series.clear()
        self._families.clear()
