"""The temporary files and shared memory of one server, which only its own account can read."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tritok.errors import TritokError

_SHARED_MEMORY = Path("/dev/shm")
_LOCK = "lock"


@dataclass(frozen=True)
class Scratch:
    folder: Path
    # How the names of the server's files in /dev/shm start.
    memory_prefix: str

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for region in _SHARED_MEMORY.glob(f"{self.memory_prefix}*"):
            region.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_space() -> Iterator[Scratch]:
    """Makes a server's scratch space, and removes it afterwards, along with any that a killed server has left.

    A running server holds a lock on a file in /dev/shm, which names its folder. A process id would not do, since
    containers that share /dev/shm number their processes alike.
    """
    for lock in _SHARED_MEMORY.glob(f"tritok_*_{_LOCK}"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(lock)

    with contextlib.ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix="tritok-"))
            scratch = Scratch(folder, f"tritok_{os.getpid()}_{folder.name}_")
            stack.callback(scratch.remove)
            descriptor = os.open(_SHARED_MEMORY / f"{scratch.memory_prefix}{_LOCK}", os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, bytes(folder))
        except OSError as error:
            raise TritokError(
                f"The server cannot write its temporary files ({error}). It needs room in /dev/shm, and a writable "
                "/tmp or TMPDIR."
            ) from None
        yield scratch


def _remove_if_abandoned(lock: Path) -> None:
    """Raises `OSError` while its server runs."""
    # Another account's file could name any folder.
    if lock.lstat().st_uid != os.geteuid():
        return
    with lock.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # It is empty until its server has locked it.
        if folder := os.fsdecode(file.read()):
            Scratch(Path(folder), lock.name.removesuffix(_LOCK)).remove()
