"""Sends `ensemble`'s responses from one thread, and notices the clients that left."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tritok.errors import RequestError
from tritok.plan import Prompt
from tritok.triton import tensors
from tritok.triton.driver import Event, sequences_of
from tritok.triton.models import common
from tritok.triton.models.metrics import Metrics
from tritok.triton.tensors import Array

# How often Triton is asked whether a client is still there: after a response, and while there is none.
_BUSY_POLL_SECONDS = 0.015
_QUIET_POLL_SECONDS = 0.1


class Client:
    """One request's way back."""

    def __init__(self, sender: Any) -> None:
        self.sender = sender
        self.rows = 0
        self.arrived = self.polled = time.monotonic()
        self.cancel: Callable[[], object] = lambda: None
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


class Outbox:
    """Sending is the slow step. Text that piles up meanwhile goes out as one event, so no token waits for another."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._changed = threading.Condition(threading.Lock())
        self._clients: set[Client] = set()
        # Used as an ordered set.
        self._ready: dict[Client, None] = {}
        self._closing = False
        self.rows_in_flight = 0
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def open(self, client: Client) -> None:
        with self._changed:
            self._clients.add(client)
            self.rows_in_flight += client.rows

    def clients(self) -> list[Client]:
        with self._changed:
            return list(self._clients)

    def put(self, client: Client, event: Event) -> None:
        with self._changed:
            if event.delta.finish_reason:
                client.unfinished -= 1
            waiting = client.waiting
            for n in range(len(waiting) - 1, -1, -1):
                earlier = waiting[n]
                if (earlier.row, earlier.sequence) == (event.row, event.sequence):
                    if not (client.stream and (earlier.extras or event.extras)):
                        event.delta, event.extras = (
                            earlier.delta.join(event.delta),
                            event.extras or earlier.extras,
                        )
                        del waiting[n]
                    break
            waiting.append(event)
            if client.stream or not client.unfinished:
                self._wake(client)

    def fail(self, client: Client, error: BaseException) -> None:
        with self._changed:
            if client.unfinished and not client.error:
                client.error = error
                self._wake(client)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _wake(self, client: Client) -> None:
        if client not in self._ready and client in self._clients:
            self._ready[client] = None
            self._changed.notify()

    def _run(self) -> None:
        swept = time.monotonic()
        while True:
            with self._changed:
                if not self._ready:
                    if self._closing:
                        return
                    self._changed.wait(_QUIET_POLL_SECONDS)
                client = next(iter(self._ready), None)
                if client:
                    del self._ready[client]
                    events, client.waiting = client.waiting, []
                    if last := bool(client.error or not client.unfinished):
                        self._clients.remove(client)
                        self.rows_in_flight -= client.rows
            try:
                if client:
                    self._deliver(client, events, last)
                if time.monotonic() - swept > _QUIET_POLL_SECONDS:
                    swept = time.monotonic()
                    for other in self.clients():
                        self._poll(other, _QUIET_POLL_SECONDS)
            except Exception as error:
                common.log.error("A response could not be sent: %s", type(error).__name__, exc_info=error)
                if client:
                    client.cancel()

    def _deliver(self, client: Client, events: list[Event], last: bool) -> None:
        error = client.error if last else None
        self._record(client, events, error)
        if client.stream:
            responses = [common.response(_streamed(client, event)) for event in events]
        else:
            responses = [] if error else [common.response(_whole(client, events))]
        if error:
            responses.append(common.error_response(error))
        for answer in responses[: -1 if last else None]:
            client.sender.send(answer)
        if last:
            common.send_last(client.sender, responses[-1])
        else:
            self._poll(client, _BUSY_POLL_SECONDS)

    def _poll(self, client: Client, interval: float) -> None:
        now = time.monotonic()
        if now - client.polled > interval and not client.left:
            client.polled = now
            if client.sender.is_cancelled():
                client.left = True
                client.cancel()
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
