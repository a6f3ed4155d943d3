"""Runs the gateway on uvicorn, in one process or in several that share a port."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritok.errors import SHUTTING_DOWN, TritokError
from tritok.gateway.errors import ApiError
from tritok.gateway.tls import Certificate
from tritok.triton.launcher.child import raise_open_file_limit

log = logging.getLogger(__name__)

# Longer than a client's or a proxy's idle time, so that they never reuse a connection that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048
_UNREAD_SECONDS = 30
# After a signal, a connection stays open this long for its client's next request, or for more of a body.
_QUIET_SECONDS = 2
# For a client to take the error that ends its reply.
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
    certificate: Certificate | None = None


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
    app = _Draining(plan.make_app(cutoffs))
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        # A request for a WebSocket then reaches its route, which refuses it by name.
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    if plan.certificate:
        config.load()
        config.ssl = plan.certificate.context
    _Server(config, app, cutoffs, plan, parent).run([_listen(plan)])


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


class _Draining:
    """Counts the open requests. Once the drain has begun, each response tells its client to close the connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.has_begun = False
        self.open_requests = 0
        # When a request last ended, or some of a body arrived.
        self.active_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def receive_and_note() -> Message:
            message = await receive()
            self.active_at = time.monotonic()
            return message

        def send_with_close(message: Message) -> Awaitable[None]:
            if self.has_begun and message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            return send(message)

        self.open_requests += 1
        try:
            await self._app(scope, receive_and_note, send_with_close)
        finally:
            self.open_requests -= 1
            self.active_at = time.monotonic()


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, app: _Draining, cutoffs: Cutoffs, plan: Plan, parent: int | None
    ) -> None:
        super().__init__(config)
        self._app = app
        self._cutoffs = cutoffs
        self._drain_seconds, self._certificate = plan.drain_seconds, plan.certificate
        self._parent = parent

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop."""
        # It ticks ten times a second.
        if self._certificate and counter % 10 == 0:
            self._certificate.refresh()
        is_orphan = self._parent is not None and os.getppid() != self._parent
        return await super().on_tick(counter) or is_orphan

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn would close each connection without notice, and its client may be sending the next request."""
        if count := len(self._cutoffs.replies.tasks):
            log.info("The gateway waits up to %d s for its running requests (%d).", self._drain_seconds, count)
        self._app.has_begun, self._app.active_at = True, time.monotonic()
        for server in self.servers:
            server.close()
        for listener in sockets or ():
            listener.close()
        deadline = time.monotonic() + self._drain_seconds
        while time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.1)
            if self._is_drained():
                break
        self._cutoffs.uploads.come()
        self._cutoffs.replies.come()
        await asyncio.sleep(0.1)
        # A reply that has ended may still be on its way to a slow client.
        self.config.timeout_graceful_shutdown = max(int(deadline - time.monotonic()), 0) + _LAST_SECONDS
        if self._certificate and not self._app.open_requests:
            self._stop_reading()
        await super().shutdown(sockets)

    def _stop_reading(self) -> None:
        """To close a connection, TLS waits 30 s for a word that an idle client never sends."""
        for connection in self.server_state.connections:
            if not connection.transport.is_closing():
                number = connection.transport.get_extra_info("socket").fileno()
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(number)) as duplicate:
                    duplicate.shutdown(socket.SHUT_RD)

    def _is_drained(self) -> bool:
        """An idle connection, or a body that has stopped arriving, is waited for only briefly."""
        if self._app.open_requests > len(self._cutoffs.uploads.tasks):
            return False
        return not self.server_state.connections or time.monotonic() - self._app.active_at > _QUIET_SECONDS
