"""How a gateway joins the `ensemble` of a Triton on its own machine.

`ensemble` makes a private folder, and names it in its `Identity`. A gateway that can open the folder finds there what
it needs to serve as `ensemble` would. Both count their prompts in flight there.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from tritok import __version__
from tritok.contract.messages import EnsembleState, Identify, Identity
from tritok.errors import NotReadyError, RequestError, TritokError
from tritok.plugins import Plugin
from tritok.preprocessing.pipeline import Preprocessor
from tritok.serving.engine_client.triton import CONTROL_SECONDS, TritonClient, infer_request, outputs_of
from tritok.serving.tensors import arrays_of

_COUNT_BYTES = 8

_STATE, _IN_FLIGHT = "state.json", "in-flight"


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


async def identify(client: TritonClient, model: str, decoupled: bool) -> Identity | None:
    """Asks an `ensemble` who it is. None for a model that does not know the question. Raises `NotReadyError`."""
    # Such a model refuses these fields, and so generates nothing.
    request = infer_request(model, arrays_of([{"text_input": b"Who are you?", "max_tokens": 0}]))
    try:
        if decoupled:
            response = await client.infer_decoupled(request, Identify(), CONTROL_SECONDS)
        else:
            response = await client.infer(request, Identify(), CONTROL_SECONDS)
        return Identity(**json.loads(outputs_of(response)["text_output"].item()))
    except NotReadyError:
        raise
    except (TritokError, KeyError, TypeError, ValueError):
        return None


def fingerprint(preprocessor: Preprocessor, plugins: Sequence[Plugin]) -> str:
    """A digest that is the same in two processes if they would prepare and read every request alike."""
    parts = (__version__, preprocessor.fingerprint, [plugin.digest for plugin in plugins])
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class SharedFolder:
    """The folder of one `ensemble`, which holds a lock on the state's file for as long as it lives."""

    def __init__(self, path: Path) -> None:
        """Raises `OSError` for a folder that is not here, or is another user's."""
        # The state names plugins, which a gateway will run.
        if path.stat().st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        self.path = path
        self.in_flight = path / _IN_FLIGHT
        self._state_file = (path / _STATE).open("rb")
        self.state = EnsembleState(**json.load(self._state_file))

    @classmethod
    def create(cls, state: EnsembleState) -> SharedFolder:
        # `serve` removes its own folder, however Triton ends.
        path = Path(tempfile.mkdtemp(prefix="tritok-shared-", dir=state.notices_folder or None))
        try:
            (path / _IN_FLIGHT).mkdir()
            (path / _STATE).write_text(json.dumps(asdict(state)))
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            raise
        shared = cls(path)
        fcntl.flock(shared._state_file, fcntl.LOCK_EX)
        return shared

    def maker_lives(self) -> bool:
        return is_locked(self._state_file.fileno()) and self.in_flight.is_dir()

    def close(self) -> None:
        self._state_file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)
