"""HTTP/2's frames (RFC 9113), as far as a gRPC client needs them.

The `h2` library would add a seventh to the CPU time of a streamed chat. The tests use its server side.
"""

import struct
from collections.abc import Mapping

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# Kinds of frame.
DATA, HEADERS, RESET, SETTINGS, PING, GO_AWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
# Flags.
END_STREAM, ACK, END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
# Settings.
ENABLE_PUSH, MAX_STREAMS, FIRST_WINDOW, MAX_FRAME_BYTES = 2, 3, 4, 5
DEFAULT_SETTINGS = {MAX_STREAMS: 2**31, FIRST_WINDOW: 65_535, MAX_FRAME_BYTES: 16_384}
CANCELLED = 8

# A frame starts with its length in three bytes and its kind in one, its flags, and its stream's id.
_HEAD = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
_PRIORITY_BYTES = 5

# The kind, the flags, the stream's id and the payload.
Frame = tuple[int, int, int, bytes]


def frame(kind: int, flags: int, stream_id: int, payload: bytes | memoryview = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def number_frame(kind: int, stream_id: int, number: int) -> bytes:
    return frame(kind, 0, stream_id, number.to_bytes(4, "big"))


def settings_frame(settings: Mapping[int, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in settings.items()))


def headers_frame(stream_id: int, headers: Mapping[str, str]) -> bytes:
    """No header enters the server's table, so a frame depends on no earlier one."""
    never_indexed = [(name, value, True) for name, value in headers.items()]
    return frame(HEADERS, END_HEADERS, stream_id, hpack.Encoder().encode(never_indexed, huffman=False))


def split_frames(data: bytes) -> tuple[list[Frame], bytes]:
    """The whole frames, and the rest. Raises `ValueError` for another protocol."""
    frames = []
    start = 0
    while len(data) - start >= _HEAD.size:
        length_and_kind, flags, stream_id = _HEAD.unpack_from(data, start)
        length, kind = divmod(length_and_kind, 256)
        if length > DEFAULT_SETTINGS[MAX_FRAME_BYTES]:
            raise ValueError("that port does not speak plain gRPC")
        end = start + _HEAD.size + length
        if end > len(data):
            break
        frames.append((kind, flags, stream_id, data[start + _HEAD.size : end]))
        start = end
    return frames, data[start:]


def content_of(kind: int, flags: int, payload: bytes) -> bytes:
    """Data or a block of headers, without padding or a priority."""
    if flags & _PADDED and kind != CONTINUATION:
        payload = payload[1 : len(payload) - payload[0]]
    if flags & _PRIORITY and kind == HEADERS:
        payload = payload[_PRIORITY_BYTES:]
    return payload


def number_in(payload: bytes) -> int:
    """Its first bit is reserved."""
    return int.from_bytes(payload[:4], "big") & 0x7FFFFFFF


def settings_in(payload: bytes) -> dict[int, int]:
    return dict(_SETTING.iter_unpack(payload))
