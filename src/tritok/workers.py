"""Runs slow work in other processes, where it holds no interpreter but its own, and can be ended at any moment."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from tritok.errors import EngineError, RequestError
from tritok.memory import settle_after_loading, trim_heap

_POLL_SECONDS = 0.05
# A worker whose memory has grown by this much is not used again.
_MOST_GROWTH_BYTES = 40 << 20
_MOST_IDLE = 2
# A worker ends itself this long after its time limit, in case the process that would end it has died.
_SPARE_SECONDS = 5


@dataclass(frozen=True)
class _Worker:
    process: psutil.Process
    connection: Connection

    def end(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()
        self.connection.close()


class Workers:
    """Each worker is a fork, so it shares what was loaded when this was made.

    A fork would inherit the locks that other threads hold. So make this before starting any thread: it forks one
    process at once, which never has threads, and all workers are forks of that.
    """

    def __init__(self, work: Callable[..., Any]) -> None:
        # Otherwise the collector would write to every page that the fork shares.
        settle_after_loading()
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._forker, far_end = multiprocessing.Pipe()
        self._forker_pid = os.fork()
        if not self._forker_pid:
            self._forker.close()
            _then_exit(lambda: _fork_on_demand(far_end, work))
        far_end.close()

    def run(self, arguments: tuple[Any, ...], seconds: float, is_abandoned: Callable[[], bool]) -> Any:
        """Returns or raises what the work does, or `TimeoutError`. Each thread that calls it gets its own worker."""
        _check_wanted(is_abandoned)
        worker = self._take()
        try:
            worker.connection.send((arguments, seconds))
            deadline = time.monotonic() + seconds
            while not worker.connection.poll(_POLL_SECONDS):
                _check_wanted(is_abandoned)
                if time.monotonic() > deadline:
                    raise TimeoutError
            result, failure, has_grown = worker.connection.recv()
        except (EOFError, ConnectionError):
            worker.end()
            raise EngineError("The process that worked on this request died. It may have run out of memory.") from None
        except BaseException:
            worker.end()
            raise
        if has_grown or len(self._idle) >= _MOST_IDLE:
            worker.end()
        else:
            self._idle.append(worker)
        if failure:
            raise failure.rebuilt()
        return result

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()
        self._forker.close()
        with contextlib.suppress(OSError):
            os.kill(self._forker_pid, signal.SIGKILL)
            os.waitpid(self._forker_pid, 0)

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                # An idle worker says nothing, unless it has died.
                if not worker.connection.poll():
                    return worker
                worker.end()
            try:
                self._forker.send(None)
                connection = Connection(reduction.recv_handle(self._forker))
                return _Worker(psutil.Process(connection.recv()), connection)
            except (EOFError, OSError, psutil.Error):
                raise EngineError("No process could be started for this request. Restart the server.") from None


def _check_wanted(is_abandoned: Callable[[], bool]) -> None:
    if is_abandoned():
        raise RequestError("The request was cancelled.", "cancelled")


@dataclass(frozen=True)
class _Failure:
    """An exception in parts. Pickling it whole would call its constructor with the wrong arguments."""

    kind: type[Exception]
    message: str
    attributes: dict[str, Any]
    trace: str

    def rebuilt(self) -> Exception:
        error = self.kind.__new__(self.kind, self.message)
        error.args = (self.message,)
        vars(error).update(self.attributes)
        error.__cause__ = RuntimeError(f"In a worker:\n{self.trace}")
        return error


def _then_exit(run: Callable[[], None]) -> NoReturn:
    """A fork must never return into its parent's code. It ends when the other end of its pipe is closed."""
    try:
        run()
    finally:
        os._exit(0)


def _fork_on_demand(parent: Connection, work: Callable[..., Any]) -> None:
    # A server that is asked to stop still finishes its requests. Workers that have ended are not waited for.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # Streams come first.
    os.nice(10)
    # The threads of the `tokenizers` library are not in a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    while True:
        parent.recv()
        _fork_worker(parent, work)


def _fork_worker(parent: Connection, work: Callable[..., Any]) -> None:
    near_end, far_end = multiprocessing.Pipe()
    if not os.fork():
        parent.close()
        near_end.close()
        _then_exit(lambda: _work_until_closed(far_end, work))
    reduction.send_handle(parent, near_end.fileno(), os.getppid())
    near_end.close()
    far_end.close()


def _work_until_closed(connection: Connection, work: Callable[..., Any]) -> None:
    connection.send(os.getpid())
    process = psutil.Process()
    most_bytes = process.memory_info().rss + _MOST_GROWTH_BYTES
    while True:
        outcome = _outcome_of(work, *connection.recv())
        if process.memory_info().rss > most_bytes:
            trim_heap()
        connection.send((*outcome, process.memory_info().rss > most_bytes))
        del outcome


def _outcome_of(work: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> tuple[Any, _Failure | None]:
    signal.setitimer(signal.ITIMER_REAL, seconds + _SPARE_SECONDS)
    try:
        return work(*arguments), None
    except Exception as error:
        return None, _Failure(type(error), str(error), vars(error), traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
