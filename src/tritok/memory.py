"""Hands freed memory back to the system."""

import contextlib
import ctypes


def trim_heap() -> None:
    """glibc keeps what a large parse has freed. Other C libraries have no such call, and need none."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
