"""Errors whose message is meant for the user: it names the cause and the fix."""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Iterator, Sequence

# `serve` shows the lines of Triton's log that start so.
LOG_PREFIX = "tritok: "
# How a client sees a failure that is not its request's fault.
FAILURE_PREFIX = "internal error: "
SHUTTING_DOWN = "The server is shutting down."
# A gRPC stream carries only an error's text. Between tritok's own processes, that text is this marker and JSON.
_WIRE_MARKER = "tritok-error:"


class TritokError(Exception):
    """The base of tritok's errors. The command line shows one as its message, without a traceback."""


class CheckpointError(TritokError):
    """A checkpoint cannot be used as it is."""


class RequestError(TritokError):
    """One request is refused, and its client gets status 400. A plugin raises it to refuse a request.

    `cause` labels the refusal in the metrics. `fields` are the request's fields that the message is about, the one
    at fault first, so that the gateway can give them the names that its client used.

    >>> error = RequestError("This server answers only questions about tides.")
    >>> str(error), error.cause
    ('This server answers only questions about tides.', 'invalid')
    """

    def __init__(self, message: str, cause: str = "invalid", *, fields: Sequence[str] = ()) -> None:
        super().__init__(one_line(message))
        self.cause = cause
        self.fields = tuple(fields)


class EngineError(TritokError):
    """A request failed through no fault of its own."""


class NotReadyError(EngineError):
    """Triton cannot be reached, or is not ready. The same request may work later."""


@contextlib.contextmanager
def blaming(*fields: str) -> Iterator[None]:
    """A refusal inside that names no field is about these."""
    try:
        yield
    except RequestError as error:
        error.fields = error.fields or fields
        raise


def to_wire(error: RequestError | EngineError) -> str:
    """An error as text that keeps its kind, for `from_wire` in another of tritok's processes."""
    if isinstance(error, RequestError):
        parts = {"kind": "refused", "cause": error.cause, "fields": error.fields}
    elif isinstance(error, NotReadyError):
        parts = {"kind": "not_ready"}
    else:
        parts = {"kind": "failed"}
    return _WIRE_MARKER + json.dumps({**parts, "message": str(error)})


def from_wire(text: str) -> RequestError | EngineError | None:
    """None for an error that `to_wire` did not write. Triton may put words of its own before it."""
    try:
        parts = json.loads(text.partition(_WIRE_MARKER)[2])
        if parts["kind"] == "refused":
            return RequestError(parts["message"], parts["cause"], fields=parts["fields"])
        if parts["kind"] == "not_ready":
            return NotReadyError(parts["message"])
        return EngineError(parts["message"])
    except (KeyError, TypeError, ValueError):
        return None


_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60
_REPR.maxlevel = 2


def show(value: object) -> str:
    """A short, printable form of a value that a client sent."""
    return _REPR.repr(value)


def one_line(message: str, limit: int = 700) -> str:
    """`message` as one bounded line of valid UTF-8."""
    line = " ".join(message[:limit].split())
    if len(message) > limit:
        line += " ..."
    return line.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")
