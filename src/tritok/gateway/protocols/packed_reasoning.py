"""Reasoning inside the opaque text that clients send back: Anthropic's `signature`, and OpenAI's `encrypted_content`.

The text holds the reasoning itself, so any replica can read it, with no key and no state. It is neither secret nor
proof of its origin, and need not be, since a client may send any reasoning in the clear. Nothing is compressed, so
the reasoning is always shorter than the text that it came in.
"""

import base64
import zlib

from tritok.errors import RequestError

# Nine bytes, so that their base64 starts every packed text.
_MAGIC = b"tritok-r1"
_PREFIX = base64.b64encode(_MAGIC).decode()


def pack_reasoning(reasoning: str) -> str:
    data = reasoning.encode(errors="replace")
    return _PREFIX + base64.b64encode(_checksum(data) + data).decode()


def unpack_reasoning(where: str, packed: object) -> str:
    """Returns the reasoning, or "" for a value that tritok did not pack. `where` is its place in the request."""
    if not isinstance(packed, str) or not packed.startswith(_PREFIX):
        return ""
    try:
        data = base64.b64decode(packed.removeprefix(_PREFIX), validate=True)
        if data[:4] == _checksum(data[4:]):
            return data[4:].decode()
    except ValueError:
        pass
    raise RequestError(f"{where} is cut off or changed. Send it back as it came, or leave it out.")


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")
