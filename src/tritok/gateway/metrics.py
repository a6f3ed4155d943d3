"""The gateway's `/metrics`: what its workers have counted, and the engines' load at the time of the scrape."""

import contextlib
import os
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    values,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from tritok.contract.messages import EngineLoad, Notices
from tritok.serving.access_log import CLIENT_LEFT, AccessRecord
from tritok.serving.metrics import DESCRIPTIONS, FINISH_REASONS, REFUSAL_CAUSES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_STATUSES = (200, 400, 401, 404, 413, CLIENT_LEFT, 500, 503)
_REQUEST_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

disable_created_metrics()  # type: ignore[no-untyped-call]
_OWN = CollectorRegistry()


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"tritok_{name}", description, ["model", *labels], registry=_OWN)


def _histogram(name: str, description: str, buckets: Sequence[float], *labels: str) -> Histogram:
    return Histogram(f"tritok_{name}", description, ["model", *labels], registry=_OWN, buckets=buckets)


_REQUESTS = _counter("requests", "Requests to generate, by route and status", "route", "status")
_FINISHED = _counter("finished", DESCRIPTIONS["finished_total"], "reason")
_REFUSALS = _counter("refusals", DESCRIPTIONS["refusals_total"], "cause")
_INPUT_TOKENS = _counter("input_tokens", "Prompt tokens, by the API key's name", "key")
_OUTPUT_TOKENS = _counter("output_tokens", "Generated tokens, by the API key's name", "key")
_CACHED_TOKENS = _counter("cached_tokens", "Prompt tokens found in the KV cache, by the API key's name", "key")
_DURATION = _histogram("request_duration_seconds", "Time from a request's arrival to its reply's end", _REQUEST_BUCKETS)
_FIRST_TOKEN = _histogram(
    "time_to_first_token_seconds", DESCRIPTIONS["time_to_first_token_seconds"], _REQUEST_BUCKETS, "stream"
)
_PER_TOKEN = _histogram("time_per_output_token_seconds", "A stream's mean time between tokens", _TOKEN_BUCKETS)
_ADAPTER_REQUESTS_NAME = "tritok_adapter_requests"
_ADAPTER_REQUESTS = Gauge(
    _ADAPTER_REQUESTS_NAME, "Open requests, by adapter", ["model", "adapter"], registry=_OWN, multiprocess_mode="sum"
)


@contextlib.contextmanager
def shared_by_workers(workers: int) -> Iterator[None]:
    """Has the processes that are forked inside count in files, so that any of them can report the sum."""
    # A folder that was inherited would hold the counts of other servers.
    for spelling in (_FOLDER_VARIABLE, _FOLDER_VARIABLE.lower()):
        os.environ.pop(spelling, None)
    with contextlib.ExitStack() as stack:
        if workers > 1:
            # `serve` removes its own folder, however the gateway ends.
            parent = Notices.from_environment().folder or None
            folder = tempfile.TemporaryDirectory(prefix="tritok-metrics-", dir=parent, ignore_cleanup_errors=True)
            os.environ[_FOLDER_VARIABLE] = stack.enter_context(folder)
        # The library chose between memory and files when it was imported.
        values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
        yield


def count_request(entry: AccessRecord) -> None:
    """Counts a request that has ended. Only one that asked to generate is traffic."""
    if entry.route not in _GENERATING_ROUTES or entry.method != "POST":
        return
    model = entry.base_model
    _REQUESTS.labels(model, entry.route, entry.status).inc()
    if model:
        _INPUT_TOKENS.labels(model, entry.key_name).inc(entry.input_tokens)
        _OUTPUT_TOKENS.labels(model, entry.key_name).inc(entry.output_tokens)
        _CACHED_TOKENS.labels(model, entry.key_name).inc(entry.cached_tokens)
    for reason in entry.finish_reasons:
        _FINISHED.labels(model, reason).inc()
    if entry.first_token_at is not None:
        _FIRST_TOKEN.labels(model, str(entry.is_stream).lower()).observe(entry.first_token_at - entry.arrived)
    if entry.seconds_per_token is not None:
        _PER_TOKEN.labels(model).observe(entry.seconds_per_token)
    if entry.status == 200:
        _DURATION.labels(model).observe(time.monotonic() - entry.arrived)
    elif entry.cause not in REFUSAL_CAUSES:
        _FINISHED.labels(model, "cancelled" if entry.status == CLIENT_LEFT else "error").inc()


def count_refusal(entry: AccessRecord) -> None:
    if entry.cause in REFUSAL_CAUSES:
        _REFUSALS.labels(entry.base_model, entry.cause).inc()


def using_adapter(model: str, adapter: str) -> contextlib.AbstractContextManager[object]:
    """Counts a request as open on its adapter, if it has one."""
    if not adapter:
        return contextlib.nullcontext()
    return _ADAPTER_REQUESTS.labels(model, adapter).track_inprogress()


@dataclass(frozen=True)
class EngineState:
    model: str
    adapters: Sequence[str]
    is_up: bool
    # None where it cannot be read.
    load: EngineLoad | None


def exposition(engines: Sequence[EngineState], key_names: Collection[str]) -> bytes:
    """All metrics, in Prometheus's text format."""
    _start_at_zero(engines, key_names)
    if _FOLDER_VARIABLE in os.environ:
        counted = list(MultiProcessCollector(None).collect())  # type: ignore[no-untyped-call]
    else:
        counted = list(_OWN.collect())
    return generate_latest(_Families([*counted, *_load_gauges(engines), _adapter_gauge(engines, counted)]))


@dataclass(frozen=True)
class _Families:
    families: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _start_at_zero(engines: Sequence[EngineState], key_names: Collection[str]) -> None:
    """Prometheus sees no increase in a series' first value. A request that never got to a model has an empty one."""
    for model in ("", *(engine.model for engine in engines)):
        for route in _GENERATING_ROUTES:
            for status in _STATUSES:
                _REQUESTS.labels(model, route, status)
        for cause in REFUSAL_CAUSES:
            _REFUSALS.labels(model, cause)
        for reason in FINISH_REASONS:
            _FINISHED.labels(model, reason)
    for engine in engines:
        for key in key_names:
            for counter in (_INPUT_TOKENS, _OUTPUT_TOKENS, _CACHED_TOKENS):
                counter.labels(engine.model, key)
        for adapter in engine.adapters:
            _ADAPTER_REQUESTS.labels(engine.model, adapter)
        for is_stream in ("true", "false"):
            _FIRST_TOKEN.labels(engine.model, is_stream)
        _DURATION.labels(engine.model)
        _PER_TOKEN.labels(engine.model)


def _load_gauges(engines: Sequence[EngineState]) -> list[Metric]:
    """Each is there under vLLM's name too, which routers read by default."""
    of_cache = DESCRIPTIONS["engine_kv_cache_use"]
    up = GaugeMetricFamily("tritok_engine_up", "Whether the engine answers", labels=["model"])
    requests = GaugeMetricFamily("tritok_engine_requests", DESCRIPTIONS["engine_requests"], labels=["model", "state"])
    cache = GaugeMetricFamily("tritok_engine_kv_cache_use", of_cache, labels=["model"])
    running = GaugeMetricFamily("vllm:num_requests_running", "Requests that the engine runs", labels=["model_name"])
    waiting = GaugeMetricFamily("vllm:num_requests_waiting", "Requests that wait in the engine", labels=["model_name"])
    vllm_cache = GaugeMetricFamily("vllm:kv_cache_usage_perc", of_cache, labels=["model_name"])
    for engine in engines:
        up.add_metric([engine.model], engine.is_up)
        if load := engine.load:
            requests.add_metric([engine.model, "running"], load.running)
            requests.add_metric([engine.model, "waiting"], load.waiting)
            cache.add_metric([engine.model], load.kv_cache_use)
            running.add_metric([engine.model], load.running)
            waiting.add_metric([engine.model], load.waiting)
            vllm_cache.add_metric([engine.model], load.kv_cache_use)
    return [up, requests, cache, running, waiting, vllm_cache]


def _adapter_gauge(engines: Sequence[EngineState], counted: Iterable[Metric]) -> Metric:
    """vLLM's gauge, whose value is the time. No engine says which requests wait, so an adapter in use is running."""
    samples = [sample for family in counted if family.name == _ADAPTER_REQUESTS_NAME for sample in family.samples]
    in_use = sorted(sample.labels["adapter"] for sample in samples if sample.value > 0)
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    gauge = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that have open requests", labels=labels)
    gauge.add_metric([str(sum(len(engine.adapters) for engine in engines)), ",".join(in_use), ""], time.time())
    return gauge
