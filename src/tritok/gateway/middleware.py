"""What is done around every route: the request's id, its line in the access log, and CORS."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritok.serving import origin
from tritok.serving.access_log import AccessLog, Entry
from tritok.serving.origin import Origin

# Anthropic's SDKs read the second.
_ID_HEADERS = ("x-request-id", "request-id")
_ENTRY = "tritok.entry"


def with_outer_layers(app: ASGIApp, allowed_origins: Sequence[str], access_log: AccessLog) -> ASGIApp:
    if allowed_origins:
        exposed = [*_ID_HEADERS, "retry-after"]
        app = CORSMiddleware(app, allowed_origins, ["GET", "POST"], allow_headers=["*"], expose_headers=exposed)
    return _Following(app, access_log)


def entry_of(scope: Scope) -> Entry:
    """The request's line, for its route to fill in."""
    entry: Entry = scope.setdefault(_ENTRY, Entry("", ""))
    return entry


class _Following:
    def __init__(self, app: ASGIApp, access_log: AccessLog) -> None:
        self._app, self._access_log = app, access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        own = Origin.from_client(headers.get(_ID_HEADERS[0], ""), headers.get("traceparent", ""))
        origin.current.set(own)
        entry = entry_of(scope)
        entry.id = own.request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name.encode(), own.request_id.encode()) for name in _ID_HEADERS]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # Probes would drown the rest.
            if scope["path"] != "/health" and scope["method"] != "OPTIONS":
                self._access_log.add(entry)
