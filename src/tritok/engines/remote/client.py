"""The HTTP client of `trtllm-serve`, plain or disaggregated. Its errors reach clients, so they hold no address."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import aiohttp

from tritok.errors import EngineError, NotReadyError, RequestError, TritokError, one_line

Json = dict[str, Any]

_CONNECT_SECONDS, _QUESTION_SECONDS = 5.0, 10.0
# With a `stream_interval` or speculation, one event holds many tokens.
_MOST_EVENT_BYTES = 8 << 20


class Client:
    """Make and use it on one event loop."""

    def __init__(self, url: str) -> None:
        self._url = url
        # The server closes an idle connection after a few seconds, and a request that met that would be lost.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=_MOST_EVENT_BYTES)

    async def close(self) -> None:
        await self._session.close()

    async def get(self, path: str) -> Any:
        """The answer's JSON, or None if it has none. Raises `NotReadyError`, or `EngineError` for status 404."""
        timeout = aiohttp.ClientTimeout(total=_QUESTION_SECONDS)
        with _as_not_ready():
            async with self._session.get(self._url + path, timeout=timeout, allow_redirects=False) as response:
                if response.status == 404:
                    raise EngineError(f"The engine has no {path}.")
                if response.status != 200:
                    raise NotReadyError(f"The engine is not ready: its {path} has status {response.status}.")
                return _parse(await response.read())

    async def complete(self, body: Json) -> Json:
        """One completion, whole."""
        async with await self._post(body) as response:
            with _as_broken():
                return _checked(_parse(await response.read()))

    async def stream(self, body: Json) -> AsyncGenerator[Json, None]:
        """The events before `[DONE]`. Closing it drops the connection, which aborts the request."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        async with await self._post(body | {"stream": True, "stream_options": usage}) as response:
            with _as_broken():
                async for line in response.content:
                    if not line.startswith(b"data:"):
                        continue
                    data = line.removeprefix(b"data:").strip()
                    if data == b"[DONE]":
                        return
                    yield _checked(_parse(data))
        raise EngineError("The engine's stream ended before its reply did.")

    async def _post(self, body: Json) -> aiohttp.ClientResponse:
        # The router takes a list of one element for a batch, and unwraps it. A plain server takes this batch too.
        if isinstance(body["prompt"], list) and len(body["prompt"]) == 1:
            body = body | {"prompt": [body["prompt"]]}
        with _as_not_ready():
            response = await self._session.post(f"{self._url}/v1/completions", json=body, allow_redirects=False)
            if response.status == 200:
                return response
            async with response:
                raise _error_of(response.status, await response.read())


@contextlib.contextmanager
def _as_not_ready() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
        raise NotReadyError(f"The engine cannot be reached ({type(error).__name__}). Try again later.") from None


@contextlib.contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise EngineError(f"The connection to the engine broke in mid-reply ({type(error).__name__}).") from None


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _checked(event: Any) -> Json:
    """Once the status has been sent, an error comes in place of a completion."""
    if not isinstance(event, dict):
        raise EngineError("The engine sent something that is no completion.")
    if not isinstance(event.get("choices"), list):
        raise EngineError(f"The engine failed: {_message_of(event)}")
    return event


def _error_of(status: int, data: bytes) -> TritokError:
    message = _message_of(_parse(data) or data.decode(errors="replace"))
    if status in (429, 502, 503, 504) or "Cluster is not ready" in message:
        return NotReadyError(f"The engine is not ready: {message}")
    if status in (400, 422):
        return RequestError(f"TensorRT-LLM refused the request: {message}")
    return EngineError(f"The engine failed with status {status}: {message}")


def _message_of(error: Any) -> str:
    """The server, its validator and the router each have their own key for it."""
    if isinstance(error, dict):
        for key in ("error", "message", "detail"):
            if error.get(key):
                return _message_of(error[key])
    return one_line(str(error), 400)
