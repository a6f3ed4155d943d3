"""Wakes one waiting task. It is rung for every token, where `asyncio.Event` costs three times as much."""

from __future__ import annotations

import asyncio


class Bell:
    """Make and use it on one event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def next_ring(self) -> asyncio.Future[None]:
        """Earlier rings do not count, so look for news just before."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def ring(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
