"""What `Service` gives its host."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tritok.contract.messages import EventDetails
from tritok.postprocessing.call_stream import CallPart, parts_of
from tritok.postprocessing.reader import Delta, joined
from tritok.serving.tensors import Array


@dataclass(slots=True)
class Event:
    """What is new in one sequence of one prompt."""

    delta: Delta
    row: int = 0
    sequence: int = 0
    # How many sequences that prompt has.
    sequences: int = 1
    # Outputs that the request turned off.
    omit: Sequence[str] = ()
    # The engine's outputs that go to the client as they are.
    extras: dict[str, Array] = field(default_factory=dict)
    # The prompt's tokens, and the sequence's so far.
    input_tokens: int = 0
    output_tokens: int = 0
    # Of the sequence's tokens, those that are reasoning.
    reasoning_tokens: int = 0
    # Of the prompt's tokens, those that the engine found in its cache. None where it does not say.
    cached_tokens: int | None = None

    @classmethod
    def of_whole(cls, reply: Delta) -> Event:
        event = cls(replace(reply, call_parts=parts_of(reply.tool_calls)))
        event.input_tokens, event.output_tokens = reply.num_input_tokens, reply.num_output_tokens
        event.reasoning_tokens = reply.num_reasoning_tokens
        return event

    @property
    def fills_a_tensor(self) -> bool:
        """False for one that says only that the request is accepted, or that has only parts of calls or ids."""
        delta = self.delta
        return bool(delta.text or delta.reasoning or delta.finish_reason or delta.logprobs or self.extras)

    @property
    def is_empty(self) -> bool:
        delta = self.delta
        return not (self.fills_a_tensor or delta.call_parts or delta.token_ids or delta.prompt_ids)

    def details(self) -> str:
        """The JSON of its `EventDetails`."""
        delta = self.delta
        details = EventDetails(
            tool_calls=delta.tool_calls,
            call_parts=delta.call_parts,
            stop_string=delta.stop_string,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=self.cached_tokens,
            reasoning_tokens=self.reasoning_tokens,
            token_ids=delta.token_ids,
            prompt_ids=delta.prompt_ids,
            text_before_calls=delta.text_before_calls,
        )
        return json.dumps(vars(details))

    def take_details(self, details: EventDetails) -> None:
        self.delta.tool_calls, self.delta.stop_string = list(details.tool_calls), details.stop_string
        self.delta.call_parts = [CallPart(*part) for part in details.call_parts]
        self.input_tokens, self.output_tokens = details.input_tokens, details.output_tokens
        self.cached_tokens, self.reasoning_tokens = details.cached_tokens, details.reasoning_tokens
        self.delta.token_ids, self.delta.prompt_ids = details.token_ids, details.prompt_ids
        self.delta.text_before_calls = details.text_before_calls


Emit = Callable[[Event], None]


def merge(events: Sequence[Event]) -> Event:
    """One sequence's events as one. Of the extras, the latest stay."""
    if len(events) == 1:
        return events[0]
    extras = next((event.extras for event in reversed(events) if event.extras), {})
    return replace(events[-1], delta=joined([event.delta for event in events]), extras=extras)


class Tally:
    """A request's tokens so far. Each prompt counts once, however many sequences it has."""

    def __init__(self) -> None:
        self.input_tokens = self.output_tokens = self.reasoning_tokens = 0
        self.cached_tokens: int | None = None
        self._rows: set[int] = set()
        self._cached_rows: set[int] = set()
        self._counts: dict[tuple[int, int], tuple[int, int]] = {}

    def add(self, event: Event) -> None:
        if event.row not in self._rows:
            self._rows.add(event.row)
            self.input_tokens += event.input_tokens
        if event.cached_tokens is not None and event.row not in self._cached_rows:
            self._cached_rows.add(event.row)
            self.cached_tokens = (self.cached_tokens or 0) + event.cached_tokens
        output_before, reasoning_before = self._counts.get((event.row, event.sequence), (0, 0))
        self.output_tokens += event.output_tokens - output_before
        self.reasoning_tokens += event.reasoning_tokens - reasoning_before
        self._counts[event.row, event.sequence] = event.output_tokens, event.reasoning_tokens
