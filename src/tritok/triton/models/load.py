"""Reads an engine's load from its own Triton's metrics port, the only place where NVIDIA's backend reports it."""

import os
from dataclasses import replace

import psutil

from tritok.contract.messages import EngineLoad
from tritok.errors import NotReadyError
from tritok.repository.read import ModelSet
from tritok.support.parsing import parse_boolean
from tritok.triton.launcher.endpoints import Endpoints, read_flags
from tritok.triton.launcher.monitor import open_requests, progress
from tritok.triton.probe import MetricValues, Probe


def read_load(names: ModelSet) -> EngineLoad:
    """Call it in a model's process. Raises `NotReadyError` if Triton publishes no metrics."""
    command = psutil.Process(os.getppid()).cmdline()
    metrics = None
    if parse_boolean(read_flags(command).get("--allow-metrics", "")) is not False:
        metrics = Probe(Endpoints().overridden_by(command).metrics.url).metrics(names.by_role.values())
    if metrics is None:
        raise NotReadyError("Triton's metrics port does not answer.")
    return replace(load_in(metrics), progress=sum(progress(metrics)))


def load_in(metrics: MetricValues) -> EngineLoad:
    """For an engine that reports nothing, each request that tritok has open on it counts as running."""
    if running := metrics.matching("tritok_engine_requests", 'state="running"'):
        waiting = metrics.matching("tritok_engine_requests", 'state="waiting"')
        return EngineLoad(int(sum(running)), int(sum(waiting)), sum(metrics.matching("tritok_engine_kv_cache_use")))

    def requests(kind: str) -> list[float]:
        return metrics.matching("nv_trt_llm_request_metrics", f'request_type="{kind}"')

    def blocks(kind: str) -> float:
        return sum(metrics.matching("nv_trt_llm_kv_cache_block_metrics", f'kv_cache_block_type="{kind}"'))

    # An idle engine makes no iteration, so its count of scheduled requests may be out of date.
    total = int(open_requests(metrics))
    scheduled = min(int(sum(requests("scheduled") or [total])), total)
    queued = max(total - scheduled, int(sum(requests("waiting"))))
    return EngineLoad(scheduled, queued, blocks("used") / (blocks("max") or 1))
