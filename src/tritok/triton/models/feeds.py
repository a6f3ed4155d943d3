"""The engine's end of `serving/feed.py`: one response a step for all of a front end's streams."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritok.contract.messages import UseFeed
from tritok.triton.models.responses import Responder

# Triton neither unloads a model nor shuts down while a request is open, so no feed stays unused for longer.
_UNUSED_SECONDS = 1.0


class Feed:
    """Safe to use from any thread."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._lock = threading.Lock()
        # A request's number and a token, in turn.
        self._unsent: list[int] = []
        self._users = 0
        self._used_at = time.monotonic()

    @property
    def ended(self) -> bool:
        return self._responder.ended

    def count_user(self, change: int) -> None:
        with self._lock:
            self._users += change
            self._used_at = time.monotonic()

    def add(self, number: int, ids: Sequence[int]) -> None:
        with self._lock:
            for token in ids:
                self._unsent += (number, token)

    def flush(self, even_if_empty: bool = False) -> None:
        with self._lock:
            pairs, self._unsent = self._unsent, []
            if pairs or even_if_empty:
                self._responder.send({"output_ids": np.array([[pairs]], dtype=np.int32)})

    def end(self, only_if_unwanted: bool = False) -> None:
        with self._lock:
            is_unused = not self._users and time.monotonic() - self._used_at > _UNUSED_SECONDS
            if not only_if_unwanted or is_unused or self._responder.client_left():
                self._responder.finish({})


@dataclass(frozen=True)
class Place:
    """One request's place in a feed."""

    feed: Feed
    number: int

    def add(self, ids: Sequence[int]) -> bool:
        """False once the feed has ended."""
        if self.feed.ended:
            return False
        self.feed.add(self.number, ids)
        return True


class Feeds:
    def __init__(self) -> None:
        self._by_name: dict[str, Feed] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._end_unwanted, name="feeds", daemon=True)
        self._thread.start()

    def open(self, name: str, responder: Responder) -> None:
        if earlier := self._by_name.get(name):
            earlier.end()
        feed = self._by_name[name] = Feed(responder)
        # The first response tells the front end that the feed is open.
        feed.flush(even_if_empty=True)

    def find(self, asked: UseFeed) -> Place | None:
        """The feed may have ended meanwhile."""
        feed = self._by_name.get(asked.name)
        if feed is None:
            return None
        return Place(feed, int(asked.number) % 2**31)

    def flush(self) -> None:
        """The backend calls this after each step."""
        for feed in list(self._by_name.values()):
            feed.flush()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        for feed in self._by_name.values():
            feed.end()

    def _end_unwanted(self) -> None:
        while not self._closing.wait(_UNUSED_SECONDS / 2):
            for name, feed in list(self._by_name.items()):
                feed.end(only_if_unwanted=True)
                if feed.ended:
                    self._by_name.pop(name, None)
