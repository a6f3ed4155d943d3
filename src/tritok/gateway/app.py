"""The gateway's routes."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tritok.contract import ENSEMBLE
from tritok.errors import RequestError, show
from tritok.gateway import fields
from tritok.gateway.answer import Answer, error_response, json_response
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.shapes import Chat, Completion, Shape
from tritok.gateway.upstream import Upstream


class _Routes:
    def __init__(self, url: str, api_key: str, model_name: str, max_body_bytes: int) -> None:
        self._url, self._key, self._name, self._most = url, os.fsencode(api_key), model_name, max_body_bytes
        self._created = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self._triton = Upstream(self._url)
        try:
            yield
        finally:
            await self._triton.close()

    async def health(self, _: Request) -> Response:
        await self._triton.check_ready()
        await self._triton.deployment()
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        deployment = await self._triton.deployment()
        name = self._name or deployment.name
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "tritok"}
        if (asked := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": [model]})
        if asked not in (name, name.rpartition("/")[2], deployment.name, deployment.source, ENSEMBLE):
            raise ApiError(404, f"There is no model {show(asked)}. This server has {name}.", "model", "model_not_found")
        return json_response(model)

    async def chat(self, request: Request) -> Response:
        return await self._generate(fields.read_chat(await self._body(request)), Chat)

    async def completion(self, request: Request) -> Response:
        return await self._generate(fields.read_completion(await self._body(request)), Completion)

    async def tokenize(self, request: Request) -> Response:
        ids, room = await self._triton.tokenize(fields.read_tokenize(await self._body(request)))
        return json_response({"count": len(ids), "max_model_len": len(ids) + room, "tokens": ids, "token_strs": None})

    async def detokenize(self, request: Request) -> Response:
        text = await self._triton.detokenize(*fields.read_detokenize(await self._body(request)))
        return json_response({"prompt": text})

    async def _generate(self, order: fields.Order, shape: type[Shape]) -> Response:
        deployment = await self._triton.deployment()
        name = self._name or deployment.name
        return Answer(self._triton.generate(order, deployment), shape(name, order), order.stream)

    def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = scheme.lower() == "bearer" and secrets.compare_digest(key.strip(" ").encode("latin-1"), self._key)
        if self._key and not matches:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        """Nothing is read from a client without the key, and nothing beyond the limit."""
        self._authorize(request)
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        async for part in request.stream():
            self._check_size(size := size + len(part))
            parts.append(part)
        return b"".join(parts)

    def _check_size(self, size: int) -> None:
        if size > self._most:
            message = f"The body is over the limit of {self._most} bytes. Send less, or raise --max-body-bytes."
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
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app
