"""One HTTP exchange, bounded in time and size. Unlike urllib, http.client never goes through a proxy."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult

from tritok.errors import TritokError
from tritok.support.parsing import decode_text

_MOST_BYTES = 4 << 20


class NoAnswerError(TritokError):
    """The address gave no answer that Triton would give."""


class TooSlowError(NoAnswerError):
    """It took the request, and did not answer in time."""


@dataclass(frozen=True)
class Response:
    status: int
    reason: str
    text: str

    def json(self) -> Any:
        """None if it is not JSON."""
        return parse_json(self.text)

    def json_object(self) -> dict[str, Any]:
        """Empty if it is anything else."""
        value = self.json()
        if isinstance(value, dict):
            return value
        return {}


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (RecursionError, ValueError):
        return None


def call(who: str, url: SplitResult, path: str, seconds: float, body: object = None) -> Response:
    """A POST if there is a body. `seconds` holds for the whole answer, however slowly it trickles in."""
    where = f"{who} at {url.netloc}"
    too_slow = TooSlowError(f"{where} did not answer in {seconds:g} s. It hangs or is overloaded.")
    kind: type[http.client.HTTPConnection] = http.client.HTTPConnection
    if url.scheme == "https":
        kind = http.client.HTTPSConnection
    expired = threading.Event()
    try:
        with contextlib.closing(kind(url.hostname or "", url.port or kind.default_port, timeout=seconds)) as connection:
            connection.connect()
            timer = threading.Timer(seconds, _cut, [connection.sock, expired])
            timer.start()
            try:
                response = _exchange(connection, path, body)
            finally:
                timer.cancel()
    except (OSError, http.client.HTTPException, ValueError) as error:
        if expired.is_set() or isinstance(error, TimeoutError):
            raise too_slow from None
        if isinstance(error, ConnectionResetError) or not isinstance(error, OSError):
            raise NoAnswerError(f"{where} gave no HTTP answer. Give its HTTP address, not the gRPC one.") from None
        raise NoAnswerError(
            f"{where} cannot be reached ({error.strerror or error}). It is still loading, has stopped, or is elsewhere."
        ) from None
    if expired.is_set():
        raise too_slow
    return response


def _exchange(connection: http.client.HTTPConnection, path: str, body: object) -> Response:
    if body is None:
        connection.request("GET", path)
    else:
        connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return Response(response.status, response.reason, decode_text(response.read(_MOST_BYTES), errors="replace"))


def _cut(open_socket: socket.socket, expired: threading.Event) -> None:
    expired.set()
    with contextlib.suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)
