"""Takes in a request's body within its limits, and reads a large one where that holds up no stream."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from starlette.requests import Request

from tritok.gateway.cutoff import Cutoff
from tritok.gateway.errors import ApiError
from tritok.workers import Workers

T = TypeVar("T")

# A larger body may take over a few milliseconds to read.
_SMALL_BODY_BYTES = 1 << 18
# Each value of the JSON takes some tens of bytes, and a list or an object four times that.
_MOST_VALUES = 6_000_000
_READ_SECONDS = 20.0


class Uploads:
    """Make it before any thread starts."""

    def __init__(self, max_body_bytes: int, cutoff: Cutoff) -> None:
        self._max_body_bytes = max_body_bytes
        self._cutoff = cutoff
        self._workers = Workers(_read_large)
        # Few, so that the memory of large bodies does not add up.
        self._threads = ThreadPoolExecutor(2, "uploads")

    async def read(self, request: Request, read: Callable[[bytes], T]) -> T:
        """`read` is a module's own function, so that a worker can find it."""
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        with self._cutoff.applying():
            async for part in request.stream():
                size += len(part)
                self._check_size(size)
                parts.append(part)
        if size <= _SMALL_BODY_BYTES:
            return read(b"".join(parts))
        return cast(T, await self._read_in_worker(request, read, parts))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    async def _read_in_worker(self, request: Request, read: Callable[[bytes], Any], parts: Sequence[bytes]) -> Any:
        has_left = threading.Event()
        # The body has arrived, so the next message can only say that the client has left.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: has_left.set())
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, self._workers.run, (read, parts), _READ_SECONDS, has_left.is_set
            )
        except TimeoutError:
            message = f"The body took over {_READ_SECONDS:g} s to read. Send less."
            raise ApiError(413, message, code="request_too_large") from None
        finally:
            leaving.cancel()

    def _check_size(self, size: int) -> None:
        limit = self._max_body_bytes
        if size > limit:
            message = f"The body is over the limit of {limit} bytes. Send less, or raise --max-body-bytes."
            raise ApiError(413, message, code="request_too_large")


def _read_large(read: Callable[[bytes], Any], parts: Sequence[bytes]) -> Any:
    """Runs in a worker. What makes a body large by right is media, which has no commas or brackets."""
    source = b"".join(parts)
    if source.count(b",") + 4 * (source.count(b"[") + source.count(b"{")) > _MOST_VALUES:
        raise ApiError(413, "The body has millions of values. Send less.", code="request_too_large")
    return read(source)
