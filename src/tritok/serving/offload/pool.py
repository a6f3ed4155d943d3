"""The worker pool. Each process has one, for large bodies, long prompts, media and guides alike.

A fork of a process with threads can inherit a held lock. So the pool starts a fresh Python, the fork server, which
loads what the jobs need and forks each worker. Workers share its memory, and one that is killed is replaced in
milliseconds. The fork server starts with the first job, and again after it has died.

No library fits: `concurrent.futures` cannot end a running job, and the pools that can would load the checkpoint again
in each new worker, which takes seconds.
"""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from tritok.errors import EngineError, RequestError, TritokError
from tritok.support.memory import resident_bytes, settle_after_loading, trim_heap

T = TypeVar("T")
# Runs once, in the fork server. What it returns is the first argument of each job that names it.
Loader = Callable[[], Any]
IsAbandoned = Callable[[], bool]

_MOST_WORKERS, _MOST_IDLE_WORKERS = 8, 4
# A worker whose memory has grown by this much is not used again.
_MOST_GROWTH_BYTES = 40 << 20
_POLL_SECONDS = 0.05
_LOAD_SECONDS, _FORK_SECONDS = 300.0, 10.0
_PR_SET_PDEATHSIG = 1
# It takes this process's import path, so that no module is found in the working folder.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_fork_server; run_fork_server()"
# No library may start threads, which a fork would lack, or take a GPU.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


class WorkerDiedError(EngineError):
    def __init__(self, message: str = "The process that worked on this request died. It may have run out of memory."):
        super().__init__(message)


@dataclass(frozen=True)
class _Worker:
    process: psutil.Process
    connection: Connection
    # The loaders that had run when it was forked.
    loaders: list[Loader]

    def end(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()
        self.connection.close()


class _ForkServer:
    """The pool's handle on the fork server. Its workers end with it."""

    def __init__(self) -> None:
        self._loaders: list[Loader] = []
        self._connection, far_end = multiprocessing.Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(far_end.fileno()), *sys.path],
                pass_fds=[far_end.fileno()],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                # Libraries print parts of a request. Errors come back through the connection.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # A Ctrl-C is for its parent.
                start_new_session=True,
            )
        threading.Thread(target=self.process.wait, name="fork-server-watch", daemon=True).start()

    def fork(self, loader: Loader) -> _Worker:
        """Returns a new worker that has what `loader` gives."""
        if loader not in self._loaders:
            if error := self._ask(loader, _LOAD_SECONDS):
                raise error
            self._loaders.append(loader)
        process = psutil.Process(self._ask(None, _FORK_SECONDS))
        return _Worker(process, Connection(reduction.recv_handle(self._connection)), list(self._loaders))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    def _ask(self, question: Loader | None, seconds: float) -> Any:
        self._connection.send(question)
        if not self._connection.poll(seconds):
            raise EOFError
        return self._connection.recv()


class WorkerPool:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(
        self,
        loader: Loader,
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        seconds: float,
        is_abandoned: IsAbandoned = lambda: False,
    ) -> T:
        """Calls `function(loader(), *arguments)` in a worker, and returns or raises what that does.

        The worker is killed once the job is abandoned, or has run for `seconds`, which raises `TimeoutError`. Waiting
        for a worker does not count.
        """
        with self._free_workers:
            try:
                return self._run(loader, function, arguments, seconds, is_abandoned)
            except WorkerDiedError:
                # Unless the job killed its worker, it gets a second try.
                if self._server and not _has_ended(self._server.process):
                    raise
            return self._run(loader, function, arguments, seconds, is_abandoned)

    async def in_thread(self, work: Callable[[IsAbandoned], T]) -> T:
        """Runs work that waits for this pool. Cancelling the call abandons the work."""
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(self.threads.submit(work, abandoned.is_set))
        finally:
            abandoned.set()

    def stop(self) -> None:
        """Ends every process, and so frees what was loaded. The next job starts the pool again."""
        if server := self._server:
            server.end()

    def _reset(self) -> None:
        # They mostly wait, for a worker or in a plugin.
        self.threads = ThreadPoolExecutor(32, "slow-work")
        self._free_workers = threading.Semaphore(_MOST_WORKERS)
        self._forking = threading.Lock()
        self._server: _ForkServer | None = None
        self._idle: list[_Worker] = []

    def _run(
        self,
        loader: Loader,
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        seconds: float,
        is_abandoned: IsAbandoned,
    ) -> T:
        _check_wanted(is_abandoned)
        worker = self._take_idle(loader) or self._fork(loader)
        is_reusable = False
        try:
            worker.connection.send((worker.loaders.index(loader), function, arguments))
            deadline = time.monotonic() + seconds
            while not worker.connection.poll(_POLL_SECONDS):
                _check_wanted(is_abandoned)
                if time.monotonic() > deadline:
                    raise TimeoutError
            result: T
            result, error, is_reusable = worker.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerDiedError from None
        finally:
            if is_reusable and len(self._idle) < _MOST_IDLE_WORKERS:
                self._idle.append(worker)
            else:
                worker.end()
        if error:
            raise error
        return result

    def _take_idle(self, loader: Loader) -> _Worker | None:
        with contextlib.suppress(IndexError):
            while True:
                worker = self._idle.pop()
                # An idle worker says nothing, unless it has died.
                if loader in worker.loaders and not worker.connection.poll():
                    return worker
                worker.end()
        return None

    def _fork(self, loader: Loader) -> _Worker:
        with self._forking:
            try:
                if self._server is None or self._server.process.poll() is not None:
                    self._server = _ForkServer()
                return self._server.fork(loader)
            except (EOFError, OSError, psutil.Error):
                self.stop()
                raise WorkerDiedError("No process could be started for this request. Memory may be short.") from None


POOL = WorkerPool()


def _check_wanted(is_abandoned: IsAbandoned) -> None:
    if is_abandoned():
        raise RequestError("The request was cancelled.", "cancelled")


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    # Its workers die a moment before it can be waited for.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_SECONDS)
    return process.returncode is not None


# --- In the fork server and its workers.


def run_fork_server() -> None:
    """Runs each loader that it is sent, and forks a worker for each None. It ends when its connection closes."""
    pool = Connection(int(sys.argv[1]))
    # A server that is asked to stop still finishes its requests. Workers that have ended are not waited for.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    loaded: list[Any] = []
    while True:
        loader = pool.recv()
        if loader is None:
            _fork_worker(pool, loaded)
            continue
        resource, error = _outcome_of(loader)
        if not error:
            loaded.append(resource)
        # Otherwise the collector would write to every page that the workers share.
        settle_after_loading()
        pool.send(error)


def _fork_worker(pool: Connection, loaded: list[Any]) -> None:
    near_end, far_end = multiprocessing.Pipe()
    pid = os.fork()
    if not pid:
        try:
            pool.close()
            near_end.close()
            _run_worker(far_end, loaded)
        finally:
            os._exit(0)
    with near_end, far_end:
        pool.send(pid)
        reduction.send_handle(pool, near_end.fileno(), os.getppid())


def _run_worker(pool: Connection, loaded: list[Any]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Streams come first.
    os.nice(10)
    most_bytes = resident_bytes() + _MOST_GROWTH_BYTES
    while True:
        index, function, arguments = pool.recv()
        outcome = _outcome_of(function, loaded[index], *arguments)
        del arguments
        if resident_bytes() > most_bytes:
            trim_heap()
        pool.send((*outcome, resident_bytes() <= most_bytes))
        del outcome


def _outcome_of(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """The result, or the error in a form that can be pickled."""
    try:
        return function(*arguments), None
    except TritokError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"In a worker:\n{traceback.format_exc()}")
