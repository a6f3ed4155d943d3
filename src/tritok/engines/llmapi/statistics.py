"""LLM's record of each iteration -> the load that it feels."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tritok.engines.job import Load

log = logging.getLogger(__name__)

# How long LLM waits for the next record, and the pause before it is asked again.
_WAIT_SECONDS, _PAUSE_SECONDS = 2.0, 0.2


class Statistics:
    """Use it on one event loop. `load` may be called from any thread."""

    def __init__(self) -> None:
        self._steps = 0
        self._latest: Mapping[str, Any] = {}

    def count_step(self) -> None:
        self._steps += 1

    def load(self, open_requests: int) -> Load:
        # An idle LLM writes no record, so its last one is out of date.
        if not open_requests:
            return Load(steps=self._steps)
        record = self._latest
        active = record.get("numActiveRequests") or 0
        # An active request is not scheduled while the KV cache has no room for it.
        running = (record.get("inflightBatchingStats") or {}).get("numScheduledRequests", active)
        waiting = (record.get("numQueuedRequests") or 0) + max(active - running, 0)
        cache = record.get("kvCacheStats") or {}
        cache_use = (cache.get("usedNumBlocks") or 0) / (cache.get("maxNumBlocks") or 1)
        return Load(self._steps, open_requests, running, waiting, cache_use)

    async def follow(self, llm: Any) -> None:
        loop = asyncio.get_running_loop()
        # On some releases the call blocks, and on others it makes a queue for the loop that seems to be running.
        caller = ThreadPoolExecutor(1, "llmapi-statistics", asyncio._set_running_loop, (loop,))
        has_warned = False
        try:
            while True:
                try:
                    records = await loop.run_in_executor(caller, lambda: llm.get_stats_async(timeout=_WAIT_SECONDS))
                    async for record in records:
                        self._latest = record
                        self.count_step()
                except Exception as error:
                    if not has_warned:
                        log.warning("warning: LLM's statistics cannot be read, so its load is not known: %r", error)
                    has_warned = True
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            caller.shutdown(wait=False)
