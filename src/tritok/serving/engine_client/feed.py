"""Takes the tokens of all of this process's streams from one of tritok's engines, in one response a step.

A response costs far more than the token in it. So this process keeps one request open, the feed, in which the engine
puts a pair for each new token: the number of its request, and its id. A request's own responses stay as NVIDIA's
contract has them, but come late: the engine holds them back until the request ends or the feed does. Whatever becomes
of the feed, no token is lost.
"""

import asyncio
import contextlib
import contextvars
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tritok.contract.messages import OpenFeed, UseFeed
from tritok.contract.values import INT32_MAX
from tritok.errors import TritokError
from tritok.serving.engine_client.triton import TritonClient, raw_outputs

# Triton keeps every response of a request until that ends. So after this many, new requests go to a new feed.
MOST_RESPONSES = 1000


class FeedSubscription:
    """One request's ids. Each comes twice, in the feed and in the request's own responses, and is given out once."""

    def __init__(self, feed: str, number: int) -> None:
        self.number = number
        self.question = UseFeed(feed, number)
        self.on_token: Callable[[], None] = lambda: None
        self._from_feed: list[int] = []
        self._in_responses = 0
        self._given = 0

    def add(self, token: int) -> None:
        self._from_feed.append(token)
        self.on_token()

    def take(self) -> list[int]:
        """What is new in the feed."""
        new = self._from_feed[self._given :]
        self._given += len(new)
        return new

    def new_among(self, ids: Sequence[int]) -> Sequence[int]:
        """What is new in the request's next response."""
        new = ids[self._given - self._in_responses :]
        self._in_responses += len(ids)
        self._given += len(new)
        return new


class Feed:
    """It opens when it is needed. The engine ends it once it is unused. Use it on one event loop."""

    def __init__(self, client: TritonClient, make_request: Callable[[], Any]) -> None:
        """`make_request` gives a request that an engine without feeds ends at once."""
        self._client = client
        self._make_request = make_request
        self._is_offered = True
        self._responses = 0
        # Empty while it is not open.
        self._name = ""
        self._answered = asyncio.Event()
        self._reading: asyncio.Task[None] | None = None
        self._subscriptions: dict[int, FeedSubscription] = {}
        self._numbers = itertools.count()

    @property
    def is_full(self) -> bool:
        return self._responses >= MOST_RESPONSES

    async def join(self) -> FeedSubscription | None:
        """None where there is no feed."""
        if not self._is_offered:
            return None
        if self._reading is None or self._reading.done():
            self._answered = asyncio.Event()
            # It is no part of the request that happens to open it.
            self._reading = contextvars.Context().run(asyncio.create_task, self._read(self._answered))
        await self._answered.wait()
        if not self._name:
            return None
        subscription = FeedSubscription(self._name, next(self._numbers) % INT32_MAX)
        self._subscriptions[subscription.number] = subscription
        return subscription

    def leave(self, subscription: FeedSubscription) -> None:
        self._subscriptions.pop(subscription.number, None)

    async def _read(self, answered: asyncio.Event) -> None:
        name = secrets.token_hex(8)
        request = self._make_request()
        request.id = name
        try:
            # Where the engine cannot be reached, each request finds that out for itself.
            with contextlib.suppress(TritokError):
                stream = await self._client.borrow_stream()
                try:
                    stream.send(request, OpenFeed(name))
                    await stream.receive()
                    self._is_offered = stream.busy
                    while stream.busy:
                        self._name = name
                        answered.set()
                        self._hand_out(raw_outputs(await stream.receive()).get("output_ids", b""))
                finally:
                    self._client.return_stream(stream)
        finally:
            self._name = ""
            answered.set()

    def _hand_out(self, data: bytes) -> None:
        self._responses += 1
        pairs = memoryview(data).cast("i")
        for number, token in zip(pairs[::2], pairs[1::2], strict=True):
            if subscription := self._subscriptions.get(number):
                subscription.add(token)
