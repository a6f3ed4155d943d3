"""`--max-requests`: counts the prompts in flight, in one process or in several that share a folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tritok.errors import RequestError

_COUNT_BYTES = 8


class Admission:
    """Each process keeps its count in a file of the folder, and holds a lock on that file for as long as it lives.

    Use it from one thread.
    """

    def __init__(self, limit: int, folder: Path | None = None) -> None:
        self.own = 0
        self._limit = limit
        self._folder = folder
        self._descriptor: int | None = None
        if folder:
            self._descriptor, self._path = tempfile.mkstemp(dir=folder)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._add(0)

    @contextlib.contextmanager
    def holding(self, prompts: int) -> Iterator[None]:
        """Raises `RequestError` where there is no room."""
        # Counting itself in before it looks, a process can never take a place that another takes at the same moment.
        self._add(prompts)
        try:
            in_flight = self.own + self._others()
            if in_flight > self._limit:
                raise RequestError(
                    f"The server is busy: {in_flight - prompts} prompts are in flight, and the limit is "
                    f"{self._limit}. Try again, or raise --max-requests.",
                    "busy",
                )
            yield
        finally:
            self._add(-prompts)

    def close(self) -> None:
        """What is still in flight no longer counts in the other processes."""
        if self._descriptor is not None:
            Path(self._path).unlink(missing_ok=True)
            os.close(self._descriptor)
        self._descriptor = self._folder = None

    def _add(self, prompts: int) -> None:
        self.own += prompts
        if self._descriptor is not None:
            os.pwrite(self._descriptor, self.own.to_bytes(_COUNT_BYTES, "little"), 0)

    def _others(self) -> int:
        count = 0
        if self._folder:
            with contextlib.suppress(FileNotFoundError):
                count = sum(_count_in(entry.path) for entry in os.scandir(self._folder) if entry.path != self._path)
        return count


def _count_in(path: str) -> int:
    """0 for a process that has ended, however it did."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        if is_locked(file.fileno()):
            return int.from_bytes(file.read(_COUNT_BYTES), "little")
    return 0


def is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
