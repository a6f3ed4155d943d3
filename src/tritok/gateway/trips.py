"""Runs a request's prompts side by side, and gathers their events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tritok.fields import Row
from tritok.gateway.ways import Way
from tritok.preprocessing.size import size_of
from tritok.serving.events import Event

# An engine may still refuse what preprocessing has accepted, and a status cannot be taken back. So a stream's
# headers wait this long for its first token. An engine judges a guide only once it has compiled that.
_REFUSAL_SECONDS, _GUIDE_REFUSAL_SECONDS = 0.25, 10.0
# Each trip has its own copy of the fields that all share. So where those are large, only a few run at once.
_MOST_BYTES_AT_ONCE = 2 << 20
# A trip that is cancelled may take a while to end, and asyncio keeps only weak references.
_running: set[asyncio.Task[None]] = set()


async def generate(rows: Sequence[Row], way: Way) -> AsyncGenerator[list[Event], None]:
    """Whatever has arrived, from the time that every prompt has been accepted. Closing it stops the engine.

    Each prompt takes its own trip, since one tensor cannot hold prompts of ids that differ in length.
    """
    arrived: list[Event] = []
    unaccepted, silent = set(range(len(rows))), set(range(len(rows)))
    changed = asyncio.Event()
    turns = asyncio.Semaphore(1 + _MOST_BYTES_AT_ONCE // (1 + size_of(rows[:1])))

    async def follow(number: int) -> None:
        def emit(event: Event) -> None:
            event.row = number
            arrived.append(event)
            unaccepted.discard(number)
            if silent and not event.is_empty:
                silent.discard(number)
            changed.set()

        try:
            async with turns:
                await way.generate(rows[number], emit)
        finally:
            changed.set()

    async def wait_while(waiting: set[int]) -> None:
        while waiting and not all(task.done() for task in tasks):
            changed.clear()
            await changed.wait()
            if waiting:
                _raise_first_failure(tasks)

    tasks = [asyncio.create_task(follow(number)) for number in range(len(rows))]
    for task in tasks:
        _running.add(task)
        task.add_done_callback(_running.discard)
        task.add_done_callback(ignore_outcome)
    try:
        await wait_while(unaccepted)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait_while(silent), _seconds_to_refuse(rows[0]))
        if silent:
            _raise_first_failure(tasks)
        while True:
            changed.clear()
            ended = [task for task in tasks if task.done()]
            if arrived:
                events = arrived.copy()
                arrived.clear()
                yield events
            _raise_first_failure(ended)
            if len(ended) == len(tasks):
                return
            await changed.wait()
    finally:
        for task in tasks:
            task.cancel()


def _seconds_to_refuse(row: Row) -> float:
    if "guided_decoding_guide_type" in row:
        return _GUIDE_REFUSAL_SECONDS
    return _REFUSAL_SECONDS


def _raise_first_failure(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        if task.done():
            task.result()


def ignore_outcome(task: asyncio.Task[Any]) -> None:
    """asyncio logs an exception that nobody has looked at, and those who wait for this task may have left."""
    if not task.cancelled():
        task.exception()
