"""Lets a thread that others wait for give up on a text that only a slow tokenizer can take."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class SlowTextError(Exception):
    """The caller should have the text encoded somewhere else."""


class _Budget(threading.local):
    bytes_left: int | None = None


_BUDGET = _Budget()


@contextlib.contextmanager
def hurrying(most_bytes: int) -> Iterator[None]:
    """Inside, slow tokenizers take so many bytes in all, and then raise `SlowTextError`."""
    _BUDGET.bytes_left = most_bytes
    try:
        yield
    finally:
        _BUDGET.bytes_left = None


def before_slow_encoding(text: str) -> None:
    if _BUDGET.bytes_left is None:
        return
    _BUDGET.bytes_left -= len(text.encode(errors="replace"))
    if _BUDGET.bytes_left < 0:
        raise SlowTextError
