"""The Triton behind the gateway."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tritok.checkpoint.adapters import adapter_names
from tritok.contract.tensors import ENSEMBLE, MODELS, REPLY_NAMES
from tritok.errors import EngineError, NotReadyError
from tritok.gateway.catalog import Catalog, Deployment
from tritok.gateway.transports import choose_transport
from tritok.gateway.trips import ignore_outcome
from tritok.repository.model_sets import ModelSet, role_of, set_of
from tritok.serving.admission import Admission
from tritok.serving.engine_client.requests import infer_request, outputs_of
from tritok.serving.engine_client.triton import ModelInfo, TritonClient
from tritok.serving.service import PREPARE_SECONDS
from tritok.settings import Settings
from tritok.support.parsing import parse_strings

log = logging.getLogger(__name__)

# Triton may load other models, or come back with them.
_CONFIG_SECONDS = 5


class Upstream:
    """Make and use it on one event loop."""

    def __init__(self, url: str, served_name: str) -> None:
        self._client = TritonClient(url)
        self._served_name = served_name
        self._catalog: Catalog | None = None
        # By the name of the ensemble. One that has been unloaded stays, closed, so that its names do.
        self._deployments: dict[str, Deployment] = {}
        # Models that are none of tritok's ensembles, each with the connection that said so.
        self._others: dict[str, object] = {}
        self._read_at = 0.0
        self._reading: asyncio.Task[Catalog] | None = None
        self._said: dict[str, str] = {}

    async def close(self) -> None:
        await self._close_transports(self._deployments)
        self._client.close()

    async def check_ready(self) -> None:
        for deployment in (await self.catalog()).deployments:
            names = deployment.names
            for model in (names.preprocessing, names.engine, names.ensemble):
                await self._client.check_ready(model)

    async def catalog(self) -> Catalog:
        """It has at least one model."""
        known = self._catalog
        is_fresh = time.monotonic() - self._read_at < _CONFIG_SECONDS
        if known and is_fresh and all(map(self._is_current, known.deployments)):
            return known
        # It may load a checkpoint, so all who wait share one reading, and none that leaves cancels it.
        return await asyncio.shield(self.start_reading())

    def start_reading(self) -> asyncio.Task[Catalog]:
        if self._reading is None or self._reading.done():
            # It is no part of the request that happens to start it.
            self._reading = contextvars.Context().run(asyncio.create_task, self._read_catalog())
            self._reading.add_done_callback(ignore_outcome)
        return self._reading

    def count_refusal(self, cause: str, deployment: Deployment | None) -> None:
        """One that names no model counts for the first."""
        deployment = deployment or next((one for one in self._deployments.values() if self._is_current(one)), None)
        if deployment:
            deployment.transport.metrics.refused(cause)

    async def detokenize(self, ids: list[int], skip_special_tokens: bool, deployment: Deployment) -> str:
        if not ids:
            return ""
        inputs = {"TOKENS_BATCH": np.array([[ids]], np.int32), "SKIP_SPECIAL_TOKENS": np.array([[skip_special_tokens]])}
        response = await self._client.infer(
            infer_request(deployment.names.postprocessing, inputs), seconds=PREPARE_SECONDS
        )
        return str(outputs_of(response)[REPLY_NAMES["text_output"]].item(0).decode())

    async def _read_catalog(self) -> Catalog:
        try:
            models = await self._client.list_models()
        except NotReadyError:
            # An operator may have restricted that call. If Triton is down, the next one says so.
            models = dict.fromkeys(MODELS, True)
        ready, unready = [], []
        failure: EngineError = NotReadyError("Triton has none of tritok's ensembles. Write one with `tritok init`.")
        for name in filter(self._may_be_an_ensemble, models):
            names = set_of(name, models)
            try:
                ensemble = await self._client.describe(name)
                if _is_ours(ensemble):
                    ready.append(await self._read_deployment(names, ensemble))
                elif name == ENSEMBLE:
                    failure = EngineError("Triton's ensemble is not tritok's. Write the repository with `tritok init`.")
                else:
                    self._others[name] = self._client.connection
            except NotReadyError as error:
                if role_of(name) or name in self._deployments:
                    unready.append(self._deployments[name].names if name in self._deployments else names)
                    failure = error
        await self._close_transports(self._deployments.keys() - {one.names.ensemble for one in ready})
        if not ready:
            raise failure
        known: dict[ModelSet, Deployment | None] = {deployment.names: deployment for deployment in ready}
        known |= {names: self._deployments.get(names.ensemble) for names in unready}
        self._catalog = Catalog(known, unready, self._served_name)
        self._read_at = time.monotonic()
        return self._catalog

    def _may_be_an_ensemble(self, name: str) -> bool:
        is_other = name in self._others and self._others[name] is self._client.connection
        return role_of(name) in ("", ENSEMBLE) and not is_other

    def _is_current(self, deployment: Deployment) -> bool:
        """On a new connection, the server may be another."""
        is_connected = deployment.connection is not None and deployment.connection is self._client.connection
        return is_connected and deployment.transport.is_current()

    async def _close_transports(self, ensembles: Collection[str]) -> None:
        for name, deployment in list(self._deployments.items()):
            if name in ensembles and not deployment.transport.is_closed:
                await deployment.transport.close()

    async def _read_deployment(self, names: ModelSet, ensemble: ModelInfo) -> Deployment:
        if len(ensemble.steps) == 3:
            first, engine, last = ensemble.steps
            names = replace(names, preprocessing=first, engine=engine, postprocessing=last)
        stored = (await self._client.describe(names.preprocessing)).parameters
        limits, connection = Settings.from_parameters(ensemble.parameters or stored), self._client.connection
        known = self._deployments.get(names.ensemble)
        adapters = adapter_names(parse_strings(stored.get("lora", "")) or ())
        if known and self._is_current(known) and known.ensemble == ensemble and known.names == names:
            transport, unsent = known.transport, known.unsent
        else:
            await self._close_transports([names.ensemble])
            transport, obstacle = await choose_transport(self._client, names, ensemble)
            unsent = Admission(limits.max_requests)
            self._say_once(names, obstacle)
        source = stored.get("tokenizer_dir", "")
        self._deployments[names.ensemble] = Deployment(
            names, source, adapters, ensemble, transport, limits, unsent, connection
        )
        return self._deployments[names.ensemble]

    def _say_once(self, names: ModelSet, obstacle: str) -> None:
        line = "The gateway calls the engine directly."
        if obstacle:
            line = f"The gateway goes through Triton's models, which costs more CPU, because {obstacle}."
        if names.label:
            line = f"{names.label}: {line}"
        if line != self._said.get(names.ensemble):
            self._said[names.ensemble] = line
            log.info("%s", line)


def _is_ours(model: ModelInfo) -> bool:
    """`ensemble_unary` has the same tensors, and is neither decoupled nor a true ensemble."""
    return {"text_output", "finish_reason"} <= model.outputs and (model.decoupled or bool(model.steps))
