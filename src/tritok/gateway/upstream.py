"""The Triton behind the gateway."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tritok import contract
from tritok.checkpoint.adapters import adapter_names
from tritok.errors import EngineError
from tritok.fields import Row
from tritok.gateway.body import ApiRequest
from tritok.gateway.ways import Way, choose_way
from tritok.parsing import parse_strings
from tritok.prompt import Prompt
from tritok.serving.client import ModelInfo, TritonClient
from tritok.serving.events import Event
from tritok.serving.messages import infer_request, outputs_of
from tritok.serving.service import PREPARE_SECONDS, call_preprocessing
from tritok.serving.tensors import check_undeclared
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Triton may come back with another model.
_CONFIG_SECONDS = 5
_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+/?$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Deployment:
    # The parameter `tokenizer_dir`.
    source: str
    ensemble: ModelInfo
    way: Way
    # The parameter `lora`.
    lora: str = ""

    @property
    def adapters(self) -> list[str]:
        return adapter_names(parse_strings(self.lora) or ())

    def declared(self, row: Row) -> dict[str, Any]:
        """The fields that this repository has a tensor for. Any other is refused, unless it asks for nothing."""
        for name in row.keys() - self.ensemble.inputs.keys():
            check_undeclared(name, row[name])
        return {name: value for name, value in row.items() if name in self.ensemble.inputs}


def public_name(source: str) -> str:
    """A Hugging Face id or a folder's name. A path would tell clients about the server's disk."""
    if cached := _HUB_CACHE.search(source):
        return cached[1].replace("--", "/")
    if _HUB_ID.fullmatch(source):
        return source
    return PurePosixPath(source).name or contract.ENSEMBLE


class Upstream:
    """Make and use it on one event loop."""

    def __init__(self, url: str) -> None:
        self._client = TritonClient(url)
        self._deployment: Deployment | None = None
        self._read_at = 0.0
        self._reading: asyncio.Task[Deployment] | None = None
        self._said = ""
        self._trips: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        if self._deployment:
            self._deployment.way.close()
        self._client.close()

    async def check_ready(self) -> None:
        for model in (contract.PREPROCESSING, contract.ENGINE, contract.ENSEMBLE):
            await self._client.check_ready(model)

    async def deployment(self) -> Deployment:
        known = self._deployment
        if known and known.way.is_current() and time.monotonic() - self._read_at < _CONFIG_SECONDS:
            return known
        # It may load a checkpoint, so all who wait share one reading, and none that leaves cancels it.
        return await asyncio.shield(self.start_reading())

    def start_reading(self) -> asyncio.Task[Deployment]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_deployment())
            self._reading.add_done_callback(_ignore_outcome)
        return self._reading

    async def tokenize(self, request: ApiRequest) -> Prompt:
        [prompt] = await call_preprocessing(self._client, request.rows, Settings())
        return prompt

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        if not ids:
            return ""
        inputs = {"TOKENS_BATCH": np.array([[ids]], np.int32), "SKIP_SPECIAL_TOKENS": np.array([[skip_special_tokens]])}
        response = await self._client.infer(infer_request(contract.POSTPROCESSING, inputs), PREPARE_SECONDS)
        return str(outputs_of(response)[contract.REPLY_NAMES["text_output"]].item(0).decode())

    async def generate(self, request: ApiRequest, deployment: Deployment) -> AsyncGenerator[list[Event], None]:
        """Whatever has arrived, from the time that every prompt has been accepted. Closing it stops the engine.

        Each prompt takes its own trip, since one tensor cannot hold prompts of ids that differ in length.
        """
        rows = [deployment.declared(row) | {"stream": request.stream} for row in request.rows]
        arrived: list[Event] = []
        silent = set(range(len(rows)))
        changed = asyncio.Event()

        async def follow(number: int) -> None:
            def emit(event: Event) -> None:
                event.row = number
                arrived.append(event)
                silent.discard(number)
                changed.set()

            try:
                await deployment.way.generate(rows[number], emit)
            finally:
                changed.set()

        tasks = [asyncio.create_task(follow(number)) for number in range(len(rows))]
        for task in tasks:
            # A trip that is cancelled may take a while to end.
            self._trips.add(task)
            task.add_done_callback(self._trips.discard)
            task.add_done_callback(_ignore_outcome)
        try:
            while True:
                await changed.wait()
                changed.clear()
                ended = [task for task in tasks if task.done()]
                if arrived and not silent:
                    events = arrived.copy()
                    arrived.clear()
                    yield events
                for task in ended:
                    task.result()
                if len(ended) == len(tasks):
                    return
        finally:
            for task in tasks:
                task.cancel()

    async def _read_deployment(self) -> Deployment:
        stored = (await self._client.describe(contract.PREPROCESSING)).parameters
        ensemble = await self._client.describe(contract.ENSEMBLE)
        if "finish_reason" not in ensemble.outputs:
            raise EngineError("Triton's ensemble is not tritok's. Write the repository with `tritok init`.")
        known = self._deployment
        if known and known.way.is_current() and known.ensemble == ensemble:
            way = known.way
        else:
            way, obstacle = await choose_way(self._client, ensemble)
            self._say_once(obstacle)
            if known:
                known.way.close()
        self._deployment = Deployment(stored.get("tokenizer_dir", ""), ensemble, way, stored.get("lora", ""))
        self._read_at = time.monotonic()
        return self._deployment

    def _say_once(self, obstacle: str) -> None:
        line = "The gateway calls the engine directly."
        if obstacle:
            line = f"The gateway goes through Triton's models, which costs more CPU, because {obstacle}."
        if line != self._said:
            self._said = line
            log.info("%s", line)


def _ignore_outcome(task: asyncio.Task[Any]) -> None:
    """asyncio logs an exception that nobody has looked at, and those who wait for this task may have left."""
    if not task.cancelled():
        task.exception()
