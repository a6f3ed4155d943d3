"""Slow work runs in workers, ends at its time limit or when its client leaves, and survives any process's death."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support.server import wait_for
from tritok import RequestError
from tritok.errors import EngineError
from tritok.serving.offload.pool import WorkerPool

KEPT = []
LOCK = threading.Lock()


def load():
    """Finding this function has the fork server import this file."""


def work(_, what, note=None):
    if what == "spin":
        Path(note).write_text(str(os.getpid()))
        time.sleep(60)
    if what == "refuse":
        raise RequestError("Too many.", "limit", fields=["stop_words"])
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "grow":
        KEPT.append(b"x" * (100 << 20))
    with LOCK:
        return os.getpid()


@pytest.fixture(scope="module")
def pool():
    pool = WorkerPool()
    yield pool
    pool.stop()


def run(pool, *arguments, seconds=30, is_abandoned=lambda: False):
    return pool.run(load, work, arguments, seconds, is_abandoned)


def test_a_worker_is_used_again_after_a_refusal_which_keeps_its_parts(pool):
    first = run(pool, "nothing")
    with pytest.raises(RequestError, match="Too many") as refusal:
        run(pool, "refuse")
    assert (refusal.value.cause, refusal.value.fields) == ("limit", ("stop_words",))
    assert run(pool, "nothing") == first != os.getpid()


def test_work_ends_when_its_client_leaves(pool, tmp_path):
    note = tmp_path / "pid"
    with pytest.raises(RequestError, match="cancelled"):
        run(pool, "spin", note, is_abandoned=lambda: note.exists() and note.read_text())
    assert wait_for(lambda: not psutil.pid_exists(int(note.read_text())))


def test_work_ends_at_its_time_limit(pool, tmp_path):
    worker = run(pool, "nothing")
    with pytest.raises(TimeoutError):
        run(pool, "spin", tmp_path / "pid", seconds=0.1)
    assert wait_for(lambda: not psutil.pid_exists(worker))


def test_a_worker_that_dies_or_grows_is_replaced(pool):
    with pytest.raises(EngineError, match="died"):
        run(pool, "die")
    assert run(pool, "grow") != run(pool, "nothing")


def test_a_fork_server_that_dies_is_replaced_and_no_job_fails(pool):
    worker = psutil.Process(run(pool, "nothing"))
    worker.parent().kill()
    with LOCK:
        # A fork of this process would inherit the lock, and wait for ever.
        assert wait_for(lambda: run(pool, "nothing") != worker.pid)


def test_a_loader_that_fails_harms_no_other_job(pool, tmp_path):
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        pool.run(partial(os.stat, tmp_path / "missing"), work, ("nothing",), 30)
    assert pool.run(partial(int, "7"), max, (3,), 30) == 7
