"""Runs the gateway on uvicorn, in one process or in several that share a port."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from tritok.errors import SHUTTING_DOWN, TritokError
from tritok.gateway.errors import ApiError
from tritok.triton.launcher.child import raise_open_file_limit

log = logging.getLogger(__name__)

# Longer than a client's or a proxy's idle time, so that they never reuse a connection that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048
_UNREAD_SECONDS = 30
# After a signal: for a body that is still arriving, and for a client to take the error that ends its reply.
_LAST_SECONDS = 1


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


@dataclass(frozen=True)
class Plan:
    make_app: Callable[[Cutoffs], ASGIApp]
    host: str
    port: int
    drain_seconds: int
    workers: int


def run(plan: Plan) -> None:
    """Returns after a signal, when the running requests have ended."""
    raise_open_file_limit()
    if plan.workers == 1:
        _serve(plan, None)
        return
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=_serve, args=(plan, os.getpid())) for _ in range(plan.workers)]
    try:
        for worker in workers:
            worker.start()
        wait([worker.sentinel for worker in workers])
        raise TritokError("A worker of the gateway ended. Stopping, so that a supervisor can start it again.")
    finally:
        running = [worker for worker in workers if worker.is_alive()]
        for worker in running:
            worker.terminate()
        for worker in running:
            worker.join()


def _serve(plan: Plan, parent: int | None) -> None:
    if parent:
        # Uvicorn raises a signal again once it has stopped, and Ctrl-C reaches the workers too.
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    cutoffs = Cutoffs()
    config = uvicorn.Config(
        plan.make_app(cutoffs),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        # A request for a WebSocket then reaches its route, which refuses it by name.
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=plan.drain_seconds + _LAST_SECONDS,
    )
    _Server(config, cutoffs, plan.drain_seconds, parent).run([_listen(plan)])


def _listen(plan: Plan) -> socket.socket:
    """Each worker has its own socket, and the kernel deals new connections out among them."""
    family = socket.AF_INET6 if ":" in plan.host else socket.AF_INET
    listener = socket.create_server(
        (plan.host, plan.port),
        family=family,
        backlog=_BACKLOG,
        reuse_port=plan.workers > 1,
        dualstack_ipv6=plan.host == "::",
    )
    # Connections inherit this. Without it, a token could wait for the client to acknowledge the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel ends a connection whose client has taken no data for this long, and so its request ends too.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, cutoffs: Cutoffs, drain_seconds: int, parent: int | None) -> None:
        super().__init__(config)
        self._cutoffs = cutoffs
        self._drain_seconds = drain_seconds
        self._parent = parent

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop."""
        is_orphan = self._parent is not None and os.getppid() != self._parent
        return await super().on_tick(counter) or is_orphan

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self._cutoffs.replies.tasks):
            log.info("The gateway waits up to %d s for its running requests (%d).", self._drain_seconds, count)
        loop = asyncio.get_running_loop()
        loop.call_later(min(_LAST_SECONDS, self._drain_seconds), self._cutoffs.uploads.come)
        loop.call_later(self._drain_seconds, self._cutoffs.replies.come)
        await super().shutdown(sockets)
