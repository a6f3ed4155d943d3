"""How models mark their reasoning."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    # What its chat templates contain.
    sign: str


REASONING_FORMATS = {"think": ReasoningFormat("<think>", "</think>", sign="think>")}


def find_reasoning_format(template: str) -> str:
    """The name of a chat template's format, or "" if it has none that is known."""
    for name, known in REASONING_FORMATS.items():
        if known.sign in template:
            return name
    return ""
