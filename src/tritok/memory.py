"""Hands freed memory back to the system."""

import contextlib
import ctypes
import gc


def trim_heap() -> None:
    """glibc keeps what a large parse has freed. Other C libraries have no such call, and need none."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def settle_after_loading() -> None:
    """Loading parses tens of megabytes of JSON. This gives that memory back, and spares the collector what stays."""
    gc.collect()
    gc.freeze()
    trim_heap()
