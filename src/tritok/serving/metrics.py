"""The `tritok_*` metrics, added up here until a host publishes them.

Triton's histograms cannot take a sum of observations. So each is kept as the counters that Prometheus makes of one:
`_bucket`, `_sum` and `_count`.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tritok.errors import RequestError
from tritok.postprocessing.reader import Delta
from tritok.prompt import Prompt

DESCRIPTIONS = {
    "input_tokens_total": "Prompt tokens sent to the engine",
    "output_tokens_total": "Generated tokens in replies",
    "finished_total": "Replies, by finish reason",
    "refusals_total": "Refused requests, by cause",
    "engine_calls_total": "Requests to the engine that were opened, and that were closed",
    "engine_steps_total": "Signs of progress from the engine",
    "engine_requests": "Requests in the engine, by state",
    "engine_kv_cache_use": "Share of the KV cache in use, from 0 to 1",
    "slow_requests": "Requests that preprocessing has put aside as slow, and has not answered",
    "preprocessing_seconds": "Time to turn a request into ids",
    "time_to_first_token_seconds": "Time from a request's arrival to its first text",
}
# Those for which the gateway itself may refuse a request.
GATEWAY_CAUSES = ("invalid", "limit", "too_long", "template", "unsupported", "unauthorized", "not_found")
GAUGES = ("engine_requests", "engine_kv_cache_use")
# Gauges that several processes add to and take from.
SHARED_GAUGES = ("slow_requests",)
# How often a host passes on what has been counted.
FLUSH_SECONDS = 0.1
_HISTOGRAMS = ("preprocessing_seconds", "time_to_first_token_seconds")
_BOUNDS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BUCKET_LABELS = (*map(str, _BOUNDS), "+Inf")


class Series(NamedTuple):
    name: str
    # The part of a histogram.
    suffix: str = ""
    label: str = ""
    label_value: str = ""


_INPUT_TOKENS, _OUTPUT_TOKENS = Series("input_tokens_total"), Series("output_tokens_total")
_SUMS = {name: Series(name, "_sum") for name in _HISTOGRAMS}
_COUNTS = {name: Series(name, "_count") for name in _HISTOGRAMS}
_ENGINE_CALLS = {event: Series("engine_calls_total", "", "event", event) for event in ("opened", "closed")}


class Metrics:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amounts: dict[Series, float] = defaultdict(float)
        # For each histogram, how many observations had each bucket as the lowest that holds them.
        self._observed: dict[str, list[int]] = defaultdict(_no_counts)
        # Called after each addition, on the thread that made it.
        self.on_add: Callable[[], None] | None = None

    def prepared(self, prompts: Iterable[Prompt], seconds: float) -> None:
        amounts = self._observe("preprocessing_seconds", seconds)
        amounts[_INPUT_TOKENS] = sum(prompt.reply.num_input_tokens for prompt in prompts)
        self.add(amounts)

    def first_text(self, seconds: float) -> None:
        self.add(self._observe("time_to_first_token_seconds", seconds))

    def finished(self, reply: Delta) -> None:
        amounts: dict[Series, float] = {_OUTPUT_TOKENS: reply.num_output_tokens}
        if reply.finish_reason:
            amounts[_finished(reply.finish_reason)] = 1
        self.add(amounts)

    def engine_call(self, event: str) -> None:
        self.add({_ENGINE_CALLS[event]: 1})

    def count_slow_requests(self, change: int) -> None:
        self.add({Series("slow_requests"): change})

    def refused(self, error: RequestError) -> None:
        self.count_refusals(error.cause, 1)

    def count_refusals(self, cause: str, count: int) -> None:
        self.add({Series("refusals_total", label="cause", label_value=cause): count})

    @contextlib.contextmanager
    def counting_errors(self) -> Iterator[None]:
        """Counts a request that ends in anything but a reply."""
        try:
            yield
        except asyncio.CancelledError:
            self.add({_finished("cancelled"): 1})
            raise
        except RequestError as error:
            self.refused(error)
            raise
        except Exception:
            self.add({_finished("error"): 1})
            raise

    def add(self, amounts: dict[Series, float]) -> None:
        with self._lock:
            for series, amount in amounts.items():
                self._amounts[series] += amount
        if self.on_add:
            self.on_add()

    def take(self) -> dict[Series, float]:
        """What has been added since it was last taken."""
        with self._lock:
            observed, self._observed = self._observed, defaultdict(_no_counts)
        amounts = defaultdict(float, self.take_without_buckets())
        for name, counts in observed.items():
            total = 0
            for index, label in enumerate(_BUCKET_LABELS):
                total += counts[index]
                amounts[Series(name, "_bucket", "le", label)] += total
        return amounts

    def take_without_buckets(self) -> dict[Series, float]:
        """One observation may change a dozen buckets. They stay for `take`."""
        with self._lock:
            amounts, self._amounts = self._amounts, defaultdict(float)
        return amounts

    def _observe(self, name: str, seconds: float) -> dict[Series, float]:
        """Counts it in its bucket, and gives what is still to add."""
        with self._lock:
            self._observed[name][bisect.bisect_left(_BOUNDS, seconds)] += 1
        return {_SUMS[name]: seconds, _COUNTS[name]: 1}


def _finished(reason: str) -> Series:
    return Series("finished_total", label="reason", label_value=reason)


def _no_counts() -> list[int]:
    return [0] * len(_BUCKET_LABELS)
