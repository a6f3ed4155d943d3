"""Hands freed memory back to the system."""

import contextlib
import ctypes
import gc

# Python's own 700 would collect during every request.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def trim_heap() -> None:
    """glibc keeps what a large parse has freed. Other C libraries have no such call, and need none."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def settle_after_loading() -> None:
    """Loading parses tens of megabytes of JSON. This gives that memory back, and spares the collector what stays."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    trim_heap()
