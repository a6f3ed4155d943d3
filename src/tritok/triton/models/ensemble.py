"""`ensemble` and `ensemble_unary`: a Python model that drives the others from one asyncio thread."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.pieces import Detokenizer
from tritok.errors import BUSY, EngineError, RequestError
from tritok.preprocessing.values import over_limit
from tritok.triton.driver import Driver
from tritok.triton.launcher import FAULT_VARIABLE
from tritok.triton.loopback import Loopback, own_grpc_address
from tritok.triton.models import common
from tritok.triton.models.metrics import Metrics
from tritok.triton.models.outbox import Client, Outbox
from tritok.triton.tensors import Array

_WATCH_SECONDS = 0.25


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._settings, self._decoupled = model.settings, model.decoupled
            address = model.settings.grpc_address or own_grpc_address()
            vocabulary = model.checked(Checkpoint.load(model.settings)).tokenizer.detokenizer
            self._metrics = Metrics(model.name)
            self._outbox = Outbox(self._metrics)
            self._tasks: dict[Client, asyncio.Task[None]] = {}
            self._loop = asyncio.new_event_loop()
            self._loop.run_until_complete(self._connect(address, vocabulary))
            self._thread = threading.Thread(target=self._loop.run_forever, name="ensemble", daemon=True)
            self._thread.start()

    async def _connect(self, address: str, vocabulary: Detokenizer) -> None:
        self._loopback = Loopback(address)
        self._driver = Driver(self._loopback, vocabulary)
        self._watcher = asyncio.ensure_future(self._watch())

    def execute(self, requests: list[Any]) -> None:
        accepted = []
        for request in requests:
            client = Client(request.get_response_sender())
            try:
                inputs = self._admit(request, client)
            except Exception as error:
                client.rows = 0
                self._outbox.open(client)
                self._outbox.fail(client, error)
            else:
                self._outbox.open(client)
                accepted.append((client, inputs))
        self._loop.call_soon_threadsafe(self._start, accepted)

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._outbox.close()
        self._metrics.close()

    def _admit(self, request: Any, client: Client) -> dict[str, Array]:
        settings = self._settings
        common.check_parameters(request)
        inputs = common.inputs_of(request)
        client.rows = max([len(array) for array in inputs.values()], default=1)
        if client.rows > settings.max_batch_rows:
            raise over_limit("The number of prompts", client.rows, settings.max_batch_rows, "--max-batch-rows")
        if self._outbox.rows_in_flight + client.rows > settings.max_requests:
            raise RequestError(
                f"{BUSY}: {self._outbox.rows_in_flight} prompts are in flight, and the limit is "
                f"{settings.max_requests}. Try again, or raise --max-requests.",
                "busy",
            )
        if not self._decoupled and "stream" in inputs and inputs["stream"].any():
            raise RequestError("ensemble_unary cannot stream. Send stream to the model ensemble.", "unsupported")
        client.cancel = partial(self._loop.call_soon_threadsafe, self._cancel, client)
        return inputs

    def _start(self, accepted: list[tuple[Client, dict[str, Array]]]) -> None:
        for client, inputs in accepted:
            if not client.left:
                self._tasks[client] = task = self._loop.create_task(self._serve(client, inputs))
                task.add_done_callback(partial(self._forget, client))

    def _forget(self, client: Client, _: object) -> None:
        del self._tasks[client]
        # It refers to the client, and Triton frees a request's resources only when its sender is gone.
        client.cancel = lambda: None

    def _cancel(self, client: Client) -> None:
        if task := self._tasks.get(client):
            task.cancel()

    async def _serve(self, client: Client, inputs: dict[str, Array]) -> None:
        try:
            prompts = await self._driver.prepare(inputs)
            client.expect(prompts)
            await self._driver.generate(prompts, inputs, partial(self._outbox.put, client))
        except asyncio.CancelledError:
            self._outbox.fail(client, EngineError("The request was ended early."))
            raise
        except Exception as error:
            self._outbox.fail(client, error)

    async def _watch(self) -> None:
        """When a model's process dies, Triton lets its requests hang. `serve` notices, and says so in a file."""
        fault = Path(os.environ[FAULT_VARIABLE]) if FAULT_VARIABLE in os.environ else None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._loopback.close_idle()
            if fault and fault.exists():
                self._end_all(fault.read_text())

    def _end_all(self, reason: str) -> None:
        for client in self._outbox.clients():
            self._outbox.fail(client, EngineError(reason))
            self._cancel(client)

    async def _disconnect(self) -> None:
        self._watcher.cancel()
        self._end_all("The server is shutting down.")
        await self._loopback.close()
