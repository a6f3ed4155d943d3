"""What every route shares: the request's id, the access log, CORS, and reading the body within its limits."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar, cast

import numpy as np
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritok.gateway import metrics
from tritok.gateway.errors import ApiError
from tritok.gateway.server import Cutoff
from tritok.serving import origin
from tritok.serving.access_log import AccessLog, AccessRecord
from tritok.serving.offload.pool import POOL
from tritok.serving.origin import Origin

# Anthropic's SDKs read the second.
_ID_HEADERS = ("x-request-id", "request-id")
_ENTRY = "tritok.entry"
# Probes and routers poll these, and their lines would drown the rest of the log.
_POLLED_ROUTES = ("/health", "/metrics", "/version", "/v1/loads")
# A router calls such routes to place a request, which it then sends whatever they answered.
_PLACING_ENDINGS = ("/render", "/tokenize")


def with_outer_layers(app: ASGIApp, allowed_origins: Sequence[str], access_log: AccessLog) -> ASGIApp:
    if allowed_origins:
        methods, exposed = ["GET", "POST", "DELETE"], [*_ID_HEADERS, "retry-after"]
        app = CORSMiddleware(app, allowed_origins, methods, allow_headers=["*"], expose_headers=exposed)
    return _Following(app, access_log)


def entry_of(scope: Scope) -> AccessRecord:
    """The request's line, for its route to fill in."""
    entry: AccessRecord = scope.setdefault(_ENTRY, AccessRecord("", ""))
    return entry


def is_discovery(scope: Scope) -> bool:
    """Whether a probe or a router may have sent this by itself, so that an error is no client's refusal.

    Routers look for other servers' routes, such as `/server_info`. Those are all outside `/v1/`.
    """
    path = scope["path"]
    if path in _POLLED_ROUTES or path.endswith(_PLACING_ENDINGS):
        return True
    return scope["method"] in ("GET", "HEAD") and not path.startswith("/v1/")


class _Following:
    def __init__(self, app: ASGIApp, access_log: AccessLog) -> None:
        self._app, self._access_log = app, access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        own = Origin.from_client(headers.get(_ID_HEADERS[0], ""), headers.get("traceparent", ""))
        origin.current.set(own)
        entry = entry_of(scope)
        entry.id, entry.method = own.request_id, scope["method"]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name.encode(), own.request_id.encode()) for name in _ID_HEADERS]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED_ROUTES and scope["method"] != "OPTIONS":
                self._access_log.add(entry)
                metrics.count_request(entry)
                if not is_discovery(scope):
                    metrics.count_refusal(entry)


T = TypeVar("T")

# A body within both limits takes a few milliseconds to read.
_SMALL_BODY_BYTES, _FEW_VALUES = 1 << 20, 100_000
# Each value of the JSON takes some tens of bytes, and a list or an object four times that.
_MOST_VALUES = 6_000_000
_READ_SECONDS = 20.0
_IMPORT_READERS = partial(importlib.import_module, "tritok.gateway.app")


class Uploads:
    def __init__(self, max_body_bytes: int, cutoff: Cutoff) -> None:
        self.max_body_bytes = max_body_bytes
        self._cutoff = cutoff
        # Few, so that the memory of large bodies does not add up.
        self._large_bodies = asyncio.Semaphore(2)

    async def read(self, request: Request, read: Callable[[bytes], T]) -> T:
        return await self.parse(request, read, await self.receive(request))

    async def receive(self, request: Request) -> list[bytes]:
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        with self._cutoff.applying():
            async for part in request.stream():
                size += len(part)
                self._check_size(size)
                parts.append(part)
        return parts

    async def parse(self, request: Request, read: Callable[[bytes], T], parts: list[bytes], extra_bytes: int = 0) -> T:
        """`read` is a module's own function, so that a worker can find it. It reads `extra_bytes` beside the body."""
        if sum(map(len, parts)) + extra_bytes <= _SMALL_BODY_BYTES:
            source = b"".join(parts)
            # What is stored has not been counted, and a value may be as short as two bytes.
            if len(source) + extra_bytes <= _FEW_VALUES or _values_in(source) + extra_bytes // 2 <= _FEW_VALUES:
                return read(source)
        return await unless_client_leaves(request, self._read_in_worker(read, parts))

    async def _read_in_worker(self, read: Callable[[bytes], T], parts: Sequence[bytes]) -> T:
        try:
            async with self._large_bodies:
                job = partial(POOL.run, _IMPORT_READERS, _read_large, (read, parts), _READ_SECONDS)
                return cast(T, await POOL.in_thread(job))
        except TimeoutError:
            message = f"The body took over {_READ_SECONDS:g} s to read. Send less."
            raise ApiError(413, message, code="request_too_large") from None

    def _check_size(self, size: int) -> None:
        limit = self.max_body_bytes
        if size > limit:
            message = f"The body is over the limit of {limit} bytes. Send less, or raise --max-body-bytes."
            raise ApiError(413, message, code="request_too_large")


async def unless_client_leaves(request: Request, work: Awaitable[T]) -> T:
    """Awaits work for a request whose body has been read. If the client leaves, it raises `ClientDisconnect`."""
    working = asyncio.ensure_future(work)
    # The next message can only say that the client has left.
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _read_large(_: object, read: Callable[[bytes], T], parts: Sequence[bytes]) -> T:
    """Runs in a worker. What makes a body large by right is media, which has no commas or brackets."""
    source = b"".join(parts)
    if _values_in(source) > _MOST_VALUES:
        raise ApiError(413, "The body has millions of values. Send less.", code="request_too_large")
    return read(source)


def _values_in(source: bytes) -> int:
    """No fewer than the JSON has, where a list or an object counts as four."""
    data = np.frombuffer(source, dtype=np.uint8)
    commas, lists, objects = (int(np.count_nonzero(data == sign)) for sign in b",[{")
    return commas + 4 * (lists + objects)
