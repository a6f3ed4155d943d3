"""What `Service` gives its host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tritok.postprocessing.reader import Delta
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


Emit = Callable[[Event], None]


def merge(events: Sequence[Event]) -> Event:
    """One sequence's events as one. Of the extras, the latest stay."""
    text = "".join(event.delta.text for event in events)
    reasoning = "".join(event.delta.reasoning for event in events)
    extras = next((event.extras for event in reversed(events) if event.extras), {})
    return replace(events[-1], delta=replace(events[-1].delta, text=text, reasoning=reasoning), extras=extras)
