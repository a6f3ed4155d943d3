"""Runs a request's prompts side by side, and gathers their events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tritok.contract.fields import PROMPT_FIELDS, Row
from tritok.errors import RequestError
from tritok.gateway.catalog import Deployment
from tritok.preprocessing.size import size_of
from tritok.serving.events import Event

# An engine may still refuse what preprocessing has accepted, and a status cannot be taken back. So a stream's
# headers wait this long for its first token. An engine judges a guide only once it has compiled that.
_REFUSAL_SECONDS, _GUIDE_REFUSAL_SECONDS = 0.25, 10.0
# Each trip has its own copy of the fields that all share. So where those are large, only a few run at once.
_MOST_BYTES_AT_ONCE = 1 << 19
# A trip that is cancelled may take a while to end, and asyncio keeps only weak references.
_running: set[asyncio.Task[None]] = set()


async def generate(rows: Sequence[Row], deployment: Deployment) -> AsyncGenerator[list[Event], None]:
    """Whatever has arrived, from the time that every prompt has been accepted. Closing it stops the engine.

    Each prompt takes its own trip, since one tensor cannot hold prompts of ids that differ in length.
    """
    arrived: list[Event] = []
    ended: list[asyncio.Task[None]] = []
    unaccepted, silent = set(range(len(rows))), set(range(len(rows)))
    changed = asyncio.Event()
    shared = {name: value for name, value in rows[0].items() if name not in PROMPT_FIELDS}
    turns = asyncio.Semaphore(1 + _MOST_BYTES_AT_ONCE // (1 + size_of([shared])))

    async def follow(number: int) -> None:
        def emit(event: Event) -> None:
            event.row = number
            arrived.append(event)
            unaccepted.discard(number)
            if silent and not event.is_empty:
                silent.discard(number)
            changed.set()

        async with turns:
            await deployment.transport.generate(rows[number], emit)

    def note_end(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        ignore_outcome(task)
        ended.append(task)
        changed.set()

    def stop_waiting() -> None:
        silent.clear()
        changed.set()

    async def wait_while(waiting: set[int]) -> None:
        while waiting and len(ended) < len(tasks):
            changed.clear()
            await changed.wait()
            if waiting:
                _raise_first_failure(ended)

    # The engine may finish long before a slow client has read its reply.
    held = contextlib.ExitStack()
    try:
        held.enter_context(deployment.unsent.holding(len(rows)))
    except RequestError as error:
        deployment.transport.metrics.refused(error.cause)
        raise
    tasks = [asyncio.create_task(follow(number)) for number in range(len(rows))]
    for task in tasks:
        _running.add(task)
        task.add_done_callback(note_end)
    try:
        await wait_while(unaccepted)
        if silent:
            _raise_first_failure(ended)
            timer = asyncio.get_running_loop().call_later(_seconds_to_refuse(rows[0]), stop_waiting)
            try:
                await wait_while(silent)
            finally:
                timer.cancel()
        while True:
            if arrived:
                events = arrived.copy()
                arrived.clear()
                yield events
            # What a trip said before it failed goes first, but the others' events must not put its failure off.
            if ended and not any(tasks[event.row].done() for event in arrived):
                _raise_first_failure(ended)
            if arrived:
                continue
            if len(ended) == len(tasks):
                return
            changed.clear()
            await changed.wait()
    finally:
        held.close()
        for task in tasks:
            task.cancel()


def _seconds_to_refuse(row: Row) -> float:
    if "guided_decoding_guide_type" in row:
        return _GUIDE_REFUSAL_SECONDS
    return _REFUSAL_SECONDS


def _raise_first_failure(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.result()


def ignore_outcome(task: asyncio.Task[Any]) -> None:
    """asyncio logs an exception that nobody has looked at, and those who wait for this task may have left."""
    if not task.cancelled():
        task.exception()
