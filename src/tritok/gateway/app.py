"""The gateway's routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tritok import __version__
from tritok.contract.fields import Row
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError, TritokError, blaming, show
from tritok.gateway import metrics
from tritok.gateway.answer import Answer, error_response, generate, is_anthropic, json_response
from tritok.gateway.catalog import Deployment, Model, Upstream
from tritok.gateway.engine_states import EngineStates
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.keys import ApiKeys
from tritok.gateway.middleware import Uploads, entry_of, is_discovery, unless_client_leaves
from tritok.gateway.protocols import openai_requests
from tritok.gateway.protocols.anthropic import MessageWriter, read_count_tokens, read_message
from tritok.gateway.protocols.body import ApiRequest
from tritok.gateway.protocols.openai_replies import ChatWriter, CompletionWriter
from tritok.gateway.protocols.response_items import NO_COMPACTION
from tritok.gateway.protocols.response_writer import ResponseWriter
from tritok.gateway.protocols.responses import NotLoadedError, Reference, ResponseRequest, read_response
from tritok.gateway.protocols.writer import Json, ReplyWriter
from tritok.gateway.server import Cutoffs
from tritok.gateway.store import ResponseStore, open_storage
from tritok.preprocessing.chat.messages import AcceptedMedia
from tritok.preprocessing.chat.tools import log_left_out
from tritok.preprocessing.validate import check_row_count, check_size, size_of, with_size_limits
from tritok.serving import origin

T = TypeVar("T")
Asked = TypeVar("Asked", bound=ApiRequest)
Endpoint = Callable[[Request], Awaitable[Response]]

# Asks for the prompt in the reply, which is refused where a plugin has changed the prompt.
_SHOWS_PROMPT = {"exclude_input_in_output": False}
# With that, these would ask the engine to score the prompt. They do not change its ids.
_SCORING_FIELDS = ("logprobs", "top_logprobs")


class _Routes:
    def __init__(
        self,
        url: str,
        api_keys: ApiKeys,
        model_name: str,
        max_body_bytes: int,
        cutoffs: Cutoffs,
        store_url: str | None,
    ) -> None:
        self._url, self._store_url = url, store_url
        self._keys = api_keys
        self._name = model_name
        self._uploads = Uploads(max_body_bytes, cutoffs.uploads)
        self._cutoff = cutoffs.replies
        self._created = int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._triton = Upstream(self._url, self._name)
        # If Triton is up already, the first request need not wait for the checkpoint to load.
        self._triton.start_reading()
        self._engines = EngineStates(self._triton)
        self._scraping = asyncio.Lock()
        self._storage = open_storage(self._store_url)
        try:
            yield
        finally:
            await self._storage.aclose()
            await self._triton.close()

    async def health(self, _: Request) -> Response:
        await self._triton.check_ready()
        return json_response({"status": "ok"})

    async def version(self, _: Request) -> Response:
        return json_response({"version": __version__})

    async def scrape(self, _: Request) -> Response:
        engines = await self._engines.get()
        # With many keys, the text takes too long for the loop that streams.
        async with self._scraping:
            text = await asyncio.to_thread(metrics.exposition, engines, self._keys.names())
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def loads(self, request: Request) -> Response:
        """As SGLang's, where each engine is a rank."""
        self._authorize(request)
        loads = [engine.load for engine in await self._engines.get() if engine.load]
        if not loads:
            raise ApiError(503, "The engine is not ready, or Triton's metrics are off.", code="not_ready")
        ranks = [
            {
                "dp_rank": rank,
                "num_running_reqs": load.running,
                "num_waiting_reqs": load.waiting,
                "num_total_reqs": load.running + load.waiting,
                "token_usage": load.kv_cache_use,
            }
            for rank, load in enumerate(loads)
        ]
        now = datetime.now(timezone.utc).isoformat()
        return json_response({"timestamp": now, "version": __version__, "dp_rank_count": len(ranks), "loads": ranks})

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        catalog = await self._triton.catalog()
        if "name" in request.path_params:
            return json_response(await self._describe(catalog.find(request.path_params["name"]), request))
        listing: Json = {"object": "list", "data": [await self._describe(m, request) for m in catalog.models.values()]}
        if is_anthropic(request.scope):
            listing.update(has_more=False, first_id=listing["data"][0]["id"], last_id=listing["data"][-1]["id"])
        return json_response(listing)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, await self._read(request, openai_requests.read_chat), ChatWriter)

    async def completion(self, request: Request) -> Response:
        return await self._generate(
            request, await self._read(request, openai_requests.read_completion), CompletionWriter
        )

    async def response(self, request: Request) -> Response:
        store = self._store_for(request)
        writer = partial(ResponseWriter, save=store.save, is_open_responses="openresponses-version" in request.headers)
        return await self._generate(request, await self._read_response(request, store), writer)

    async def response_tokens(self, request: Request) -> Response:
        prompt = await self._prepare(request, await self._read_response(request, self._store_for(request)), {})
        return json_response({"object": "response.input_tokens", "input_tokens": prompt.reply.num_input_tokens})

    async def stored_response(self, request: Request) -> Response:
        store = self._store_for(request)
        if request.query_params.get("stream", "false").lower() != "false":
            message = "stream is not supported for a stored response. Leave it out."
            raise ApiError(400, message, "stream", "unsupported_parameter")
        body = await store.body(Reference("response_id", request.path_params["id"]))
        return Response(body, media_type="application/json")

    async def delete_response(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        await self._store_for(request).delete(Reference("response_id", response_id))
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    def lacking(self, status: int, message: str) -> Endpoint:
        """A route of OpenAI's that the gateway refuses by name."""

        async def refuse(request: Request) -> Response:
            self._authorize(request)
            raise ApiError(status, message, code="unsupported_parameter")

        return refuse

    async def message(self, request: Request) -> Response:
        return await self._generate(request, await self._read(request, read_message), MessageWriter)

    async def count_tokens(self, request: Request) -> Response:
        prompt = await self._prepare(request, await self._read(request, read_count_tokens), {})
        return json_response({"input_tokens": prompt.reply.num_input_tokens})

    async def tokenize(self, request: Request) -> Response:
        asked = await self._read(request, openai_requests.read_tokenize)
        prompt = await self._prepare(request, asked, _SHOWS_PROMPT)
        ids = prompt.ids.tolist()
        return json_response({"count": len(ids), "max_model_len": prompt.window, "tokens": ids, "token_strs": None})

    async def render_chat(self, request: Request) -> Response:
        [rendered] = await self._render(request, await self._read(request, openai_requests.read_chat))
        return json_response(rendered)

    async def render_completion(self, request: Request) -> Response:
        return json_response(await self._render(request, await self._read(request, openai_requests.read_completion)))

    async def render_response(self, request: Request) -> Response:
        [rendered] = await self._render(request, await self._read_response(request, self._store_for(request)))
        return json_response(rendered)

    async def detokenize(self, request: Request) -> Response:
        name, ids, skip_special_tokens = await self._read(request, openai_requests.read_detokenize)
        model = await self._choose(request, name)
        return json_response({"prompt": await self._triton.detokenize(ids, skip_special_tokens, model.deployment)})

    async def refuse(self, request: Request, error: Any) -> Response:
        """For whatever a route raises. A prompt's own refusals are counted by `serving`, and sent by `Answer`."""
        if isinstance(error, ClientDisconnect):
            return Response(status_code=400)
        headers = None
        if isinstance(error, HTTPException):
            headers = error.headers
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {show(request.scope['path'])}.")
        api_error = as_api_error(error)
        if api_error.status < 500 and not is_discovery(request.scope):
            self._triton.count_refusal(api_error.cause, getattr(request.state, "deployment", None))
        return error_response(api_error, request.scope, headers)

    async def _generate(self, request: Request, asked: Asked, writer: Callable[[str, Asked], ReplyWriter]) -> Response:
        model = await self._choose(request, asked.model)
        for kind in asked.left_out_tools:
            log_left_out(kind)
        own: Json = {"stream": asked.stream}
        if model.adapter:
            if asked.rows[0].get("lora_name") not in (None, b"", model.adapter.encode()):
                raise ApiError(400, "model and lora_name name different adapters. Give only one.", "lora_name")
            own["lora_name"] = model.adapter.encode()
        try:
            if len(asked.rows) > 1:
                await self._check_batch(asked.rows, model.deployment)
            rows = [model.deployment.declared(row | own) for row in asked.rows]
        except RequestError as error:
            raise as_api_error(error, asked.client_names) from None
        adapter = model.id if model.adapter else ""
        if (named := rows[0].get("lora_name")) and not adapter:
            adapter = next((name for name in model.deployment.adapters if name.encode() == named), "")
        return Answer(generate(rows, model.deployment), writer(model.id, asked), self._cutoff, adapter)

    async def _render(self, request: Request, asked: ApiRequest) -> list[Json]:
        """The ids that each of the request's prompts would have, for a router that scores prefixes."""
        model = await self._choose(request, asked.model)
        try:
            if len(asked.rows) > 1:
                await self._check_batch(asked.rows, model.deployment)
        except RequestError as error:
            raise as_api_error(error, asked.client_names) from None
        entry, rendered = entry_of(request.scope), []
        for row in asked.rows:
            plain = {name: value for name, value in row.items() if name not in _SCORING_FIELDS}
            prompt = await self._prepare(request, replace(asked, rows=[plain]), _SHOWS_PROMPT)
            rendered.append({"request_id": entry.id, "model": model.id, "token_ids": prompt.ids.tolist()})
        return rendered

    async def _check_batch(self, rows: Sequence[Row], deployment: Deployment) -> None:
        """Each prompt travels alone, so the limits on a whole request are checked here."""
        with blaming("text_input"):
            check_row_count(rows, deployment.limits)
        limits = with_size_limits(deployment.limits, max_input=0)
        if size_of(rows) > limits.max_prompt_bytes:
            limits = with_size_limits(deployment.limits, await deployment.window() or 0)
            check_size(rows, limits, AcceptedMedia())

    async def _prepare(self, request: Request, asked: ApiRequest, own: Json) -> Prompt:
        model = await self._choose(request, asked.model)
        try:
            prompt = await unless_client_leaves(request, model.deployment.prepare(asked.rows[0] | own))
        except TritokError as error:
            raise as_api_error(error, asked.client_names) from None
        entry_of(request.scope).input_tokens += prompt.reply.num_input_tokens
        return prompt

    async def _choose(self, request: Request, name: str) -> Model:
        model = (await self._triton.catalog()).choose(name)
        request.state.deployment = model.deployment
        entry = entry_of(request.scope)
        entry.model, entry.base_model = model.id, model.parent or model.id
        return model

    async def _describe(self, model: Model, request: Request) -> Json:
        entry = {"id": model.id, "object": "model", "created": self._created, "owned_by": "tritok"}
        entry["max_model_len"] = await model.deployment.window()
        if model.parent:
            entry["parent"] = model.parent
        if is_anthropic(request.scope):
            created = datetime.fromtimestamp(self._created, timezone.utc).isoformat()
            entry.update(type="model", display_name=model.id, created_at=created)
        return entry

    def _authorize(self, request: Request) -> bytes:
        """Notes the name of the client's key, and returns the owner of its stored responses."""
        caller = self._keys.authorize(request.headers)
        origin.set_key_name(caller.name)
        entry_of(request.scope).key_name = caller.name
        return caller.owner

    def _store_for(self, request: Request) -> ResponseStore:
        return ResponseStore(self._storage, self._authorize(request))

    async def _read(self, request: Request, read: Callable[[bytes], T]) -> T:
        """Nothing is read from a client without the key, and nothing beyond the limit."""
        self._authorize(request)
        return await self._uploads.read(request, read)

    async def _read_response(self, request: Request, store: ResponseStore) -> ResponseRequest:
        """A request that builds on stored responses is read twice: to learn which, and then with them."""
        uploads = self._uploads
        parts = await uploads.receive(request)
        try:
            return await uploads.parse(request, read_response, parts)
        except NotLoadedError as error:
            needed = error.entries
        stored = await store.load(needed, uploads.max_body_bytes - sum(map(len, parts)))
        read = partial(read_response, stored=stored)
        return await uploads.parse(request, read, parts, sum(map(len, stored.values())))


def _logged_as(route: str, endpoint: Endpoint) -> Endpoint:
    """The log has the route, and never the path, which is the client's own text."""

    async def logged(request: Request) -> Response:
        entry = entry_of(request.scope)
        entry.route = route
        response = await endpoint(request)
        if not isinstance(response, Answer):
            entry.status, entry.cause = response.status_code, ""
        return response

    return logged


def make_app(
    url: str, api_keys: ApiKeys, model_name: str, max_body_bytes: int, cutoffs: Cutoffs, store_url: str | None
) -> Starlette:
    """`url` is Triton's gRPC address. An empty `model_name` is worked out.

    Without `store_url`, responses are stored in memory.
    """
    routes = _Routes(url, api_keys, model_name, max_body_bytes, cutoffs, store_url)
    app = Starlette(lifespan=routes.lifespan)
    for method, path, endpoint in (
        ("GET", "/health", routes.health),
        ("GET", "/metrics", routes.scrape),
        ("GET", "/version", routes.version),
        ("GET", "/v1/loads", routes.loads),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.models),
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/completions", routes.completion),
        ("POST", "/v1/chat/completions/render", routes.render_chat),
        ("POST", "/v1/completions/render", routes.render_completion),
        ("POST", "/v1/responses", routes.response),
        ("POST", "/v1/responses/input_tokens", routes.response_tokens),
        ("POST", "/v1/responses/render", routes.render_response),
        ("GET", "/v1/responses/{id}", routes.stored_response),
        ("DELETE", "/v1/responses/{id}", routes.delete_response),
        # At this status, Codex goes on over HTTP.
        ("GET", "/v1/responses", routes.lacking(426, "This server has no WebSockets. Send a POST, with stream.")),
        ("POST", "/v1/responses/compact", routes.lacking(400, NO_COMPACTION)),
        ("POST", "/v1/responses/{id}/cancel", routes.lacking(400, "To cancel a response, close its connection.")),
        ("GET", "/v1/responses/{id}/input_items", routes.lacking(404, "This server does not list input_items.")),
        ("POST", "/v1/messages", routes.message),
        ("POST", "/v1/messages/count_tokens", routes.count_tokens),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
    ):
        app.router.add_route(path, _logged_as(path, endpoint), [method])
    for kind in (ApiError, TritokError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.refuse)
    return app
