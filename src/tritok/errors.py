"""Errors whose message is meant for the user: it names the cause and the fix."""

from __future__ import annotations

import reprlib

# A gRPC stream carries an error's text but not its code, so the text starts by saying which kind it is.
# A message from `ensemble` that starts with neither of these two is the client's mistake.
FAILURE = "internal error: "
BUSY = "The server is busy"
# From one of tritok's backends, whose unmarked errors count as failures.
REFUSAL = "invalid request: "


class TritokError(Exception):
    """A refusal. It is shown as its message, without a traceback."""


class CheckpointError(TritokError):
    """A checkpoint cannot be used as it is."""


class RequestError(TritokError):
    """One request is refused. `cause` labels the refusal in the metrics."""

    def __init__(self, message: str, cause: str = "invalid") -> None:
        super().__init__(one_line(message))
        self.cause = cause


class EngineError(TritokError):
    """A request failed through no fault of its own."""


_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60
_REPR.maxlevel = 2


def show(value: object) -> str:
    """A short, printable form of a value that a client sent."""
    return _REPR.repr(value)


def one_line(message: str, limit: int = 700) -> str:
    """`message` as one bounded line of valid UTF-8."""
    line = " ".join(message[:limit].split()) + (" ..." if len(message) > limit else "")
    return line.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")
