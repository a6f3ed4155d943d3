"""Hands freed memory back to the system."""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
from functools import cache

import psutil

# Python's own 700 would collect during every request.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000

# glibc gives a freed block back only if it is above a threshold, and raises that threshold to the largest block that
# has been freed. So after a few large requests, a server's heap would only grow. These variables fix the threshold,
# above the blocks of an agent's long turn, which would otherwise get fresh pages every time.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 21), "MALLOC_TRIM_THRESHOLD_": str(1 << 23)}
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_large_blocks() -> None:
    """Undoes `STEADY_HEAP` for an engine, which takes and frees large blocks at every step."""
    for name, value in STEADY_HEAP.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 64 << 20)


def resident_bytes() -> int:
    """It is read around every encoding. On Linux, psutil would open its file anew each time."""
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    return int(os.pread(_open_statm(os.getpid()), 256, 0).split()[1]) * mmap.PAGESIZE


@cache
def _open_statm(pid: int) -> int:
    """A fork has another id, and so opens its own."""
    return os.open("/proc/self/statm", os.O_RDONLY)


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
