"""The Triton behind the gateway."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from dataclasses import replace

import numpy as np

from tritok import contract
from tritok.checkpoint.adapters import adapter_names
from tritok.errors import EngineError, NotReadyError, TritokError
from tritok.fields import Row
from tritok.gateway.catalog import Catalog, Deployment
from tritok.gateway.trips import ignore_outcome
from tritok.gateway.ways import choose_way
from tritok.model_sets import ModelSet, role_of, set_of
from tritok.parsing import parse_strings
from tritok.prompt import Prompt
from tritok.serving.client import ModelInfo, TritonClient
from tritok.serving.messages import infer_request, outputs_of
from tritok.serving.service import PREPARE_SECONDS, call_preprocessing
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Triton may load other models, or come back with them.
_CONFIG_SECONDS = 5


class Upstream:
    """Make and use it on one event loop."""

    def __init__(self, url: str, served_name: str) -> None:
        self._client = TritonClient(url)
        self._served_name = served_name
        self._catalog: Catalog | None = None
        # By the name of the ensemble.
        self._deployments: dict[str, Deployment] = {}
        # Models that are none of tritok's ensembles, each with the number of the connection that said so.
        self._others: dict[str, int] = {}
        self._read_at = 0.0
        self._reading: asyncio.Task[Catalog] | None = None
        self._said: dict[str, str] = {}

    def close(self) -> None:
        for deployment in self._deployments.values():
            deployment.way.close()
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
        if known and is_fresh and all(deployment.way.is_current() for deployment in known.deployments):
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
        deployment = deployment or next(iter(self._deployments.values()), None)
        if deployment:
            deployment.way.count_refusal(cause)

    async def tokenize(self, row: Row, deployment: Deployment) -> Prompt:
        rows = [deployment.declared(row)]
        [prompt] = await call_preprocessing(self._client, rows, Settings(), deployment.names.preprocessing)
        return prompt

    async def window(self, deployment: Deployment) -> int | None:
        """Only preprocessing knows it. None where a plugin or a default has the question refused."""
        try:
            return (await self.tokenize({"text_input": b"a"}, deployment)).window
        except NotReadyError:
            raise
        except TritokError:
            return None

    async def detokenize(self, ids: list[int], skip_special_tokens: bool, deployment: Deployment) -> str:
        if not ids:
            return ""
        inputs = {"TOKENS_BATCH": np.array([[ids]], np.int32), "SKIP_SPECIAL_TOKENS": np.array([[skip_special_tokens]])}
        response = await self._client.infer(infer_request(deployment.names.postprocessing, inputs), PREPARE_SECONDS)
        return str(outputs_of(response)[contract.REPLY_NAMES["text_output"]].item(0).decode())

    async def _read_catalog(self) -> Catalog:
        try:
            models = await self._client.list_models()
        except NotReadyError:
            # An operator may have restricted that call. If Triton is down, the next one says so.
            models = dict.fromkeys(contract.MODELS, True)
        ready, unready = [], []
        failure: EngineError = NotReadyError("Triton has none of tritok's ensembles. Write one with `tritok init`.")
        for name in filter(self._may_be_an_ensemble, models):
            names = set_of(name, models)
            try:
                ensemble = await self._client.describe(name)
                if _is_ours(ensemble):
                    ready.append(await self._read_deployment(names, ensemble))
                elif name == contract.ENSEMBLE:
                    failure = EngineError("Triton's ensemble is not tritok's. Write the repository with `tritok init`.")
                else:
                    self._others[name] = self._client.connection_number
            except NotReadyError as error:
                if role_of(name) or name in self._deployments:
                    unready.append(self._deployments[name].names if name in self._deployments else names)
                    failure = error
        if not ready:
            raise failure
        known: dict[ModelSet, Deployment | None] = {deployment.names: deployment for deployment in ready}
        known |= {names: self._deployments.get(names.ensemble) for names in unready}
        self._catalog = Catalog(known, unready, self._served_name)
        self._read_at = time.monotonic()
        return self._catalog

    def _may_be_an_ensemble(self, name: str) -> bool:
        return role_of(name) in ("", contract.ENSEMBLE) and self._others.get(name) != self._client.connection_number

    async def _read_deployment(self, names: ModelSet, ensemble: ModelInfo) -> Deployment:
        if len(ensemble.steps) == 3:
            first, engine, last = ensemble.steps
            names = replace(names, preprocessing=first, engine=engine, postprocessing=last)
        stored = (await self._client.describe(names.preprocessing)).parameters
        known = self._deployments.get(names.ensemble)
        if known and known.way.is_current() and known.ensemble == ensemble and known.names == names:
            way = known.way
        else:
            way, obstacle = await choose_way(self._client, names, ensemble)
            self._say_once(names, obstacle)
            if known:
                known.way.close()
        adapters = adapter_names(parse_strings(stored.get("lora", "")) or ())
        source = stored.get("tokenizer_dir", "")
        limits = Settings.from_parameters(ensemble.parameters or stored)
        self._deployments[names.ensemble] = Deployment(names, source, adapters, ensemble, way, limits)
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
