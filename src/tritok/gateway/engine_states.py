"""Each engine's health and load, for `/metrics` and `/v1/loads`, which a router may ask for many times a second."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tritok.errors import TritokError
from tritok.gateway.catalog import Upstream
from tritok.gateway.metrics import EngineState
from tritok.serving.metrics import FLUSH_SECONDS

T = TypeVar("T")

_HEALTH_SECONDS = 1.0
# A scrape must be answered even while Triton hangs.
_WAIT_SECONDS = 2.0


class _Cached(Generic[T]):
    """All callers share one reading. If that takes too long, they get `fallback`."""

    def __init__(self, read: Callable[[], Coroutine[Any, Any, T]], max_age: float) -> None:
        self._read, self._max_age = read, max_age
        self._reading: asyncio.Task[T] | None = None
        self._started = 0.0

    async def get(self, fallback: T) -> T:
        if self._reading is None or (self._reading.done() and time.monotonic() - self._started > self._max_age):
            self._started = time.monotonic()
            # It is no part of the request that happens to start it.
            self._reading = contextvars.Context().run(asyncio.create_task, self._read())
        reading = self._reading
        if not reading.done():
            await asyncio.wait([reading], timeout=max(self._started + _WAIT_SECONDS - time.monotonic(), 0))
        return reading.result() if reading.done() else fallback


class EngineStates:
    """Use it on one event loop."""

    def __init__(self, triton: Upstream) -> None:
        self._triton = triton
        self._health = _Cached(self._read_health, _HEALTH_SECONDS)
        self._loads = _Cached(self._read_loads, FLUSH_SECONDS)
        # The models as they were last seen, so that their series stay while Triton is down.
        self._known: list[EngineState] = []

    async def get(self) -> list[EngineState]:
        """An engine that is down has no load, since its last one would make it look idle."""
        is_up, states = await asyncio.gather(self._health.get(False), self._loads.get(self._known))
        return [replace(state, is_up=is_up, load=state.load if is_up else None) for state in states]

    async def _read_health(self) -> bool:
        try:
            await self._triton.check_ready()
        except TritokError:
            return False
        return True

    async def _read_loads(self) -> list[EngineState]:
        try:
            models = (await self._triton.catalog()).models.values()
        except TritokError:
            return self._known
        bases = [model for model in models if not model.adapter]
        self._known = [
            EngineState(base.id, [model.id for model in models if model.parent == base.id], False, None)
            for base in bases
        ]
        loads = await asyncio.gather(*(base.deployment.transport.engine_load() for base in bases))
        return [replace(state, load=load) for state, load in zip(self._known, loads, strict=True)]
