"""Publishes a model's metrics on Triton's own endpoint."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from tritok.serving.metrics import DESCRIPTIONS, FLUSH_SECONDS, GAUGES, SHARED_GAUGES, Series

log = logging.getLogger(__name__)

TakeChanges = Callable[[], Mapping[Series, float]]


class Publisher:
    """Sends metrics to Triton on a timer, since each update is a round trip between processes."""

    def __init__(self, model: str, take_changes: TakeChanges) -> None:
        """`take_changes` gives what each counter has gained since it was last called, and each gauge's new value."""
        self._model = model
        self._take_changes = take_changes
        self._families: dict[str, Any] = {}
        self._counters: dict[Series, Any] = {}
        self._has_warned = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        # Python would delete them when it ends. See `quirks.FREES_SHARED_METRICS`.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._publish()
        self._publish()

    def _publish(self) -> None:
        try:
            for series, amount in self._take_changes().items():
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
