"""The `tritok_*` metrics, added up here until a host publishes them.

Triton's histograms cannot take a sum of observations. So each is kept as the counters that Prometheus makes of one:
`_bucket`, `_sum` and `_count`.
"""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from tritok.contract.prompt import Prompt
from tritok.errors import RequestError
from tritok.postprocessing.reader import Delta

DESCRIPTIONS = {
    "input_tokens_total": "Prompt tokens sent to the engine",
    "output_tokens_total": "Generated tokens in replies",
    "finished_total": "Replies, by finish reason",
    "unread_calls_total": "Tool calls that the model began, but that could not be read",
    "unexplained_tokens_total": "Control tokens in replies that no reply format explains",
    "refusals_total": "Refused requests, by cause",
    "engine_calls_total": "Requests to the engine that were opened, and that were closed",
    "engine_steps_total": "Signs of progress from the engine",
    "engine_requests": "Requests in the engine, by state",
    "engine_kv_cache_use": "Share of the KV cache in use, from 0 to 1",
    "slow_requests": "Requests that are being prepared off the event loop, because that is slow",
    "preprocessing_seconds": "Time to turn a request into ids",
    "time_to_first_token_seconds": "Time from a request's arrival to its first text",
}
GAUGES = ("engine_requests", "engine_kv_cache_use")
# Gauges that several processes add to and take from.
SHARED_GAUGES = ("slow_requests",)
# How often a host passes on what has been counted.
FLUSH_SECONDS = 0.1
_BUCKET_LABELS = ("0.00025", "0.001", "0.0025", "0.01", "0.025", "0.1", "0.25", "0.5", "1", "2.5", "10", "+Inf")
FINISH_REASONS = ("stop", "length", "tool_calls", "cancelled", "error")
REFUSAL_CAUSES = ("invalid", "limit", "too_long", "template", "unsupported", "busy", "unauthorized", "not_found")
_LABELS = {
    ("", ""),
    *(("le", label) for label in _BUCKET_LABELS),
    *(("cause", cause) for cause in REFUSAL_CAUSES),
    *(("reason", reason) for reason in FINISH_REASONS),
    *(("event", event) for event in ("opened", "closed")),
}


class Series(NamedTuple):
    name: str
    # The part of a histogram.
    suffix: str = ""
    label: str = ""
    label_value: str = ""


class Metrics:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amounts: dict[Series, float] = defaultdict(float)

    def prepared(self, prompts: Iterable[Prompt], seconds: float) -> None:
        amounts = _observation("preprocessing_seconds", seconds)
        amounts[Series("input_tokens_total")] = sum(prompt.reply.num_input_tokens for prompt in prompts)
        self.add(amounts)

    def first_text(self, seconds: float) -> None:
        self.add(_observation("time_to_first_token_seconds", seconds))

    def finished(self, reply: Delta) -> None:
        amounts: dict[Series, float] = {
            Series("output_tokens_total"): reply.num_output_tokens,
            Series("unread_calls_total"): reply.num_unread_calls,
            Series("unexplained_tokens_total"): reply.num_unexplained_tokens,
        }
        if reply.finish_reason:
            amounts[_finished(reply.finish_reason)] = 1
        self.add(amounts)

    def engine_call(self, event: str) -> None:
        self.add({Series("engine_calls_total", label="event", label_value=event): 1})

    @contextlib.contextmanager
    def counting_as_slow(self) -> Iterator[None]:
        self.add({Series("slow_requests"): 1})
        try:
            yield
        finally:
            self.add({Series("slow_requests"): -1})

    def refused(self, cause: str) -> None:
        self.add({Series("refusals_total", label="cause", label_value=cause): 1})

    @contextlib.contextmanager
    def counting_errors(self) -> Iterator[None]:
        """Counts a request that ends in anything but a reply."""
        try:
            yield
        except asyncio.CancelledError:
            self.add({_finished("cancelled"): 1})
            raise
        except RequestError as error:
            self.refused(error.cause)
            raise
        except Exception:
            self.add({_finished("error"): 1})
            raise

    def add(self, amounts: dict[Series, float]) -> None:
        with self._lock:
            for series, amount in amounts.items():
                self._amounts[series] += amount

    def take(self) -> dict[Series, float]:
        """What has been added since it was last taken."""
        with self._lock:
            amounts, self._amounts = self._amounts, defaultdict(float)
        return amounts


def is_known(series: Series) -> bool:
    """Whether a gateway may report this series. Anyone who reaches Triton can send a report, so they are bounded."""
    if series.name not in DESCRIPTIONS or series.name in GAUGES:
        return False
    return series.suffix in ("", "_sum", "_count", "_bucket") and series[2:] in _LABELS


def _observation(name: str, seconds: float) -> dict[Series, float]:
    amounts = {bucket: float(seconds <= bound) for bucket, bound in _buckets_of(name)}
    return amounts | {Series(name, "_sum"): seconds, Series(name, "_count"): 1}


@cache
def _buckets_of(name: str) -> list[tuple[Series, float]]:
    return [(Series(name, "_bucket", "le", label), float(label)) for label in _BUCKET_LABELS]


def _finished(reason: str) -> Series:
    return Series("finished_total", label="reason", label_value=reason)
