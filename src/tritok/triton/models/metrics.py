"""Prometheus metrics on Triton's own endpoint.

Each update is a round trip to the server, and costs more than tokenising a short prompt. So under load, updates
are added up here and sent a few times a second. Triton's histograms cannot take a sum of observations, so each
is published as the counters that Prometheus makes of one: `_bucket`, `_sum` and `_count`.
"""

from __future__ import annotations

import logging
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import triton_python_backend_utils as pb_utils

from tritok.prompt import Prompt

log = logging.getLogger(__name__)

_ABOUT = {
    "input_tokens_total": "Prompt tokens sent to the engine",
    "output_tokens_total": "Generated tokens in replies",
    "finished_total": "Replies, by finish reason",
    "refusals_total": "Refused requests, by cause",
    "preprocessing_seconds": "Time to turn a request into ids",
    "time_to_first_token_seconds": "Time from a request's arrival to its first text",
}
_BOUNDS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10)
_LABELS = (*map(str, _BOUNDS), "+Inf")
_FLUSH_SECONDS = 0.25
# Updates that go out at once, so that a quiet server's numbers are never behind: in a burst, and after a quiet second.
_BURST, _REFILL = 100, 50

# A metric's name, the suffix of a histogram's part, and labels.
_Series = tuple[str, str, tuple[tuple[str, str], ...]]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._families: dict[str, Any] = {}
        self._series: dict[_Series, Any] = {}
        # Triton crashes when two threads update one metric at once.
        self._sending = threading.Lock()
        self._lock = threading.Lock()
        self._unsent: dict[_Series, float] = defaultdict(float)
        self._observed: dict[str, list[int]] = defaultdict(lambda: [0] * len(_LABELS))
        self._allowance = float(_BURST)
        self._due = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def count(self, name: str, amount: float = 1, **labels: str) -> None:
        self._add({(name, "", tuple(labels.items())): amount})

    def observe(self, name: str, seconds: float) -> None:
        with self._lock:
            self._observed[name][bisect_left(_BOUNDS, seconds)] += 1
        self._add({(name, "_count", ()): 1, (name, "_sum", ()): seconds})

    def prepared(self, prompts: Iterable[Prompt], seconds: float) -> None:
        self.observe("preprocessing_seconds", seconds)
        self.count("input_tokens_total", sum(prompt.reply.num_input_tokens for prompt in prompts))

    def close(self) -> None:
        self._closed = True
        self._due.set()
        self._thread.join()
        # Triton needs each series deleted before its family.
        self._series.clear()
        self._families.clear()

    def _add(self, amounts: dict[_Series, float]) -> None:
        if self._allowance >= len(amounts):
            self._allowance -= len(amounts)
            for series, amount in amounts.items():
                self._send(series, amount)
        else:
            with self._lock:
                for series, amount in amounts.items():
                    self._unsent[series] += amount
        if not self._due.is_set():
            self._due.set()

    def _run(self) -> None:
        while not self._closed:
            self._due.wait(1 if self._allowance < _BURST else None)
            time.sleep(_FLUSH_SECONDS)
            self._due.clear()
            with self._lock:
                unsent, self._unsent = self._unsent, defaultdict(float)
                for name, counts in self._observed.items():
                    for label, count in zip(_LABELS, accumulate(counts), strict=True):
                        unsent[name, "_bucket", (("le", label),)] = count
                self._observed.clear()
            for series, amount in unsent.items():
                if amount or series not in self._series:
                    self._send(series, amount)
            # It grows only while the server is quiet.
            if not unsent:
                self._allowance = min(_BURST, self._allowance + _REFILL)

    def _send(self, series: _Series, amount: float) -> None:
        with self._sending:
            if series not in self._series:
                self._series[series] = self._create(*series)
            if self._series[series]:
                self._series[series].increment(amount)

    def _create(self, name: str, suffix: str, labels: tuple[tuple[str, str], ...]) -> Any:
        full = f"tritok_{name}{suffix}"
        try:
            if full not in self._families:
                kind = pb_utils.MetricFamily.COUNTER
                self._families[full] = pb_utils.MetricFamily(name=full, description=_ABOUT[name], kind=kind)
            return self._families[full].Metric(labels={"model": self._model, **dict(labels)})
        except pb_utils.TritonModelException as error:  # Triton runs without metrics.
            log.warning("The metric %s is not available: %s", full, error)
            return None
