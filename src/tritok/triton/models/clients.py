"""Sends `ensemble`'s responses, and notices the clients that have left."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tritok.contract.messages import Generate, Question
from tritok.errors import RequestError
from tritok.serving import tensors
from tritok.serving.access_log import AccessRecord
from tritok.serving.events import Event, Tally, merge
from tritok.serving.origin import Origin
from tritok.serving.tensors import Array
from tritok.triton.models.responses import Responder

# How often Triton is asked whether a client is still there: after a response, and while there is none.
# Asking costs as much as sending, so the interval grows with the number of clients, up to the last figure.
_BUSY_POLL_SECONDS = 0.015
_QUIET_POLL_SECONDS = 0.2
_MOST_POLL_SECONDS = 0.5


@dataclass(eq=False)
class Client:
    """One request to `ensemble`."""

    responder: Responder
    entry: AccessRecord
    origin: Origin = field(default_factory=Origin)
    # None unless it is another of tritok's processes.
    question: Question | None = None
    prompts: int = 1
    task: asyncio.Task[None] | None = None
    # A stream's events that have not been sent yet.
    pending: list[Event] = field(default_factory=list)
    polled_at: float = field(default_factory=time.monotonic)
    tally: Tally = field(default_factory=Tally)

    @property
    def wants_details(self) -> bool:
        return isinstance(self.question, Generate) and self.question.wants_details

    def note(self, events: Sequence[Event]) -> None:
        for event in events:
            self.tally.add(event)
        self.entry.note_token()
        self.entry.input_tokens, self.entry.output_tokens = self.tally.input_tokens, self.tally.output_tokens

    def note_reply(self, closing: Sequence[Event]) -> None:
        self.note(closing)
        self.entry.status, self.entry.cause = 200, closing[-1].delta.finish_reason

    def fail(self, error: BaseException) -> None:
        self.entry.status, self.entry.cause = 500, "error"
        if isinstance(error, RequestError):
            self.entry.status, self.entry.cause = 400, error.cause
        self.responder.fail(error)


class Clients:
    """Sending is the slow step, so text that piles up meanwhile goes out as one response. No token waits for another.

    Use it on the event loop's thread.
    """

    def __init__(self) -> None:
        self.open: set[Client] = set()
        self._with_pending: list[Client] = []

    def emit(self, client: Client, event: Event) -> None:
        client.note([event])
        if not event.fills_a_tensor and not client.wants_details:
            return
        if not self._with_pending:
            asyncio.get_running_loop().call_soon(self._flush)
        if not client.pending:
            self._with_pending.append(client)
        client.pending.append(event)

    def finish_stream(self, client: Client, closing: Sequence[Event]) -> None:
        client.note_reply(closing)
        *earlier, last = _merged([*client.pending, *closing])
        client.pending = earlier
        self._send_pending(client)
        client.responder.finish(_streamed_outputs(client, last))

    def finish_whole(self, client: Client, events: Sequence[Event]) -> None:
        client.note_reply(events)
        client.responder.finish(_whole_outputs(client, events))

    def fail(self, client: Client, error: BaseException) -> None:
        """The text so far goes first."""
        self._send_pending(client)
        client.fail(error)

    def poll_quiet_clients(self) -> None:
        interval = max(self._poll_interval(), _QUIET_POLL_SECONDS)
        for client in list(self.open):
            self._drop_if_gone(client, interval)

    def _poll_interval(self) -> float:
        return min(_BUSY_POLL_SECONDS * len(self.open), _MOST_POLL_SECONDS)

    def _flush(self) -> None:
        clients, self._with_pending = self._with_pending, []
        interval = self._poll_interval()
        for client in clients:
            self._send_pending(client)
            self._drop_if_gone(client, interval)

    def _send_pending(self, client: Client) -> None:
        events, client.pending = client.pending, []
        try:
            for event in _merged(events):
                client.responder.send(_streamed_outputs(client, event))
        except Exception as error:
            client.fail(error)

    def _drop_if_gone(self, client: Client, interval: float) -> None:
        """Ends the work for a client that has left, or that could not be sent a response."""
        if time.monotonic() - client.polled_at > interval:
            client.polled_at = time.monotonic()
            if client.responder.client_left():
                client.responder.fail(RequestError("The request was cancelled."))
        if client.responder.ended and client.task:
            client.task.cancel()
            client.task = None


def _merged(events: Sequence[Event]) -> list[Event]:
    """Each sequence's events as one, where that loses none of the engine's own outputs."""
    if len(events) < 2 or any(event.extras for event in events):
        return list(events)
    by_sequence: dict[tuple[int, int], list[Event]] = {}
    for event in events:
        by_sequence.setdefault((event.row, event.sequence), []).append(event)
    return [merge(own) for own in by_sequence.values()]


def _streamed_outputs(client: Client, event: Event) -> dict[str, Array]:
    outputs = tensors.reply_tensors([event.delta], event.omit) | event.extras
    if client.wants_details:
        outputs["tool_calls"] = tensors.strings([event.details()])
    if client.prompts > 1:
        outputs["batch_index"] = np.array([[event.row]], dtype=np.int32)
    if event.sequences > 1:
        outputs["sequence_index"] = np.array([[event.sequence]], dtype=np.int32)
    return outputs


def _whole_outputs(client: Client, events: Sequence[Event]) -> dict[str, Array]:
    outputs = tensors.reply_tensors([event.delta for event in events], events[0].omit)
    if client.wants_details:
        outputs["tool_calls"] = tensors.strings(event.details() for event in events)
    extras: list[list[dict[str, Array]]] = [[] for _ in range(client.prompts)]
    for event in events:
        if event.extras:
            extras[event.row].append({name: array[0] for name, array in event.extras.items()})
    if all(extras):
        outputs |= tensors.join_outputs(extras)
    return outputs
