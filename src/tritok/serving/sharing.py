"""How a gateway joins the `ensemble` of a Triton on its own machine.

`ensemble` makes a private folder, and names it to whoever asks who it is. A gateway that can open the folder finds
there what it needs to serve as `ensemble` would. Both count their prompts in flight there, and the gateway leaves its
metrics there for `ensemble` to publish.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from tritok import __version__, contract
from tritok.checkpoint.locate import TEXT_FILES
from tritok.errors import NotReadyError, TritokError
from tritok.processor import Processor
from tritok.serving.admission import is_locked
from tritok.serving.client import TritonClient
from tritok.serving.messages import infer_request, outputs_of
from tritok.serving.metrics import Series
from tritok.serving.tensors import arrays_of

_FACTS, _IN_FLIGHT, _METRICS = "facts.json", "in-flight", "metrics"


@dataclass(frozen=True)
class Identity:
    """What `ensemble` answers to `contract.IDENTIFY`."""

    # The same for all the models of one running Triton.
    server: str
    # Empty where it shares none.
    folder: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))


async def identify(client: TritonClient, model: str, decoupled: bool) -> Identity | None:
    """None for a model that does not know the question. Raises `NotReadyError`."""
    # Such a model refuses these fields, and so generates nothing.
    request = infer_request(model, arrays_of([{"text_input": b"Who are you?", "max_tokens": 0}]))
    request.parameters[contract.IDENTIFY].bool_param = True
    try:
        if decoupled:
            stream = await client.borrow_stream()
            try:
                stream.send(request)
                response = await stream.receive()
            finally:
                client.return_stream(stream)
        else:
            response = await client.infer(request)
        return Identity(**json.loads(outputs_of(response)["text_output"].item()))
    except NotReadyError:
        raise
    except (TritokError, KeyError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Facts:
    repository: str
    parameters: dict[str, str]
    # The repository's models whose edits a gateway would pass by.
    edited: list[str]
    # Of the `Processor` that `ensemble` has loaded.
    fingerprint: str
    runs_our_engine: bool
    fault_file: str


def fingerprint(processor: Processor) -> str:
    """The same in two processes of one machine if they would prepare and read every request alike."""
    preprocessor = processor.preprocessor
    folder = preprocessor.checkpoint.folder.path
    files = []
    for pattern in (*TEXT_FILES, "*/*.jinja"):
        for path in sorted(folder.glob(pattern)):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns))
    parts = (
        __version__,
        preprocessor.settings,
        preprocessor.settings.backend_row.name,
        preprocessor.capacity,
        preprocessor.engine.missing_options,
        [plugin.digest for plugin in processor.plugins],
        files,
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class SharedFolder:
    """Its maker holds a lock on the facts' file for as long as it lives."""

    def __init__(self, path: Path) -> None:
        """Raises `OSError` for a folder that is not here, or is another user's."""
        # The facts name plugins, which a gateway will run.
        if path.stat().st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        self.path = path
        self.in_flight = path / _IN_FLIGHT
        self._facts_file = (path / _FACTS).open("rb")
        self.facts = Facts(**json.load(self._facts_file))

    @classmethod
    def create(cls, facts: Facts, parent: Path | None = None) -> SharedFolder:
        path = Path(tempfile.mkdtemp(prefix="tritok-shared-", dir=parent))
        (path / _IN_FLIGHT).mkdir()
        (path / _METRICS).mkdir()
        (path / _FACTS).write_text(json.dumps(asdict(facts)))
        shared = cls(path)
        fcntl.flock(shared._facts_file, fcntl.LOCK_EX)
        return shared

    def maker_lives(self) -> bool:
        return is_locked(self._facts_file.fileno()) and self.in_flight.is_dir()

    def leave_metrics(self, amounts: dict[Series, float]) -> None:
        draft = self.path / _METRICS / secrets.token_hex(8)
        draft.write_text(json.dumps([[*series, amount] for series, amount in amounts.items()]))
        draft.rename(draft.with_suffix(".json"))

    def collect_metrics(self) -> list[dict[Series, float]]:
        collected = []
        for path in (self.path / _METRICS).glob("*.json"):
            text = path.read_text()
            path.unlink()
            collected.append({Series(*series): amount for *series, amount in json.loads(text)})
        return collected

    def close(self) -> None:
        self._facts_file.close()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)
