"""A small gRPC client for Triton's loopback port, on the event loop's own thread (HTTP/2, RFC 9113).

grpcio hands each message across three threads, and h2 spends longer on a frame than the rest of tritok spends on a
token. Here one read of the socket delivers every message that is waiting.
"""

from __future__ import annotations

import asyncio
import struct
from collections import deque
from functools import cache
from typing import cast
from urllib.parse import unquote

import hpack

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# A frame starts with its length (3 bytes) and type (1), its flags, and its stream.
_HEAD = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
_CANCEL = 8
_DEFAULT_WINDOW, _DEFAULT_FRAME_SIZE = 65_535, 16_384
_OUR_WINDOW = 1 << 26
_MOST_STREAM_ID = 1 << 30
# gRPC's status for an error of no known kind.
_UNKNOWN = 2
# A gRPC message is a flag, its length in four bytes, and its content.
_PREFIX = 5


def _frame(kind: int, flags: int, stream_id: int, payload: bytes | memoryview = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


@cache
def _request_headers(path: str) -> bytes:
    """Never indexed, so the same bytes serve every call."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    return hpack.Encoder().encode([(name, value, True) for name, value in headers.items()], huffman=False)


def _number(payload: bytes) -> int:
    return int.from_bytes(payload[:4], "big") & 0x7FFFFFFF


class Call:
    """One gRPC call. When it breaks or ends, `send` and `receive` raise `ConnectionError`."""

    def __init__(self, channel: Channel, stream_id: int, window: int) -> None:
        self._channel = channel
        self.stream_id = stream_id
        # Why the call is over, and gRPC's status if the server gave one.
        self.ended = ""
        self.status = 0
        self.unsent = memoryview(b"")
        self.last = self._abandoned = False
        # Flow control: bytes that may still be sent, and bytes received since the server was last told.
        self.window = window
        self.received = 0
        self._partial = bytearray()
        self._messages: deque[bytes] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def send(self, message: bytes, last: bool = False) -> None:
        """`last` ends our side of the call."""
        if self.ended:
            raise ConnectionError(self.ended)
        self.unsent = memoryview(b"".join([self.unsent, b"\0", len(message).to_bytes(4, "big"), message]))
        self.last = last
        self._channel.transmit(self)

    def hang_up(self) -> None:
        """Ends our side. The server finishes what it was sent, and its answers are dropped."""
        if not (self.ended or self.last):
            self.last = self._abandoned = True
            self._channel.transmit(self)

    async def receive(self) -> bytes:
        while not self._messages:
            if self.ended:
                raise ConnectionError(self.ended)
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._messages.popleft()

    def cancel(self) -> None:
        self._channel.reset(self)

    def feed(self, data: bytes) -> None:
        if self._abandoned:
            return
        partial = self._partial
        partial += data
        while len(partial) >= _PREFIX and len(partial) >= (end := _PREFIX + int.from_bytes(partial[1:_PREFIX], "big")):
            self._messages.append(bytes(partial[_PREFIX:end]))
            del partial[:end]
            self._wake()

    def end(self, reason: str) -> None:
        self.ended = self.ended or reason
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Channel(asyncio.Protocol):
    """One connection, without TLS. Once it is no longer `usable`, its running calls may still finish."""

    def __init__(self) -> None:
        self.usable = True
        self._calls: dict[int, Call] = {}
        self._next_id = 1
        self._unread = bytearray()
        self._headers = hpack.Decoder()
        self._header_block = b""
        self._ends_stream = False
        self._window = self._first_window = _DEFAULT_WINDOW
        self._frame_size = _DEFAULT_FRAME_SIZE
        self._received = 0
        # Calls that wait for room to send. The shortest goes first, so a large prompt holds up no small one.
        self._blocked: dict[Call, None] = {}

    @classmethod
    async def connect(cls, address: str) -> Channel:
        host, _, port = address.rpartition(":")
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(cls, host.strip("[]"), int(port)))[1]

    def open(self, path: str) -> Call:
        call = self._calls[self._next_id] = Call(self, self._next_id, self._first_window)
        self._next_id += 2
        self.usable &= self._next_id < _MOST_STREAM_ID
        self._write(_frame(_HEADERS, _END_HEADERS, call.stream_id, _request_headers(path)))
        return call

    def transmit(self, call: Call) -> None:
        """Sends as much as flow control allows. The rest follows when the server makes room."""
        while (size := min(len(call.unsent), call.window, self._window, self._frame_size)) > 0:
            data, call.unsent = call.unsent[:size], call.unsent[size:]
            call.window -= size
            self._window -= size
            self._write(_frame(_DATA, 0, call.stream_id, data))
        if call.unsent:
            self._blocked[call] = None
        else:
            # The empty view would keep the whole message alive.
            call.unsent = memoryview(b"")
            self._blocked.pop(call, None)
            if call.last:
                self._write(_frame(_DATA, _END_STREAM, call.stream_id))

    def reset(self, call: Call) -> None:
        if self._finish(call.stream_id, "the call was cancelled"):
            self._write(_frame(_RST_STREAM, 0, call.stream_id, _CANCEL.to_bytes(4, "big")))

    def close(self) -> None:
        self.usable = False
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        settings = _SETTING.pack(_ENABLE_PUSH, 0) + _SETTING.pack(_INITIAL_WINDOW_SIZE, _OUR_WINDOW)
        self._write(_PREFACE + _frame(_SETTINGS, 0, 0, settings))
        self._grant(0, _OUR_WINDOW)

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable = False
        for stream_id in list(self._calls):
            self._finish(stream_id, f"the connection was lost{f' ({exc})' if exc else ''}")

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) - start >= _HEAD.size:
            length_and_kind, flags, stream_id = _HEAD.unpack_from(unread, start)
            end = start + _HEAD.size + (length_and_kind >> 8)
            if length_and_kind >> 8 > _DEFAULT_FRAME_SIZE:
                self.connection_lost(ValueError("that port does not speak plain gRPC"))
                self.close()
                return
            if end > len(unread):
                break
            self._handle(length_and_kind & 0xFF, flags, stream_id, bytes(unread[start + _HEAD.size : end]))
            start = end
        del unread[:start]
        if self._blocked:
            blocked, self._blocked = self._blocked, {}
            for call in sorted(blocked, key=lambda call: len(call.unsent)):
                if not call.ended:
                    self.transmit(call)

    def _handle(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        call, size = self._calls.get(stream_id), len(payload)
        if flags & _PADDED and kind in (_DATA, _HEADERS):
            payload = payload[1 : size - payload[0]]
        if kind == _DATA:
            self._received = self._acknowledge(0, self._received + size)
            if call:
                call.received = self._acknowledge(stream_id, call.received + size)
                call.feed(payload)
        elif kind == _WINDOW_UPDATE:
            if call:
                call.window += _number(payload)
            elif not stream_id:
                self._window += _number(payload)
        elif kind in (_HEADERS, _CONTINUATION):
            self._on_headers(kind, flags, call, payload)
        elif kind == _RST_STREAM:
            self._finish(stream_id, "the server cancelled the call")
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind == _GOAWAY:
            self.usable = False
            for unseen in [n for n in self._calls if n > _number(payload)]:
                self._finish(unseen, "the server is shutting down")

    def _on_headers(self, kind: int, flags: int, call: Call | None, payload: bytes) -> None:
        if kind == _HEADERS:
            self._header_block, self._ends_stream = b"", bool(flags & _END_STREAM)
            payload = payload[5:] if flags & _PRIORITY else payload
        self._header_block += payload
        if flags & _END_HEADERS:
            # Every block is decoded, since later ones refer to it.
            headers = {str(name): str(value) for name, value in self._headers.decode(self._header_block)}
            if call and self._ends_stream:
                call.hang_up()
                call.status = int(headers.get("grpc-status", _UNKNOWN))
                self._finish(call.stream_id, unquote(headers.get("grpc-message", "")) or "the server ended the call")

    def _on_settings(self, settings: dict[int, int]) -> None:
        self._frame_size = settings.get(_MAX_FRAME_SIZE, self._frame_size)
        growth = settings.get(_INITIAL_WINDOW_SIZE, self._first_window) - self._first_window
        self._first_window += growth
        for call in self._calls.values():
            call.window += growth
        self._write(_frame(_SETTINGS, _ACK, 0))

    def _acknowledge(self, stream_id: int, received: int) -> int:
        """Makes room again once half the window is used. Returns what is still unacknowledged."""
        if received < _OUR_WINDOW // 2:
            return received
        self._grant(stream_id, received)
        return 0

    def _grant(self, stream_id: int, size: int) -> None:
        self._write(_frame(_WINDOW_UPDATE, 0, stream_id, size.to_bytes(4, "big")))

    def _finish(self, stream_id: int, reason: str) -> bool:
        call = self._calls.pop(stream_id, None)
        if call:
            call.end(reason)
        return call is not None

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)
