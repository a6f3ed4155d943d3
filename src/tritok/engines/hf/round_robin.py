"""Lets several `generate` calls share one model, a step each in turn."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Attributes in which some models keep a request's state between steps, such as Qwen2-VL's position offsets.
_REQUEST_STATE = "rope_deltas"


class RoundRobin:
    """One call runs at a time. Its random state is put aside while it waits, so neighbours never change a reply."""

    def __init__(self, model: Any) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[threading.Event] = deque()
        self._stateful = [module for module in model.modules() if _REQUEST_STATE in vars(module)]
        self._random = torch.cuda if model.device.type == "cuda" else torch

    @contextmanager
    def take(self, seed: int) -> Iterator[None]:
        self._wait()
        try:
            torch.manual_seed(seed)
            for module in self._stateful:
                setattr(module, _REQUEST_STATE, None)
            yield
        finally:
            self._leave()

    def give_way(self) -> None:
        if len(self._waiting) == 1:
            return
        random_state = self._random.get_rng_state()
        kept = [getattr(module, _REQUEST_STATE) for module in self._stateful]
        self._leave()
        self._wait()
        self._random.set_rng_state(random_state)
        for module, value in zip(self._stateful, kept, strict=True):
            setattr(module, _REQUEST_STATE, value)

    def _wait(self) -> None:
        turn = threading.Event()
        with self._lock:
            self._waiting.append(turn)
            self._waiting[0].set()
        turn.wait()

    def _leave(self) -> None:
        with self._lock:
            self._waiting.popleft()
            if self._waiting:
                self._waiting[0].set()
