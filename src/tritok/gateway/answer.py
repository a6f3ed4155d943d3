"""Sends an answer as JSON or as server-sent events, and stops working on it when the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.openai_replies import ReplyWriter
from tritok.serving.events import Event

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx gathers the events.
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_DONE = b"data: [DONE]\n\n"


def _encoded(value: Any) -> bytes:
    """In ASCII, since some clients take U+2028 and U+0085 for the end of an event's line."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, _ERROR_HEADERS.get(error.status))


def _frames(values: list[Any]) -> bytes:
    return b"".join([b"data: %s\n\n" % _encoded(value) for value in values])


class Answer(Response):
    """The status waits for the first event, so that a refusal of a stream is still a 400."""

    def __init__(self, batches: AsyncGenerator[list[Event], None], writer: ReplyWriter) -> None:
        super().__init__()
        self._batches, self._writer = batches, writer
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the next message can only say that the client has left.
        tasks: list[asyncio.Future[Any]] = [
            asyncio.ensure_future(self._answer(scope, receive, send)),
            asyncio.ensure_future(receive()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._batches):
                if self._writer.request.stream:
                    await self._send_events(send)
                    return
                events = [event async for batch in self._batches for event in batch]
                response = json_response(self._writer.whole(events))
        except Exception as error:
            api_error = as_api_error(error, self._writer.request.client_names)
            if self._started:
                await self._write(send, _frames([api_error.body()]) + _DONE, last=True)
                return
            response = error_response(api_error)
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async for batch in self._batches:
            await self._write(send, _frames([chunk for event in batch for chunk in self._writer.chunks(event)]))
        await self._write(send, _frames(self._writer.last_chunks()) + _DONE, last=True)

    async def _write(self, send: Send, data: bytes, last: bool = False) -> None:
        # Some servers raise when the client has left.
        with contextlib.suppress(OSError):
            if not self._started:
                self._started = True
                await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": not last})
