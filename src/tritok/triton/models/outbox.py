"""Sends `ensemble`'s responses, and notices the clients that left."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from tritok.errors import RequestError
from tritok.prompt import Prompt
from tritok.serving import tensors
from tritok.serving.service import Event, sequences_of
from tritok.serving.tensors import Array
from tritok.triton.models.metrics import Metrics
from tritok.triton.models.responses import Responder

# How often Triton is asked whether a client is still there: after a response, and while there is none.
# Asking costs as much as sending, so the first is shared among all clients.
_BUSY_POLL_SECONDS = 0.015
QUIET_POLL_SECONDS = 0.2


class Client:
    """One request's way back."""

    def __init__(self, responder: Responder) -> None:
        self.responder = responder
        self.rows = 0
        self.arrived = self.polled = time.monotonic()
        self.task: asyncio.Task[None] | None = None
        self.stream = self.answered = self.left = False
        self.sequences = [1]
        self.omit: Sequence[str] = ()
        self.waiting: list[Event] = []
        self.unfinished = 1
        self.error: BaseException | None = None

    def expect(self, prompts: list[Prompt]) -> None:
        self.stream, self.omit = prompts[0].stream, prompts[0].reply.omit
        self.sequences = [sequences_of(prompt) for prompt in prompts]
        self.unfinished = sum(self.sequences)

    def close(self) -> None:
        """Ends the work for this client, which cancels the engine's request if that is still running."""
        if self.task:
            self.task.cancel()
        self.task = self.error = None


class Outbox:
    """Sending is the slow step. Text that piles up meanwhile goes out as one event; no token waits for another.

    Use it on the event loop's thread.
    """

    def __init__(self, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._metrics = metrics
        self._loop = loop
        self.clients: set[Client] = set()
        self.rows_in_flight = 0
        # Used as an ordered set.
        self._ready: dict[Client, None] = {}

    def open(self, client: Client) -> None:
        self.clients.add(client)
        self.rows_in_flight += client.rows

    def put(self, client: Client, event: Event) -> None:
        if event.delta.finish_reason:
            client.unfinished -= 1
        waiting = client.waiting
        for n in range(len(waiting) - 1, -1, -1):
            earlier = waiting[n]
            if earlier.row == event.row and earlier.sequence == event.sequence:
                if not (client.stream and (earlier.extras or event.extras)):
                    event.delta, event.extras = earlier.delta.join(event.delta), event.extras or earlier.extras
                    del waiting[n]
                break
        waiting.append(event)
        if client.stream or not client.unfinished:
            self._schedule(client)

    def fail(self, client: Client, error: BaseException) -> None:
        if client.unfinished and not client.error:
            client.error = error
            self._schedule(client)

    def poll_quiet_clients(self) -> None:
        for client in list(self.clients):
            self._poll(client, QUIET_POLL_SECONDS)

    def flush(self) -> None:
        ready, self._ready = self._ready, {}
        for client in ready:
            events, client.waiting = client.waiting, []
            try:
                self._deliver(client, events, last=bool(client.error or not client.unfinished))
            except Exception as error:
                client.responder.fail(error)
            if client.responder.ended:
                self.clients.remove(client)
                self.rows_in_flight -= client.rows
                client.close()

    def _schedule(self, client: Client) -> None:
        if client in self.clients:
            if not self._ready:
                self._loop.call_soon(self.flush)
            self._ready[client] = None

    def _deliver(self, client: Client, events: list[Event], last: bool) -> None:
        error = client.error if last else None
        self._record(client, events, error)
        if client.stream:
            responses = [_streamed(client, event) for event in events]
        else:
            responses = [] if error else [_whole(client, events)]
        for outputs in responses[: -1 if last and not error else None]:
            client.responder.send(outputs)
        if error:
            client.responder.fail(error)
        elif last:
            client.responder.finish(responses[-1])
        else:
            self._poll(client, min(_BUSY_POLL_SECONDS * len(self.clients), QUIET_POLL_SECONDS))

    def _poll(self, client: Client, interval: float) -> None:
        now = time.monotonic()
        if now - client.polled > interval and not client.left:
            client.polled = now
            if client.responder.client_left():
                client.left = True
                self.fail(client, RequestError("The request was cancelled.", cause=""))

    def _record(self, client: Client, events: list[Event], error: BaseException | None) -> None:
        if events and not client.answered:
            client.answered = True
            self._metrics.observe("time_to_first_token_seconds", time.monotonic() - client.arrived)
        for event in events:
            if event.delta.finish_reason:
                self._metrics.count("output_tokens_total", event.delta.num_output_tokens)
                self._metrics.count("finished_total", reason=event.delta.finish_reason)
        if client.left and error:
            self._metrics.count("finished_total", reason="cancelled")
        elif isinstance(error, RequestError):
            if error.cause:
                self._metrics.count("refusals_total", cause=error.cause)
        elif error:
            self._metrics.count("finished_total", reason="error")


def _streamed(client: Client, event: Event) -> dict[str, Array]:
    outputs = tensors.reply_tensors([event.delta], client.omit) | event.extras
    if len(client.sequences) > 1:
        outputs["batch_index"] = np.array([[event.row]], dtype=np.int32)
    if client.sequences[event.row] > 1:
        outputs["sequence_index"] = np.array([[event.sequence]], dtype=np.int32)
    return outputs


def _whole(client: Client, events: list[Event]) -> dict[str, Array]:
    events.sort(key=lambda event: (event.row, event.sequence))
    outputs = tensors.reply_tensors([event.delta for event in events], client.omit)
    if any(event.extras for event in events):
        rows = [
            [{name: array[0] for name, array in e.extras.items()} for e in events if e.row == row and e.extras] or [{}]
            for row in range(len(client.sequences))
        ]
        outputs |= tensors.join_outputs(rows)
    return outputs
