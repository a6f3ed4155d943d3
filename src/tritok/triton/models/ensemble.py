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
from tritok.checks import over_limit
from tritok.contract import ENGINE
from tritok.errors import BUSY, EngineError, RequestError
from tritok.serving.client import Loopback, own_grpc_address
from tritok.serving.service import Driver
from tritok.serving.tensors import Array
from tritok.triton.models import common
from tritok.triton.models.metrics import Metrics
from tritok.triton.models.outbox import QUIET_POLL_SECONDS, Client, Outbox
from tritok.triton.models.responses import Responder
from tritok.triton.models.shortcut import Shortcut
from tritok.triton.server.launcher import FAULT_VARIABLE

# A request's tensors, or why it is refused.
Arrival = tuple[Client, dict[str, Array] | Exception]


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._settings, self._decoupled = model.settings, model.decoupled
            self._loopback = Loopback(model.settings.grpc_address or own_grpc_address())
            self._metrics = Metrics(model.name)
            self._shortcut = Shortcut.load(model, self._metrics)
            checkpoint = self._shortcut.checkpoint if self._shortcut else Checkpoint.load(model.settings)
            vocabulary = model.checked(checkpoint).tokenizer.detokenizer
            self._driver = Driver(self._loopback, vocabulary, model.is_ours(ENGINE))
            del checkpoint
            self._loop = asyncio.new_event_loop()
            self._outbox = Outbox(self._metrics, self._loop)
            self._closing = False
            self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._watch()], daemon=True)
            self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        arrivals: list[Arrival] = []
        for request in requests:
            client = Client(Responder(request))
            try:
                common.check_parameters(request)
                arrivals.append((client, common.inputs_of(request)))
            except Exception as error:
                arrivals.append((client, error))
        self._loop.call_soon_threadsafe(self._start, arrivals)

    def finalize(self) -> None:
        self._closing = True
        self._thread.join()
        self._metrics.close()

    def _start(self, arrivals: list[Arrival]) -> None:
        for client, inputs in arrivals:
            try:
                if isinstance(inputs, Exception):
                    raise inputs
                client.rows = self._admit(inputs)
                client.task = self._loop.create_task(self._serve(client, inputs))
                self._outbox.open(client)
            except Exception as error:
                self._outbox.open(client)
                self._outbox.fail(client, error)

    def _admit(self, inputs: Mapping[str, Array]) -> int:
        """The number of prompts."""
        settings, running = self._settings, self._outbox.rows_in_flight
        rows = max(map(len, inputs.values()), default=1)
        if rows > settings.max_batch_rows:
            raise over_limit("The number of prompts", rows, settings.max_batch_rows, "--max-batch-rows")
        if running + rows > settings.max_requests:
            raise RequestError(
                f"{BUSY}: {running} prompts are in flight, and the limit is {settings.max_requests}. "
                "Try again, or raise --max-requests.",
                "busy",
            )
        if not self._decoupled and "stream" in inputs and inputs["stream"].any():
            raise RequestError("ensemble_unary cannot stream. Send stream to the model ensemble.", "unsupported")
        return rows

    async def _serve(self, client: Client, inputs: dict[str, Array]) -> None:
        try:
            prompts = (self._shortcut and self._shortcut.prepare(inputs)) or await self._driver.prepare(inputs)
            client.expect(prompts)
            await self._driver.generate(prompts, inputs, partial(self._outbox.put, client))
        except Exception as error:
            self._outbox.fail(client, error)

    async def _watch(self) -> None:
        """When a model's process dies, Triton lets its requests hang. `serve` notices, and says so in a file."""
        fault = Path(os.environ[FAULT_VARIABLE]) if FAULT_VARIABLE in os.environ else None
        while not self._closing:
            await asyncio.sleep(QUIET_POLL_SECONDS / (2 if self._outbox.clients else 1))
            self._loopback.close_idle()
            self._outbox.poll_quiet_clients()
            if self._outbox.clients and fault and fault.exists():
                self._end_all(fault.read_text())
        self._end_all("The server is shutting down.")
        self._loopback.close()
        await asyncio.sleep(0)

    def _end_all(self, reason: str) -> None:
        for client in self._outbox.clients:
            self._outbox.fail(client, EngineError(reason))
        self._outbox.flush()
