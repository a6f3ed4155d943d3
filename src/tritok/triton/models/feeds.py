"""The engine's side of the feeds, in which one response carries a step's tokens for all of a front end's streams."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritok.contract.messages import UseFeed
from tritok.triton.models.responses import Responder

# Triton neither unloads a model nor shuts down while a request is open, so no feed stays unused for longer.
_UNUSED_SECONDS = 1.0
# A response costs far more than its tokens. So a reply's tokens that come faster than a screen is drawn share one.
_GATHER_SECONDS, _MOST_GATHERED = 0.016, 4
# If no step follows to take them along, they go after this long at most.
_POLL_SECONDS = 0.05
# A reply's first tokens never wait. Some may be markers, which have no text.
_FIRST_TOKENS = 4


class FeedSender:
    """Safe to use from any thread."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._lock = threading.Lock()
        # A request's number and a token, in turn.
        self._unsent: list[int] = []
        # When the last response went, and the requests that had tokens in it.
        self._sent_at = 0.0
        self._just_served: set[int] = set()
        self._users = 0
        self._used_at = time.monotonic()

    @property
    def ended(self) -> bool:
        return self._responder.ended

    def count_user(self, change: int) -> None:
        with self._lock:
            self._users += change
            self._used_at = time.monotonic()

    def add(self, number: int, ids: Sequence[int], may_wait: bool) -> None:
        with self._lock:
            if not may_wait:
                self._sent_at = 0.0
            for token in ids:
                self._unsent += (number, token)

    def flush(self, even_if_empty: bool = False) -> None:
        """Sends the new tokens, unless they are all of requests that have only just had some."""
        with self._lock:
            now, numbers = time.monotonic(), self._unsent[::2]
            waiting = set(numbers)
            is_soon = now - self._sent_at < _GATHER_SECONDS and len(numbers) < _MOST_GATHERED * len(waiting)
            can_wait = not waiting or (is_soon and waiting <= self._just_served)
            if can_wait and not even_if_empty:
                return
            pairs, self._unsent = self._unsent, []
            self._sent_at, self._just_served = now, waiting
            self._responder.send({"output_ids": np.array([[pairs]], dtype=np.int32)})

    def end(self, only_if_unwanted: bool = False) -> None:
        with self._lock:
            is_unused = not self._users and time.monotonic() - self._used_at > _UNUSED_SECONDS
            if not only_if_unwanted or is_unused or self._responder.client_left():
                self._responder.finish({})


@dataclass(frozen=True)
class FeedPlace:
    """One request's place in a feed."""

    feed: FeedSender
    number: int

    def add(self, ids: Sequence[int], earlier: int) -> bool:
        """`earlier` is the number of tokens before these. It returns False once the feed has ended."""
        if self.feed.ended:
            return False
        self.feed.add(self.number, ids, may_wait=earlier >= _FIRST_TOKENS)
        return True


class FeedSenders:
    def __init__(self) -> None:
        self._by_name: dict[str, FeedSender] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="feeds", daemon=True)
        self._thread.start()

    def open(self, name: str, responder: Responder) -> None:
        if earlier := self._by_name.get(name):
            earlier.end()
        feed = self._by_name[name] = FeedSender(responder)
        # The first response tells the front end that the feed is open.
        feed.flush(even_if_empty=True)

    def find(self, asked: UseFeed) -> FeedPlace | None:
        """The feed may have ended meanwhile."""
        feed = self._by_name.get(asked.name)
        if feed is None:
            return None
        return FeedPlace(feed, int(asked.number) % 2**31)

    def flush(self) -> None:
        """The backend calls this after each step."""
        for feed in list(self._by_name.values()):
            feed.flush()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        for feed in self._by_name.values():
            feed.end()

    def _run(self) -> None:
        checked_at = 0.0
        while not self._closing.wait(_POLL_SECONDS):
            self.flush()
            if time.monotonic() - checked_at >= _UNUSED_SECONDS / 2:
                checked_at = time.monotonic()
                self._end_unwanted()

    def _end_unwanted(self) -> None:
        for name, feed in list(self._by_name.items()):
            feed.end(only_if_unwanted=True)
            if feed.ended:
                self._by_name.pop(name, None)
