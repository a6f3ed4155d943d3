"""Publishes a model's metrics on Triton's own endpoint."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from tritok.serving.metrics import DESCRIPTIONS, GAUGES, SHARED_GAUGES, Metrics, Series

log = logging.getLogger(__name__)

# After this long without an addition, so many of the next ones are published at once.
_QUIET_SECONDS = 1
_ADDITIONS_AT_ONCE = 40
_TIMER_SECONDS = 0.25

TakeChanges = Callable[[], Mapping[Series, float]]


def start_publishing(model: str, metrics: Metrics) -> Publisher:
    publisher = Publisher(model, metrics.take)
    metrics.on_add = partial(publisher.publish_if_quiet, metrics.take_without_buckets)
    return publisher


class Publisher:
    """Each update is a round trip to Triton. So a busy server's go out on a timer, and a quiet one's at once."""

    def __init__(self, model: str, take_changes: TakeChanges) -> None:
        """`take_changes` gives what each counter has gained since it was last called, and each gauge's new value."""
        self._model = model
        self._take_changes = take_changes
        self._families: dict[str, Any] = {}
        self._counters: dict[Series, Any] = {}
        self._has_warned = False
        self._last_addition = time.monotonic()
        self._left_at_once = _ADDITIONS_AT_ONCE
        # Triton crashes when two threads update one metric at once.
        self._publishing = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        # Triton needs each counter deleted before its family.
        self._counters.clear()
        self._families.clear()

    def _run(self) -> None:
        while not self._closing.wait(_TIMER_SECONDS):
            self._publish(self._take_changes)

    def publish_if_quiet(self, take_changes: TakeChanges) -> None:
        """Call it after each addition."""
        now = time.monotonic()
        if now - self._last_addition > _QUIET_SECONDS:
            self._left_at_once = _ADDITIONS_AT_ONCE
        self._last_addition = now
        if self._left_at_once > 0 and not self._closing.is_set():
            self._left_at_once -= 1
            self._publish(take_changes)

    def _publish(self, take_changes: TakeChanges) -> None:
        with self._publishing:
            try:
                for series, amount in take_changes().items():
                    counter = self._counter(series)
                    if series.name in GAUGES:
                        counter.set(amount)
                    elif amount:
                        counter.increment(amount)
            except Exception as error:  # Triton may run without metrics.
                if not self._has_warned:
                    log.warning("The tritok_* metrics cannot be published: %s", error)
                self._has_warned = True

    def _counter(self, series: Series) -> Any:
        if series not in self._counters:
            name = f"tritok_{series.name}{series.suffix}"
            if name not in self._families:
                kind = pb_utils.MetricFamily.COUNTER
                if series.name in GAUGES + SHARED_GAUGES:
                    kind = pb_utils.MetricFamily.GAUGE
                self._families[name] = pb_utils.MetricFamily(
                    name=name, description=DESCRIPTIONS[series.name], kind=kind
                )
            labels = {"model": self._model}
            if series.label:
                labels[series.label] = series.label_value
            self._counters[series] = self._families[name].Metric(labels=labels)
        return self._counters[series]
