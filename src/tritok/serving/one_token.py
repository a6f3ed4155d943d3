"""Reads an engine's commonest response without parsing it, which would cost more than decoding its token."""

from __future__ import annotations

# How protobuf starts an entry of `raw_output_contents` that has four bytes.
_ENTRY = b"\x32\x04"
_TOKEN_BYTES = 4


class OneTokenResponse:
    """One request's responses with one token each differ in nothing but that token."""

    def __init__(self) -> None:
        self._before = self._after = b""
        self._size = -1

    def learn(self, message: bytes, token: int) -> None:
        """`message` has been parsed, and says nothing but this token."""
        written = _ENTRY + token.to_bytes(_TOKEN_BYTES, "little", signed=True)
        # Another output may have the same value, as `sequence_length` has for the token 1.
        if message.count(written) == 1:
            before, _, self._after = message.partition(written)
            self._before, self._size = before + _ENTRY, len(message)

    def token_in(self, message: bytes) -> int | None:
        """None for any other response."""
        if len(message) != self._size or not message.startswith(self._before) or not message.endswith(self._after):
            return None
        start = len(self._before)
        return int.from_bytes(message[start : start + _TOKEN_BYTES], "little", signed=True)
