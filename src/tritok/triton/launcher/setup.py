"""What Triton needs before it starts: its program, and private space for temporary files and shared memory."""

import contextlib
import fcntl
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tritok.contract.messages import NOTICES_VARIABLE
from tritok.contract.releases import RELEASE_TARGET
from tritok.errors import TritokError
from tritok.triton import quirks

_INSTALLED = "/opt/tritonserver/bin/tritonserver"

_SHARED_MEMORY = Path("/dev/shm")
_LOCK = "lock"


@dataclass(frozen=True)
class Binary:
    command: list[str]
    environment: dict[str, str]
    # None where it is not known.
    version: quirks.Version | None


def find_triton(scratch: Path) -> Binary:
    """`scratch` is a folder that lasts as long as the server."""
    # Triton's Python stub ignores PYTHONPATH and PYTHONHOME, and takes the environment of the first python3 on PATH.
    environment = {"PATH": _prepend(str(Path(sys.executable).parent), "PATH")}
    installed = shutil.which("tritonserver") or shutil.which(_INSTALLED)
    if installed:
        # NVIDIA's images set this variable.
        known = quirks.parse_version(os.environ.get("TRITON_SERVER_VERSION", ""))
        if known:
            _check_numpy(known)
        return Binary([installed], environment, known)

    spec = find_spec("pytriton")
    if not spec or not spec.origin:
        raise TritokError(
            "There is no Triton server here. Run inside NVIDIA's tritonserver image, "
            "or install tritok with its `local` extra (Linux, Python 3.10 to 3.12)."
        )
    _check_numpy(quirks.WHEEL_VERSION)
    root = Path(spec.origin).parent / "tritonserver"
    python = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / python / "triton_python_backend_stub"
    library = f"libpython{python}.so.1.0"
    places = [Path(place) for place in (sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib") if place]
    places += [place / (sysconfig.get_config_var("MULTIARCH") or "") for place in places]
    place = next((place for place in places if (place / library).exists()), None)
    if not stub.exists():
        raise TritokError(f"The nvidia-pytriton wheel cannot run Python {python}. Use Python 3.10 to 3.12.")
    if not place:
        raise TritokError(
            f"Triton needs {library}, which this Python lacks. On Debian or Ubuntu, install libpython{python}; "
            "otherwise use a Python built with --enable-shared."
        )
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    (backend / stub.name).symlink_to(stub)
    (backend / "libtriton_python.so").symlink_to(root / "backends/python/libtriton_python.so")
    shutil.copy(root / "backends/python/triton_python_backend_utils.py", backend)
    environment["LD_LIBRARY_PATH"] = _prepend(str(place), "LD_LIBRARY_PATH")
    return Binary(
        [str(root / "bin/tritonserver"), f"--backend-directory={backend.parent}"], environment, quirks.WHEEL_VERSION
    )


def _check_numpy(triton: quirks.Version) -> None:
    if quirks.MISREADS_NUMPY_2.affects(triton) and int(version("numpy").partition(".")[0]) >= 2:
        raise TritokError(
            f"numpy {version('numpy')} is installed, and Triton {triton[0]}.{triton[1]} silently misreads tensors "
            "under numpy 2. Run: pip install 'numpy<2'. For TensorRT-LLM 1.3, which needs numpy 2, build the "
            f"Dockerfile's target {RELEASE_TARGET}, or use --backend remote."
        )


def _prepend(entry: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [entry, os.environ.get(variable)]))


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

    _check_tmp()
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix="tritok-"))
            os.environ[NOTICES_VARIABLE] = str(folder)
            scratch = Scratch(folder, f"tritok_{os.getpid()}_{folder.name}_")
            stack.callback(scratch.remove)
            descriptor = os.open(_SHARED_MEMORY / f"{scratch.memory_prefix}{_LOCK}", os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, bytes(folder))
        except OSError as error:
            raise TritokError(
                f"The server cannot write its temporary files ({error}). It needs room in /dev/shm, and in "
                "/tmp or TMPDIR."
            ) from None
        yield scratch


def _check_tmp() -> None:
    """Triton's Python backend makes a folder in /tmp whatever TMPDIR says, and aborts without a cause if it cannot."""
    try:
        tempfile.TemporaryDirectory(dir="/tmp").cleanup()
    except OSError as error:
        raise TritokError(
            f"Triton needs a writable /tmp, even with TMPDIR set ({error.strerror}). Under a read-only root, mount "
            "one there: an emptyDir on Kubernetes, or --tmpfs /tmp:exec with Docker."
        ) from None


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
