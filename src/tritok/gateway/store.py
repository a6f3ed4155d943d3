"""Keeps stored responses, in this process's memory or in a Valkey or Redis that several gateways share."""

import asyncio
import contextlib
import hashlib
import logging
import math
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from tritok.errors import TritokError
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.responses import Reference, Section, entry_name
from tritok.settings import MIB

log = logging.getLogger(__name__)
T = TypeVar("T")

# An entry lives this long after its last use.
KEEP_SECONDS = 24 * 3600
MEMORY_BYTES = 256 * MIB
# What Python needs for an entry beside its value.
_ENTRY_BYTES = 400
_SWEEP_SECONDS = 60
_SERVER_SECONDS = 3.0
# Entries are loaded this many at a time, so that a request over its limit is refused before it has loaded them all.
_BATCH = 16
_URL_FORM = "redis://:PASSWORD@HOST:6379/0"


class UnavailableError(TritokError):
    """The storage failed, or has no room. The message never has its address."""


class Storage(Protocol):
    # What a client may do about a miss.
    advice: str

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        """Each entry that is found starts its time anew."""

    async def put(self, entries: Mapping[str, bytes]) -> None: ...

    async def delete(self, names: Sequence[str]) -> int:
        """Returns how many there were."""

    async def aclose(self) -> None: ...


class MemoryStorage:
    """When it is full, the entries that were used longest ago go first. Make and use it on one event loop."""

    advice = " Several gateway workers or replicas share responses only through --store."

    def __init__(self, most_bytes: int = MEMORY_BYTES, seconds: float = KEEP_SECONDS) -> None:
        self._most_bytes, self._seconds = most_bytes, seconds
        # Each value and when it expires, the earliest first.
        self._entries: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self.size = 0
        self._sweep()

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        self._evict()
        values = [self._pop(name) for name in names]
        for name, value in zip(names, values, strict=True):
            if value is not None:
                self._add(name, value)
        return values

    async def put(self, entries: Mapping[str, bytes]) -> None:
        if sum(_ENTRY_BYTES + len(value) for value in entries.values()) > self._most_bytes:
            raise UnavailableError("it is larger than the memory for stored responses")
        for name, value in entries.items():
            self._pop(name)
            self._add(name, value)
        self._evict()

    async def delete(self, names: Sequence[str]) -> int:
        self._evict()
        return sum(self._pop(name) is not None for name in names)

    async def aclose(self) -> None:
        self._timer.cancel()

    def _add(self, name: str, value: bytes) -> None:
        self._entries[name] = value, time.monotonic() + self._seconds
        self.size += _ENTRY_BYTES + len(value)

    def _pop(self, name: str) -> bytes | None:
        if name not in self._entries:
            return None
        value, _ = self._entries.pop(name)
        self.size -= _ENTRY_BYTES + len(value)
        return value

    def _evict(self) -> None:
        now = time.monotonic()
        while self._entries:
            name, (_, expiry) = next(iter(self._entries.items()))
            if expiry > now and self.size <= self._most_bytes:
                return
            self._pop(name)

    def _sweep(self) -> None:
        """An idle gateway forgets too."""
        self._evict()
        self._timer = asyncio.get_running_loop().call_later(min(_SWEEP_SECONDS, self._seconds), self._sweep)


class ServerStorage:
    """A Valkey or Redis, whose own `maxmemory` bounds the bytes. It connects when it is first needed."""

    advice = ""

    def __init__(self, url: str) -> None:
        from redis.asyncio import BlockingConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        url = re.sub(r"^valkey(?=s?://)", "redis", url)
        # The one retry replaces a connection that the server has closed.
        pool = BlockingConnectionPool.from_url(url, retry=Retry(NoBackoff(), 1))
        self._client = Redis.from_pool(pool)

    async def get(self, names: Sequence[str]) -> list[bytes | None]:
        commands = self._client.pipeline(transaction=False)
        for name in names:
            commands.getex(name, ex=KEEP_SECONDS)
        return await self._ask(commands.execute())

    async def put(self, entries: Mapping[str, bytes]) -> None:
        commands = self._client.pipeline(transaction=True)
        for name, value in entries.items():
            commands.set(name, value, ex=KEEP_SECONDS)
        await self._ask(commands.execute())

    async def delete(self, names: Sequence[str]) -> int:
        return int(await self._ask(self._client.delete(*names)))

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _ask(self, question: Awaitable[T]) -> T:
        from redis.exceptions import RedisError

        try:
            return await asyncio.wait_for(question, _SERVER_SECONDS)
        except (RedisError, OSError, asyncio.TimeoutError) as error:
            # The client's own messages may quote a command, and so a prompt or the password.
            raise UnavailableError(f"the server of --store failed with {type(error).__name__}") from None


def open_storage(url: str | None) -> Storage:
    return ServerStorage(url) if url else MemoryStorage()


async def check_storage(url: str) -> None:
    """Refuses a server that cannot be used."""
    try:
        async with contextlib.aclosing(ServerStorage(url)) as storage:
            await storage.get(["tritok:check"])
            await storage.delete(["tritok:check"])
    except (TypeError, ValueError):
        raise TritokError(f"--store is no valid URL. Write it as {_URL_FORM}, and %-escape the password.") from None
    except UnavailableError as error:
        advice = "Start a Valkey, or a Redis from 6.2, and check the URL's address and password."
        raise TritokError(f"Responses cannot be stored: {error}. {advice}") from None


class ResponseStore:
    """The stored responses of one API key. Entries have names that only that key leads to."""

    def __init__(self, storage: Storage, api_key: bytes) -> None:
        self._storage = storage
        self._owner = hashlib.sha256(api_key).digest()

    async def save(self, entries: Mapping[str, bytes]) -> bool:
        """False if it failed, which should not cost the client its reply."""
        try:
            await self._storage.put({self._private(name): value for name, value in entries.items()})
        except UnavailableError as error:
            log.warning("A response was not stored: %s.", error)
            return False
        return True

    async def load(self, needed: Mapping[str, Reference], most_bytes: float) -> dict[str, bytes]:
        """Returns every entry, or raises the error for the reference that needs a missing one."""
        names, loaded = list(needed), {}
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            with _as_503():
                values = await self._storage.get([self._private(name) for name in batch])
            for name, value in zip(batch, values, strict=True):
                if value is None:
                    raise self._not_found(needed[name])
                loaded[name] = value
                most_bytes -= len(value)
            if most_bytes < 0:
                message = "With its stored items, the request is too large. Send less, or raise --max-body-bytes."
                raise ApiError(413, message, code="request_too_large")
            # Memory never makes the loop wait.
            await asyncio.sleep(0)
        return loaded

    async def body(self, reference: Reference) -> bytes:
        name = entry_name(reference.key, Section.BODY)
        return (await self.load({name: reference}, math.inf))[name]

    async def delete(self, reference: Reference) -> None:
        with _as_503():
            count = await self._storage.delete([self._private(entry_name(reference.key, one)) for one in Section])
        if not count:
            raise self._not_found(reference)

    def _private(self, name: str) -> str:
        return "tritok:" + hashlib.sha256(self._owner + name.encode()).hexdigest()

    def _not_found(self, reference: Reference) -> ApiError:
        causes = "It may have expired, been deleted, or been made with another key or with store set to false."
        return reference.not_found(f"{causes} Send the whole conversation in input.{self._storage.advice}")


@contextlib.contextmanager
def _as_503() -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        log.warning("Stored responses cannot be reached: %s.", error)
        raise ApiError(503, "The server of stored responses (--store) failed. Try again.", code="not_ready") from None
