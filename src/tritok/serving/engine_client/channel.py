"""A small gRPC client, which runs on the event loop's own thread.

grpcio hands each message across three threads, which costs more than all else that tritok does with a token. Here
one read of the socket delivers every message that is waiting.
"""

from __future__ import annotations

import asyncio
import struct
import time
from collections import deque
from typing import cast
from urllib.parse import unquote

import hpack

from tritok.serving.engine_client import http2

# gRPC's statuses.
UNKNOWN, INVALID_ARGUMENT, NOT_FOUND, UNAVAILABLE = 2, 3, 5, 14

_OUR_WINDOW = 1 << 26
_LAST_STREAM_ID = 1 << 30
# A gRPC message is a flag, its length in four bytes, and its content.
_PREFIX_BYTES = 5
# The most that is framed at once, so that a large message keeps the loop from its streams only briefly.
_MOST_BYTES_AT_ONCE = 1 << 20
# An engine sends one step's responses one by one, and waking for each costs more than reading it. So with this many
# calls open, a small read that closely follows another is followed by a pause, in which the rest gather.
_MANY_CALLS, _SMALL_READ_BYTES = 8, 1 << 14
_GATHER_SECONDS = 0.004
# With calls open, a connection that has been silent for the first number of seconds is asked for a sign of life, and
# after the second it counts as lost. HTTP/2's own PING would not do: gRPC hangs up on a client that often sends one.
PROBE_SECONDS, SILENT_SECONDS = 2, 8
_PROBE = "/inference.GRPCInferenceService/ServerLive"


class CallError(Exception):
    """A call has ended. `status` is the server's, or `UNAVAILABLE` where the connection broke."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Call:
    """One gRPC call."""

    def __init__(self, channel: Channel, stream_id: int, window: int) -> None:
        self.stream_id = stream_id
        # Why the call is over, once it is.
        self.error: Exception | None = None
        # Those that have arrived, and have not been taken.
        self.messages: deque[bytes] = deque()
        self.unsent: deque[memoryview] = deque()
        self.half_closed = False
        # Flow control: the bytes that may still be sent, and those received since the server was last given room.
        self.window = window
        self.received = 0
        # It is set for each message, and at the end.
        self.changed = asyncio.Event()
        self._channel = channel
        self._ignores_messages = False
        self._partial = bytearray()

    def send(self, message: bytes, last: bool = False) -> None:
        """With `last`, our side of the call ends. Once the call is over this does nothing, and `receive` says why."""
        if self.error or self.half_closed:
            return
        self.unsent.append(memoryview(b"\0" + len(message).to_bytes(4, "big") + message))
        self.half_closed = last
        self._channel.transmit(self)

    async def receive(self) -> bytes:
        """The next message. After the last, it raises the call's `error`."""
        while not self.messages:
            if self.error:
                raise self.error
            self.changed.clear()
            await self.changed.wait()
        return self.messages.popleft()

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
            self.messages.append(bytes(self._partial[_PREFIX_BYTES:end]))
            del self._partial[:end]
            self.changed.set()

    def end(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
        self._ignores_messages = True
        self.changed.set()


class Channel(asyncio.Protocol):
    """One connection, without TLS. Once it is no longer `usable`, its running calls may still finish."""

    def __init__(self) -> None:
        self.usable = True
        self.calls: dict[int, Call] = {}
        self._loop = asyncio.get_running_loop()
        self._next_id = 1
        self._settings = dict(http2.DEFAULT_SETTINGS)
        # Flow control for the whole connection, as for each call.
        self._window = self._settings[http2.FIRST_WINDOW]
        self._received = 0
        self._unread = b""
        self._unwritten: list[bytes] = []
        self._header_decoder = hpack.Decoder()
        self._header_block = b""
        self._headers_end_the_call = False
        # Set when the server has sent its settings, or has turned out not to be one.
        self._greeted = asyncio.Event()
        self._socket_is_full = False
        self._read_at = 0.0
        # Calls that have more to send.
        self._waiting: set[Call] = set()
        self._silent_seconds = 0
        self._is_going_away = False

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
        return self.usable and len(self.calls) < self._settings[http2.MAX_STREAMS]

    def open(self, path: str, traceparent: str = "") -> Call:
        call = self.calls[self._next_id] = Call(self, self._next_id, self._settings[http2.FIRST_WINDOW])
        # A client's streams have the odd numbers.
        self._next_id += 2
        if self._next_id > _LAST_STREAM_ID:
            self.usable = False
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        if traceparent:
            headers["traceparent"] = traceparent
        self._unwritten.append(http2.headers_frame(call.stream_id, headers))
        return call

    def transmit(self, call: Call) -> None:
        """Sends as much as flow control and the socket allow. The rest follows when there is room."""
        self._waiting.discard(call)
        if call.stream_id not in self.calls:
            return
        budget = _MOST_BYTES_AT_ONCE
        while call.unsent and not self._socket_is_full:
            size = min(len(call.unsent[0]), call.window, self._window, self._settings[http2.MAX_FRAME_BYTES], budget)
            if size <= 0:
                break
            data = call.unsent.popleft()
            if len(data) > size:
                call.unsent.appendleft(data[size:])
            self._unwritten.append(http2.frame(http2.DATA, 0, call.stream_id, data[:size]))
            call.window -= size
            self._window -= size
            budget -= size
        if call.unsent:
            self._waiting.add(call)
            if not budget:
                self._loop.call_soon(self._transmit_waiting)
        elif call.half_closed:
            self._unwritten.append(http2.frame(http2.DATA, http2.END_STREAM, call.stream_id))
        self._flush()

    def reset(self, call: Call) -> None:
        if call.stream_id in self.calls:
            self._unwritten.append(http2.number_frame(http2.RESET, call.stream_id, http2.CANCELLED))
            self._flush()
            self._finish(call.stream_id, CallError(UNKNOWN, "The call was cancelled."))

    def close(self) -> None:
        self.usable = False
        self._transport.close()

    def close_when_idle(self) -> None:
        self.usable = False
        self._close_if_drained()

    def _watch_for_silence(self) -> None:
        """Runs each second. It counts its own runs, so a pause of this process is not taken for the server's."""
        if self._transport.is_closing():
            return
        self._loop.call_later(1, self._watch_for_silence)
        self._silent_seconds = self._silent_seconds + 1 if self.calls else 0
        if self._is_going_away:
            # A server that shuts down takes no new call, and ends the connection by itself.
            return
        if self._silent_seconds == PROBE_SECONDS:
            self.open(_PROBE).send(b"", last=True)
        elif self._silent_seconds >= SILENT_SECONDS:
            self.connection_lost(TimeoutError(f"it was silent for {SILENT_SECONDS} s"))
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        settings = http2.settings_frame({http2.ENABLE_PUSH: 0, http2.FIRST_WINDOW: _OUR_WINDOW})
        self._unwritten += [http2.PREFACE, settings, http2.number_frame(http2.WINDOW_UPDATE, 0, _OUR_WINDOW)]
        self._flush()
        self._watch_for_silence()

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
        self._silent_seconds = 0
        try:
            frames, self._unread = http2.split_frames(self._unread + data)
            for frame in frames:
                self._handle(*frame)
        except (ValueError, struct.error, hpack.HPACKError) as error:
            self.connection_lost(error)
            self.close()
            return
        self._transmit_waiting()
        self._flush()
        self._let_responses_gather(len(data))

    def _let_responses_gather(self, read_bytes: int) -> None:
        earlier, self._read_at = self._read_at, time.monotonic()
        if len(self.calls) < _MANY_CALLS or read_bytes > _SMALL_READ_BYTES or self._waiting:
            return
        if self._read_at - earlier < 2 * _GATHER_SECONDS and not self._transport.is_closing():
            self._transport.pause_reading()
            self._loop.call_later(_GATHER_SECONDS, self._resume_reading)

    def _resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _handle(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        call = self.calls.get(stream_id)
        if kind == http2.DATA:
            self._received = self._give_room(0, self._received + len(payload))
            if call:
                call.received = self._give_room(stream_id, call.received + len(payload))
                call.take_data(http2.content_of(kind, flags, payload))
                if flags & http2.END_STREAM:
                    self._end_call(call, {})
        elif kind in (http2.HEADERS, http2.CONTINUATION):
            self._take_headers(kind, flags, call, payload)
        elif kind == http2.WINDOW_UPDATE and call:
            call.window += http2.number_in(payload)
        elif kind == http2.WINDOW_UPDATE and not stream_id:
            self._window += http2.number_in(payload)
        elif kind == http2.RESET:
            self._finish(stream_id, CallError(UNKNOWN, "Triton cancelled the call."))
        elif kind == http2.PING and not flags & http2.ACK:
            self._unwritten.append(http2.frame(http2.PING, http2.ACK, 0, payload))
        elif kind == http2.SETTINGS and not flags & http2.ACK:
            self._take_settings(http2.settings_in(payload))
        elif kind == http2.GO_AWAY:
            self._drain(last_served=http2.number_in(payload))

    def _give_room(self, stream_id: int, received: int) -> int:
        """Once half of our window is used. Returns how much of it stays used."""
        if received < _OUR_WINDOW // 2:
            return received
        self._unwritten.append(http2.number_frame(http2.WINDOW_UPDATE, stream_id, received))
        return 0

    def _take_headers(self, kind: int, flags: int, call: Call | None, payload: bytes) -> None:
        if kind == http2.HEADERS:
            self._header_block, self._headers_end_the_call = b"", bool(flags & http2.END_STREAM)
        self._header_block += http2.content_of(kind, flags, payload)
        if flags & http2.END_HEADERS:
            # Every block is decoded, since later ones refer to it.
            headers = {str(name): str(value) for name, value in self._header_decoder.decode(self._header_block)}
            if call and self._headers_end_the_call:
                self._end_call(call, headers)

    def _end_call(self, call: Call, trailers: dict[str, str]) -> None:
        """The server has ended it. Its stream counts against the server's limit until we end it too."""
        if call.unsent or not call.half_closed:
            self._unwritten.append(http2.frame(http2.DATA, http2.END_STREAM, call.stream_id))
        reason = unquote(trailers.get("grpc-message", "")) or "Triton ended the call without an answer."
        self._finish(call.stream_id, CallError(int(trailers.get("grpc-status", UNKNOWN)), reason))

    def _take_settings(self, settings: dict[int, int]) -> None:
        earlier = self._settings[http2.FIRST_WINDOW]
        self._settings |= settings
        for call in self.calls.values():
            call.window += self._settings[http2.FIRST_WINDOW] - earlier
        self._unwritten.append(http2.frame(http2.SETTINGS, http2.ACK, 0))
        self._greeted.set()

    def _drain(self, last_served: int) -> None:
        """A server that shuts down still finishes the calls that it has."""
        self.usable, self._is_going_away = False, True
        for stream_id in list(self.calls):
            if stream_id > last_served:
                self._finish(stream_id, CallError(UNAVAILABLE, "Triton is shutting down."))
        self._close_if_drained()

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
        data, self._unwritten = b"".join(self._unwritten), []
        if data and not self._transport.is_closing():
            self._transport.write(data)
