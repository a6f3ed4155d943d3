"""Finds the processes that run under a Triton server."""

import contextlib
from pathlib import Path

import psutil

_STUB = "triton_python_backend_stub"
# What the MPI processes run in which `tensorrt_llm.LLM` keeps the model.
_WORKER = "mpi4py.futures.server"


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def stubs(pid: int) -> dict[psutil.Process, str]:
    """The process of each Python model, and the model's name."""
    found = {}
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            command, parent = process.cmdline(), process.parent()
            # A stub's own forks may come and go.
            if len(command) > 1 and command[0].endswith(_STUB) and parent and parent.exe() != process.exe():
                found[process] = Path(command[1]).parent.parent.name
    return found


def llm_workers(pid: int) -> list[psutil.Process]:
    """The workers of `tensorrt_llm.LLM`, without their own forks, which have the same command line."""
    running = []
    for process in descendants(pid):
        with contextlib.suppress(psutil.Error):
            if _WORKER in process.cmdline():
                running.append((process, process.ppid()))
    pids = {process.pid for process, _ in running}
    return [process for process, parent in running if parent not in pids]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class ModelProcesses:
    """The processes of one Python model. There are none to find for another backend, or without Triton's id."""

    def __init__(self, triton_pid: int, model: str) -> None:
        self._triton_pid, self._model = triton_pid, model
        self._found: list[psutil.Process] | None = None

    def is_paused(self) -> bool:
        """Whether a signal, a debugger or a profiler has stopped one of them."""
        if self._found is None and self._triton_pid:
            self._found = [stub for stub, model in stubs(self._triton_pid).items() if model == self._model]
        try:
            states = [process.status() for process in self._found or ()]
        except psutil.Error:
            # The model has been loaded again.
            self._found = None
            return False
        return psutil.STATUS_STOPPED in states or psutil.STATUS_TRACING_STOP in states
