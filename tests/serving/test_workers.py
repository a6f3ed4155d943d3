"""Slow work runs in forks, and ends at its time limit or when its client leaves."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.server import wait_for
from tritok import RequestError
from tritok.errors import EngineError
from tritok.workers import Workers

KEPT = []


def work(what, note=None):
    if what == "spin":
        Path(note).write_text(str(os.getpid()))
        time.sleep(60)
    if what == "refuse":
        raise RequestError("Too many.", "limit", fields=["stop_words"])
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "grow":
        KEPT.append(b"x" * (100 << 20))
    return os.getpid()


@pytest.fixture
def workers():
    pool = Workers(work)
    yield pool
    pool.close()


def run(workers, *arguments, seconds=30, is_abandoned=lambda: False):
    return workers.run(arguments, seconds, is_abandoned)


def test_a_worker_is_used_again_after_a_refusal_which_keeps_its_parts(workers):
    first = run(workers, "nothing")
    with pytest.raises(RequestError, match="Too many") as refusal:
        run(workers, "refuse")
    assert (refusal.value.cause, refusal.value.fields) == ("limit", ("stop_words",))
    assert run(workers, "nothing") == first != os.getpid()


def test_work_ends_when_its_client_leaves(workers, tmp_path):
    note = tmp_path / "pid"
    with pytest.raises(RequestError, match="cancelled"):
        run(workers, "spin", note, is_abandoned=lambda: note.exists() and note.read_text())
    assert wait_for(lambda: not psutil.pid_exists(int(note.read_text())))


def test_work_ends_at_its_time_limit(workers, tmp_path):
    worker = run(workers, "nothing")
    with pytest.raises(TimeoutError):
        run(workers, "spin", tmp_path / "pid", seconds=0.1)
    assert wait_for(lambda: not psutil.pid_exists(worker))


def test_a_worker_that_dies_or_grows_is_replaced(workers):
    with pytest.raises(EngineError, match="died"):
        run(workers, "die")
    assert run(workers, "grow") != run(workers, "nothing")
