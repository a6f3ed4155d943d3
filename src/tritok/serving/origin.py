"""Which request a task works for, so that Triton's trace, the engine and plugins can name it."""

from __future__ import annotations

import re
import secrets
from contextvars import ContextVar
from dataclasses import dataclass, replace

_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(frozen=True)
class Origin:
    request_id: str = ""
    # The W3C header of that name.
    traceparent: str = ""
    # The name that `--api-keys` gives the request's key.
    key_name: str = ""

    @classmethod
    def from_client(cls, request_id: str, traceparent: str) -> Origin:
        """What is not fit for a header and a log is left out, and a missing id is made."""
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12)
        if not _TRACEPARENT.fullmatch(traceparent):
            traceparent = ""
        return cls(request_id, traceparent)

    def call_id(self) -> str:
        """The id of one call to a model. `stop` ends every call of an id, and two clients may send the same one."""
        if self.request_id:
            return f"{self.request_id}.{secrets.token_hex(6)}"
        return secrets.token_hex(12)


_NOBODY = Origin()
# The host sets it, and each task that it then starts has it too.
current: ContextVar[Origin] = ContextVar("origin", default=_NOBODY)


def api_key_name() -> str:
    """For a plugin: the name that `--api-keys` gives the key of the request at hand. Empty if it has none."""
    return current.get().key_name


def set_key_name(name: str) -> None:
    """Says whose request this task or thread now works for."""
    if name != current.get().key_name:
        current.set(replace(current.get(), key_name=name))
