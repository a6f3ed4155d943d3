"""Lets several `generate` calls share one model, a step each in turn."""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Attributes in which some models keep a request's state between steps, such as Qwen2-VL's position offsets.
_REQUEST_STATE = "rope_deltas"


class RoundRobin:
    """One call runs at a time. Its random state is put aside while it waits, so neighbours never change its draws.

    The calls of one job share one place in the line. So a job delays others by a step, however many sequences it has.
    """

    def __init__(self, model: Any) -> None:
        self._lock = threading.Lock()
        # Each job's waiting calls. The first call of the first job has the turn.
        self._line: OrderedDict[Hashable, deque[threading.Event]] = OrderedDict()
        self._stateful = [module for module in model.modules() if _REQUEST_STATE in vars(module)]
        self._random = torch.cuda if model.device.type == "cuda" else torch

    @property
    def calls(self) -> int:
        """How many calls have the turn or wait for it."""
        with self._lock:
            return sum(len(turns) for turns in self._line.values())

    @contextmanager
    def take(self, job: Hashable, seed: int) -> Iterator[None]:
        self._wait(job)
        try:
            torch.manual_seed(seed)
            for module in self._stateful:
                setattr(module, _REQUEST_STATE, None)
            yield
        finally:
            self._leave()

    def give_way(self) -> None:
        if self.calls == 1:
            return
        random_state = self._random.get_rng_state()
        kept = [getattr(module, _REQUEST_STATE) for module in self._stateful]
        job = self._leave()
        self._wait(job)
        self._random.set_rng_state(random_state)
        for module, value in zip(self._stateful, kept, strict=True):
            setattr(module, _REQUEST_STATE, value)

    def _wait(self, job: Hashable) -> None:
        turn = threading.Event()
        with self._lock:
            self._line.setdefault(job, deque()).append(turn)
            self._wake_first()
        turn.wait()

    def _leave(self) -> Hashable:
        """Passes the turn on, and returns the job that had it."""
        with self._lock:
            job, turns = self._line.popitem(last=False)
            turns.popleft()
            if turns:
                self._line[job] = turns
            self._wake_first()
        return job

    def _wake_first(self) -> None:
        if self._line:
            turns = next(iter(self._line.values()))
            turns[0].set()
