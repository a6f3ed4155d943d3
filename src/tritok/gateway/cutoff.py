"""Ends the requests that outlast a shutdown with an error, so that none is cut without a word."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tritok.errors import SHUTTING_DOWN
from tritok.gateway.errors import ApiError


class Cutoff:
    """Use it on one event loop."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._has_come = False

    @contextlib.contextmanager
    def applying(self) -> Iterator[None]:
        """Raises `ApiError` in the task that is inside when the cutoff comes."""
        task = asyncio.current_task()
        assert task
        if self._has_come:
            raise _shutting_down()
        self.tasks.add(task)
        try:
            yield
        except asyncio.CancelledError:
            if self._has_come:
                raise _shutting_down() from None
            raise
        finally:
            self.tasks.discard(task)

    def come(self) -> None:
        self._has_come = True
        for task in self.tasks:
            task.cancel()


def _shutting_down() -> ApiError:
    return ApiError(503, f"{SHUTTING_DOWN} Try again.", code="not_ready")


@dataclass(frozen=True)
class Cutoffs:
    uploads: Cutoff = field(default_factory=Cutoff)
    replies: Cutoff = field(default_factory=Cutoff)
