"""What a protocol must write, for a reply and for an error."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import ApiRequest
from tritok.serving.events import Event, Tally

Json = dict[str, Any]


def encoded(value: Any) -> bytes:
    """In ASCII, since some clients take U+2028 and U+0085 for the end of an event's line."""
    return json.dumps(value, separators=(",", ":")).encode()


class ReplyWriter(ABC):
    """Writes one request's answer. Each event is counted in `tally` before it is written."""

    # What follows a stream's last chunk, and what is sent while it is silent.
    stream_end = b""
    keep_alive = b": keep-alive\n\n"

    def __init__(self, model: str, request: ApiRequest) -> None:
        self.model, self.request = model, request
        self.tally = Tally()

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Json:
        """An unstreamed request has one event for each sequence."""

    @abstractmethod
    def chunks(self, event: Event) -> Iterator[Json]:
        """The first event may be empty."""

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    @abstractmethod
    def error_chunks(self, error: ApiError) -> list[Json]:
        """For a failure after the stream has begun."""

    def frames_of(self, event: Event) -> bytes:
        return self.frames(self.chunks(event))

    def frames(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([b"data: %s\n\n" % encoded(chunk) for chunk in chunks])
