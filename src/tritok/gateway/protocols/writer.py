"""What a protocol must write, for a reply and for an error."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import ApiRequest
from tritok.postprocessing.call_stream import CallPart, parts_of
from tritok.postprocessing.reader import Delta
from tritok.postprocessing.tokens import ScoredToken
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

    async def answer(self, events: Sequence[Event]) -> Json:
        """`whole`, for a protocol that has work to finish before the client may have it."""
        return self.whole(events)

    async def closing_chunks(self) -> list[Json]:
        """The same for `last_chunks`."""
        return self.last_chunks()

    def frames_of(self, event: Event) -> bytes:
        return self.frames(self.chunks(event))

    def frames(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([b"data: %s\n\n" % encoded(chunk) for chunk in chunks])


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    kind: Kind
    index: int
    # For a call: its first part, and whether its last has come.
    call: CallPart = CallPart(-1)  # noqa: RUF009
    is_whole: bool = False
    pieces: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ReplyWriter):
    # Whether a reply with neither text nor a call has an empty block of text.
    writes_empty_text = False
    # Whether an unstreamed reply has the words that follow a call after the calls, as a stream does.
    keeps_words_after_calls = False

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self.blocks: list[Block] = []
        # It has the finish reason.
        self.last = Delta()
        self._open: Block | None = None
        self._has_started = False
        self._unplaced_logprobs: list[ScoredToken] = []

    def whole(self, events: Sequence[Event]) -> Json:
        # Unlike a stream, it need not show the calls that turned out to be none.
        delta = replace(events[0].delta, call_parts=parts_of(events[0].delta.tool_calls))
        deltas, split = [delta], delta.text_before_calls
        # Log-probabilities do not say where in the text they belong.
        if self.keeps_words_after_calls and split is not None and not delta.logprobs:
            before = replace(delta, text=delta.text[:split], finish_reason="")
            deltas = [before, replace(delta, text=delta.text[split:], reasoning="", call_parts=())]
        for one in deltas:
            list(self.chunks(replace(events[0], delta=one)))
        return self.reply()

    def chunks(self, event: Event) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self.started()
        # The server's defaults may ask for more sequences than these protocols have a place for.
        if event.sequence:
            return
        delta, parts = event.delta, list(event.delta.call_parts)
        self._unplaced_logprobs += delta.logprobs
        # The end of the open call comes before the words that follow it.
        while parts and not parts[0].name:
            yield from self._add_call_part(parts.pop(0))
        if delta.reasoning:
            yield from self._add_text(Kind.REASONING, delta.reasoning)
        if delta.text:
            yield from self._add_text(Kind.TEXT, delta.text)
        for part in parts:
            yield from self._add_call_part(part)
        if delta.finish_reason:
            self.last = delta
            if self.writes_empty_text and not self.blocks:
                yield from self._begin(Kind.TEXT)
            if self._open and self._open.kind is Kind.TEXT:
                self._open.logprobs += self._unplaced_logprobs
            yield from self._end_open_block()

    def frames(self, chunks: Iterable[Json]) -> bytes:
        return b"".join([b"event: %s\ndata: %s\n\n" % (chunk["type"].encode(), encoded(chunk)) for chunk in chunks])

    @abstractmethod
    def reply(self) -> Json:
        """The whole reply so far."""

    @abstractmethod
    def started(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def _add_text(self, kind: Kind, text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind is not kind:
            yield from self._begin(kind)
        block = self.blocks[-1]
        logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        block.pieces.append(text)
        block.logprobs += logprobs
        yield from self.grew(block, text, logprobs)

    def _add_call_part(self, part: CallPart) -> Iterator[Json]:
        if part.name:
            yield from self._begin(Kind.CALL, part)
        block = self.blocks[-1]
        if part.arguments:
            block.pieces.append(part.arguments)
            yield from self.grew(block, part.arguments, ())
        if part.is_last:
            block.is_whole = True
            yield from self._end_open_block()

    def _begin(self, kind: Kind, call: CallPart | None = None) -> Iterator[Json]:
        yield from self._end_open_block()
        self._open = Block(kind, len(self.blocks))
        if call:
            self._open.call = call
        self.blocks.append(self._open)
        yield from self.opened(self._open)

    def _end_open_block(self) -> Iterator[Json]:
        block, self._open = self._open, None
        if block:
            yield from self.closed(block)
