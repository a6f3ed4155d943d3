"""What Triton is still working on, by its metrics."""

from __future__ import annotations

import time

from tritok.triton.launcher.engine_watch import open_requests
from tritok.triton.probe import Probe

# The metrics are a moment late, and a request that is between two models is in none of them.
_QUIET_SECONDS = 0.7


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
