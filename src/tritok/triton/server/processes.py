"""Finds the processes under Triton whose death it would not notice."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

_STUB = "triton_python_backend_stub"
# What the MPI processes run in which `tensorrt_llm.LLM` keeps the model.
_WORKER = "mpi4py.futures.server"


def family(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def stubs(pid: int) -> dict[psutil.Process, str]:
    """The process of each Python model, and the model's name."""
    found = {}
    for process in family(pid):
        with contextlib.suppress(psutil.Error):
            command, parent = process.cmdline(), process.parent()
            # A stub's own children, such as a pool's workers, may come and go.
            if len(command) > 1 and command[0].endswith(_STUB) and parent and parent.exe() != process.exe():
                found[process] = Path(command[1]).parent.parent.name
    return found


def llm_workers(pid: int) -> list[psutil.Process]:
    """Without the workers' own forks, which have the same command line."""
    running = []
    for process in family(pid):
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
