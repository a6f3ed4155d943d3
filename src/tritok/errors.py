"""Errors whose message is meant for the user: it names the cause and the fix."""

import contextlib
import difflib
import reprlib
from collections.abc import Iterable, Iterator, Sequence

# `serve` shows the lines of Triton's log that start so.
LOG_PREFIX = "tritok: "
# How a client sees a failure that is not its request's fault.
FAILURE_PREFIX = "internal error: "
SHUTTING_DOWN = "The server is shutting down."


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


_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60
_REPR.maxlevel = 2


def show(value: object) -> str:
    """A short, printable form of a value that a client sent."""
    return _REPR.repr(value)


def closest(word: str, choices: Iterable[str], likeness: float = 0.8) -> str:
    """The choice that a misspelt word was probably meant as, for "Did you mean". Empty if none is that alike."""
    by_spelling = {_plain(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_plain(word), by_spelling, 1, likeness)
    return by_spelling[matches[0]] if matches else ""


def _plain(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def one_line(message: str, limit: int = 700) -> str:
    """`message` as one bounded line of valid UTF-8."""
    line = " ".join(message[:limit].split())
    if len(message) > limit:
        line += " ..."
    return line.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")
