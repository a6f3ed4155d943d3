"""The gateway's routes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tritok.contract import ENSEMBLE
from tritok.errors import TritokError, show
from tritok.gateway import openai_requests
from tritok.gateway.answer import Answer, error_response, json_response
from tritok.gateway.body import ApiRequest
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.openai_replies import ChatWriter, CompletionWriter, ReplyWriter
from tritok.gateway.upstream import Deployment, Upstream, public_name

T = TypeVar("T")

# A larger body takes over a millisecond to read, and so is read off the loop that streams.
_SMALL_BODY_BYTES = 1 << 16


class _Routes:
    def __init__(self, url: str, api_key: str, model_name: str, max_body_bytes: int) -> None:
        self._url = url
        self._key = os.fsencode(api_key)
        self._name = model_name
        self._max_body_bytes = max_body_bytes
        self._created = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self._triton = Upstream(self._url)
        # If Triton is up already, the first request need not wait for the checkpoint to load.
        self._triton.start_reading()
        try:
            yield
        finally:
            self._triton.close()

    async def health(self, _: Request) -> Response:
        await self._triton.check_ready()
        await self._triton.deployment()
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        deployment = await self._triton.deployment()
        base = self._base_name(deployment)
        entries = {base: {"id": base, "object": "model", "created": self._created, "owned_by": "tritok"}}
        for adapter in deployment.adapters:
            entries[adapter] = entries[base] | {"id": adapter, "parent": base}
        asked = request.path_params.get("name")
        if asked is None:
            return json_response({"object": "list", "data": list(entries.values())})
        return json_response(entries[self._adapter_named(asked, deployment) or base])

    async def chat(self, request: Request) -> Response:
        return await self._generate(await self._read(request, openai_requests.read_chat), ChatWriter)

    async def completion(self, request: Request) -> Response:
        return await self._generate(await self._read(request, openai_requests.read_completion), CompletionWriter)

    async def tokenize(self, request: Request) -> Response:
        asked = await self._read(request, openai_requests.read_tokenize)
        try:
            prompt = await self._triton.tokenize(asked)
        except TritokError as error:
            raise as_api_error(error, asked.client_names) from None
        ids = prompt.ids.tolist()
        return json_response({"count": len(ids), "max_model_len": prompt.window, "tokens": ids, "token_strs": None})

    async def detokenize(self, request: Request) -> Response:
        ids, skip_special_tokens = await self._read(request, openai_requests.read_detokenize)
        return json_response({"prompt": await self._triton.detokenize(ids, skip_special_tokens)})

    async def _generate(self, asked: ApiRequest, writer: type[ReplyWriter]) -> Response:
        deployment = await self._triton.deployment()
        name = self._base_name(deployment)
        # Where there is only one model, any name will do.
        if asked.model and deployment.adapters and (adapter := self._adapter_named(asked.model, deployment)):
            name = adapter
            for row in asked.rows:
                row["lora_name"] = adapter.encode()
        return Answer(self._triton.generate(asked, deployment), writer(name, asked))

    def _base_name(self, deployment: Deployment) -> str:
        return self._name or public_name(deployment.source)

    def _adapter_named(self, asked: str, deployment: Deployment) -> str:
        """Empty for the base model."""
        if asked in deployment.adapters:
            return asked
        base, source = self._base_name(deployment), deployment.source
        if asked in (base, base.rpartition("/")[2], public_name(source), source, ENSEMBLE):
            return ""
        known = ", ".join([base, *deployment.adapters])
        raise ApiError(404, f"There is no model {show(asked)}. This server has {known}.", "model", "model_not_found")

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = scheme.lower() == "bearer" and secrets.compare_digest(key.strip(" ").encode("latin-1"), self._key)
        if self._key and not matches:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def _read(self, request: Request, read: Callable[[bytes], T]) -> T:
        """Nothing is read from a client without the key, and nothing beyond the limit."""
        self._authorize(request)
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        async for part in request.stream():
            size += len(part)
            self._check_size(size)
            parts.append(part)
        if size <= _SMALL_BODY_BYTES:
            return read(b"".join(parts))
        return await asyncio.to_thread(lambda: read(b"".join(parts)))

    def _check_size(self, size: int) -> None:
        limit = self._max_body_bytes
        if size > limit:
            message = f"The body is over the limit of {limit} bytes. Send less, or raise --max-body-bytes."
            raise ApiError(413, message, code="request_too_large")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {show(request.scope['path'])}."
        return json_response(ApiError(error.status_code, message).body(), error.status_code, error.headers)
    return error_response(as_api_error(error))


def make_app(url: str, api_key: str, model_name: str, max_body_bytes: int) -> FastAPI:
    """`url` is Triton's gRPC address. An empty `api_key` admits everyone; an empty `model_name` is worked out."""
    routes = _Routes(url, api_key, model_name, max_body_bytes)
    app = FastAPI(lifespan=routes.lifespan, openapi_url=None)
    for method, path, endpoint in (
        ("GET", "/health", routes.health),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.models),
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/completions", routes.completion),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
    ):
        app.router.add_route(path, endpoint, [method])
    for kind in (ApiError, TritokError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app
