"""Runs a request's prompts, and sends the answer as JSON or as server-sent events until the client leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tritok.contract.fields import PROMPT_FIELDS, Row
from tritok.errors import RequestError
from tritok.gateway import metrics
from tritok.gateway.catalog import Deployment, ignore_outcome
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.middleware import entry_of
from tritok.gateway.protocols.writer import ReplyWriter, encoded
from tritok.gateway.server import Cutoff
from tritok.preprocessing.validate import size_of
from tritok.serving.events import Event
from tritok.serving.service import run_all

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx gathers the events.
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
# Proxies and clients give up on a connection that is silent for some tens of seconds.
KEEP_ALIVE_SECONDS = 5.0


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(value), status, headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    """Some routes are in both protocols."""
    if scope["path"].startswith("/v1/messages"):
        return True
    return any(name == b"anthropic-version" for name, _ in scope["headers"])


def error_response(error: ApiError, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
    entry = entry_of(scope)
    entry.status, entry.cause = error.status, error.cause
    body = error.body()
    if is_anthropic(scope):
        body = error.anthropic_body() | {"request_id": entry.id}
    return json_response(body, error.status, headers or _ERROR_HEADERS.get(error.status))


class Answer(Response):
    """The status waits until the request is accepted, so that a refusal of a stream is still a 400."""

    def __init__(
        self, batches: AsyncGenerator[list[Event], None], writer: ReplyWriter, cutoff: Cutoff, adapter: str = ""
    ) -> None:
        super().__init__()
        self._adapter = adapter
        # When the first tokens came, and how many they were.
        self._first_tokens: tuple[float, int] | None = None
        self._batches, self._writer, self._cutoff = batches, writer, cutoff
        self._started = False
        self._written_at = time.monotonic()
        self._finish_reason = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._entry = send, entry_of(scope)
        self._entry.is_stream = self._writer.request.stream
        # The body has been read, so the next message can only say that the client has left.
        tasks: list[asyncio.Future[Any]] = [
            asyncio.ensure_future(self._answer(scope, receive)),
            asyncio.ensure_future(receive()),
        ]
        try:
            while not (await asyncio.wait(tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                if self._started and time.monotonic() - self._written_at > KEEP_ALIVE_SECONDS / 2:
                    await self._write(self._writer.keep_alive)
        finally:
            for task in tasks:
                task.cancel()
            tally = self._writer.tally
            self._entry.input_tokens, self._entry.output_tokens = tally.input_tokens, tally.output_tokens
            self._entry.cached_tokens = tally.cached_tokens or 0

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        writer = self._writer
        try:
            async with contextlib.aclosing(self._batches):
                with self._cutoff.applying(), metrics.using_adapter(self._entry.base_model, self._adapter):
                    if writer.request.stream:
                        await self._send_events()
                        return
                    events = [event async for batch in self._batches for event in batch]
                for event in events:
                    self._count(event)
                response = json_response(await writer.answer(events))
                self._entry.status, self._entry.cause = 200, self._finish_reason
        except Exception as error:
            api_error = as_api_error(error, writer.request.client_names)
            response = error_response(api_error, scope)
            if self._started:
                await self._write(writer.frames(writer.error_chunks(api_error)) + writer.stream_end, last=True)
                return
        await response(scope, receive, self._send)

    async def _send_events(self) -> None:
        writer = self._writer
        async for batch in self._batches:
            frames = []
            for event in batch:
                self._count(event)
                frames.append(writer.frames_of(event))
            await self._write(b"".join(frames))
        end = writer.frames(await writer.closing_chunks()) + writer.stream_end
        self._entry.status, self._entry.cause = 200, self._finish_reason
        await self._write(end, last=True)

    def _count(self, event: Event) -> None:
        self._writer.tally.add(event)
        if not event.is_empty and self._first_tokens is None:
            self._entry.note_token()
            self._first_tokens = time.monotonic(), event.output_tokens
        if event.delta.finish_reason:
            self._finish_reason = event.delta.finish_reason
            self._entry.finish_reasons.append(self._finish_reason)
            self._note_pace(event.output_tokens)

    def _note_pace(self, tokens: int) -> None:
        """Notes the time per token of the first sequence to end, since the others may have waited for their turn."""
        entry = self._entry
        if entry.is_stream and self._first_tokens and entry.seconds_per_token is None:
            started, first_tokens = self._first_tokens
            if tokens > first_tokens:
                entry.seconds_per_token = (time.monotonic() - started) / (tokens - first_tokens)

    async def _write(self, data: bytes, last: bool = False) -> None:
        self._written_at = time.monotonic()
        try:
            if not self._started:
                self._started = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        except OSError:
            # Some servers raise when the client has left.
            return


# An engine may still refuse what preprocessing has accepted, and a status cannot be taken back. So a stream's
# headers wait this long for its first token. An engine judges a guide only once it has compiled that.
_REFUSAL_SECONDS, _GUIDE_REFUSAL_SECONDS = 0.25, 10.0
# Each prompt has its own copy of the fields that all share. So where those are large, only a few run at once.
_MOST_BYTES_AT_ONCE = 1 << 19


async def generate(rows: Sequence[Row], deployment: Deployment) -> AsyncGenerator[list[Event], None]:
    """Runs a request's prompts side by side, and yields their events once all are accepted. Closing it stops them.

    Each prompt is sent by itself, since one tensor cannot hold lists of ids that differ in length.
    """
    arrived: list[Event] = []
    unaccepted, silent = set(range(len(rows))), set(range(len(rows)))
    changed = asyncio.Event()
    shared = {name: value for name, value in rows[0].items() if name not in PROMPT_FIELDS}
    turns = asyncio.Semaphore(1 + _MOST_BYTES_AT_ONCE // (1 + size_of([shared])))

    def emit(number: int, event: Event) -> None:
        event.row = number
        arrived.append(event)
        unaccepted.discard(number)
        if silent and not event.is_empty:
            silent.discard(number)
        changed.set()

    async def run(number: int) -> None:
        async with turns:
            await deployment.transport.generate(rows[number], partial(emit, number))

    async def wait_until(condition: Callable[[], object]) -> None:
        while not condition() and not running.done():
            changed.clear()
            await changed.wait()

    with contextlib.ExitStack() as stack:
        try:
            # The engine may finish long before a slow client has read its reply.
            stack.enter_context(deployment.unsent.holding(len(rows)))
        except RequestError as error:
            deployment.transport.metrics.refused(error.cause)
            raise
        running = asyncio.create_task(run_all(run, len(rows)))
        running.add_done_callback(ignore_outcome)
        running.add_done_callback(lambda _: changed.set())
        stack.callback(running.cancel)

        await wait_until(lambda: not unaccepted)
        if silent:
            seconds = _GUIDE_REFUSAL_SECONDS if "guided_decoding_guide_type" in rows[0] else _REFUSAL_SECONDS
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wait_until(lambda: not silent), seconds)
        if silent and running.done():
            running.result()
        while arrived or not running.done():
            await wait_until(lambda: arrived)
            events = arrived.copy()
            arrived.clear()
            if events:
                yield events
        running.result()
