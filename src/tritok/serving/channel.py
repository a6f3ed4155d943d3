"""A small gRPC client on `h2`, which runs on the event loop's own thread.

grpcio hands each message across three threads, which costs more than all else that tritok does with a token. Here
one read of the socket delivers every message that is waiting.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from typing import cast
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes, Settings

# gRPC's statuses.
OK, UNKNOWN, INVALID_ARGUMENT, NOT_FOUND, UNAVAILABLE = 0, 2, 3, 5, 14

_OUR_WINDOW = 1 << 26
_LAST_STREAM_ID = 1 << 30
# A gRPC message is a flag, its length in four bytes, and its content.
_PREFIX_BYTES = 5
# The most that is framed at once, so that a large message keeps the loop from its streams only briefly.
_MOST_BYTES_AT_ONCE = 1 << 20


class CallError(Exception):
    """A call has ended. `status` is the server's, or `UNAVAILABLE` where the connection broke."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Call:
    """One gRPC call."""

    def __init__(self, channel: Channel, stream_id: int) -> None:
        self.stream_id = stream_id
        # Why the call is over, once it is.
        self.error: Exception | None = None
        self.unsent: deque[memoryview] = deque()
        self.half_closed = False
        self._channel = channel
        self._ignores_messages = False
        self._partial = bytearray()
        self._messages: deque[bytes] = deque()
        self._arrival = asyncio.Event()

    def send(self, message: bytes, last: bool = False) -> None:
        """With `last`, our side of the call ends. Once the call is over this does nothing, and `receive` says why."""
        if self.error or self.half_closed:
            return
        self.unsent.append(memoryview(b"\0" + len(message).to_bytes(4, "big") + message))
        self.half_closed = last
        self._channel.transmit(self)

    async def receive(self) -> bytes:
        """The next message. After the last, it raises the call's `error`."""
        while not self._messages:
            if self.error:
                raise self.error
            await self.wait()
        return self._messages.popleft()

    @property
    def has_news(self) -> bool:
        """Whether `receive` would not wait."""
        return bool(self._messages or self.error)

    async def wait(self) -> None:
        """Until the next message, the call's end or `wake`."""
        self._arrival.clear()
        await self._arrival.wait()

    def wake(self) -> None:
        self._arrival.set()

    def hang_up(self) -> None:
        """Ends our side. The server still gets what was sent, and its answers are dropped."""
        self._ignores_messages = True
        if not self.half_closed:
            self.half_closed = True
            self._channel.transmit(self)

    def cancel(self) -> None:
        self._channel.reset(self)

    def take_data(self, data: bytes) -> None:
        if self._ignores_messages:
            return
        self._partial += data
        while len(self._partial) >= _PREFIX_BYTES:
            end = _PREFIX_BYTES + int.from_bytes(self._partial[1:_PREFIX_BYTES], "big")
            if len(self._partial) < end:
                break
            self._messages.append(bytes(self._partial[_PREFIX_BYTES:end]))
            del self._partial[:end]
            self._arrival.set()

    def end(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
        self._ignores_messages = True
        self._arrival.set()


class _DrainingStateMachine(H2ConnectionStateMachine):
    """h2 takes GOAWAY for the end of a connection. But a server that shuts down still finishes its running calls."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        if input_ is ConnectionInputs.RECV_GOAWAY:
            return []
        return super().process_input(input_)


class Channel(asyncio.Protocol):
    """One connection, without TLS. Once it is no longer `usable`, its running calls may still finish."""

    def __init__(self) -> None:
        self.usable = True
        self.calls: dict[int, Call] = {}
        self._http = H2Connection(H2Configuration(header_encoding="utf-8"))
        self._http.state_machine = _DrainingStateMachine()
        self._http.local_settings = Settings(
            initial_values={SettingCodes.ENABLE_PUSH: 0, SettingCodes.INITIAL_WINDOW_SIZE: _OUR_WINDOW}
        )
        # Set when the server has sent its settings, or has turned out not to be one.
        self._greeted = asyncio.Event()
        self._socket_is_full = False
        # Calls that have more to send.
        self._waiting: set[Call] = set()

    @classmethod
    async def connect(cls, address: str) -> Channel:
        """Raises `OSError`."""
        host, _, port = address.rpartition(":")
        _, channel = await asyncio.get_running_loop().create_connection(cls, host.strip("[]"), int(port))
        try:
            await channel._greeted.wait()
        except asyncio.CancelledError:
            channel.close()
            raise
        if not channel.usable:
            raise ConnectionError("that port does not speak plain gRPC")
        return channel

    @property
    def has_room(self) -> bool:
        """Whether the server allows one more call on this connection."""
        return self.usable and len(self.calls) < self._http.remote_settings.max_concurrent_streams

    def open(self, path: str, traceparent: str = "") -> Call:
        stream_id = self._http.get_next_available_stream_id()
        if stream_id > _LAST_STREAM_ID:
            self.usable = False
        headers = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "localhost")]
        if traceparent:
            headers.append(("traceparent", traceparent))
        self._http.send_headers(stream_id, [*headers, ("content-type", "application/grpc"), ("te", "trailers")])
        self.calls[stream_id] = Call(self, stream_id)
        return self.calls[stream_id]

    def transmit(self, call: Call) -> None:
        """Sends as much as flow control and the socket allow. The rest follows when there is room."""
        self._waiting.discard(call)
        if call.stream_id not in self.calls:
            return
        budget = _MOST_BYTES_AT_ONCE
        while call.unsent and not self._socket_is_full:
            window = self._http.local_flow_control_window(call.stream_id)
            size = min(window, self._http.max_outbound_frame_size, budget)
            if size <= 0:
                break
            data = call.unsent.popleft()
            if len(data) > size:
                call.unsent.appendleft(data[size:])
            self._http.send_data(call.stream_id, bytes(data[:size]))
            budget -= min(size, len(data))
        if call.unsent:
            self._waiting.add(call)
            if not budget:
                asyncio.get_running_loop().call_soon(self._transmit_waiting)
        elif call.half_closed:
            self._http.end_stream(call.stream_id)
        self._flush()

    def reset(self, call: Call) -> None:
        if call.stream_id in self.calls:
            self._http.reset_stream(call.stream_id, ErrorCodes.CANCEL)
            self._flush()
            self._finish(call.stream_id, CallError(UNKNOWN, "The call was cancelled."))

    def close(self) -> None:
        self.usable = False
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.initiate_connection()
        self._http.increment_flow_control_window(_OUR_WINDOW)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable = False
        self._greeted.set()
        for stream_id in list(self.calls):
            self._finish(stream_id, CallError(UNAVAILABLE, f"The connection was lost ({exc or 'it was closed'})."))

    def pause_writing(self) -> None:
        self._socket_is_full = True

    def resume_writing(self) -> None:
        self._socket_is_full = False
        self._transmit_waiting()

    def data_received(self, data: bytes) -> None:
        try:
            received = self._http.receive_data(data)
        except H2Error as error:
            self.connection_lost(error)
            self.close()
            return
        for event in received:
            self._handle(event)
        self._transmit_waiting()
        self._flush()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if call := self.calls.get(event.stream_id):
                call.take_data(event.data)
        elif isinstance(event, (events.ResponseReceived, events.TrailersReceived)):
            if event.stream_ended:
                headers = {str(name): str(value) for name, value in event.headers}
                reason = unquote(headers.get("grpc-message", "")) or "Triton ended the call without an answer."
                self._end_our_side(event.stream_id)
                self._finish(event.stream_id, CallError(int(headers.get("grpc-status", UNKNOWN)), reason))
        elif isinstance(event, (events.StreamEnded, events.StreamReset)):
            self._end_our_side(event.stream_id)
            self._finish(event.stream_id, CallError(UNKNOWN, "Triton cancelled the call."))
        elif isinstance(event, events.RemoteSettingsChanged):
            self._greeted.set()
        elif isinstance(event, events.ConnectionTerminated):
            self.usable = False
            for stream_id in list(self.calls):
                if stream_id > (event.last_stream_id or 0):
                    self._finish(stream_id, CallError(UNAVAILABLE, "Triton is shutting down."))
            self._close_if_drained()

    def _end_our_side(self, stream_id: int) -> None:
        """The server has ended a call. Its stream counts against the server's limit until we end it too."""
        call = self.calls.get(stream_id)
        if call and (call.unsent or not call.half_closed):
            with contextlib.suppress(StreamClosedError):
                self._http.end_stream(stream_id)

    def _transmit_waiting(self) -> None:
        # The shortest goes first, so that a large prompt holds up no small one.
        for call in sorted(self._waiting, key=lambda call: sum(map(len, call.unsent))):
            self.transmit(call)

    def _finish(self, stream_id: int, error: CallError) -> None:
        if call := self.calls.pop(stream_id, None):
            self._waiting.discard(call)
            call.unsent.clear()
            call.end(error)
            self._close_if_drained()

    def _close_if_drained(self) -> None:
        if not self.usable and not self.calls:
            self._transport.close()

    def _flush(self) -> None:
        data = self._http.data_to_send()
        if data and not self._transport.is_closing():
            self._transport.write(data)
