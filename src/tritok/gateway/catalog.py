"""The models that one Triton serves, under the names by which clients choose them."""

import asyncio
import contextvars
import logging
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tritok.checkpoint.adapters import adapter_names
from tritok.contract.fields import CARRIED, Row
from tritok.contract.messages import CheckHealth
from tritok.contract.prompt import Prompt
from tritok.contract.tensors import ENSEMBLE, MODELS, REPLY_NAMES
from tritok.errors import EngineError, NotReadyError, TritokError, show
from tritok.gateway.errors import ApiError
from tritok.gateway.transports import Direct, Transport, choose_transport
from tritok.repository.read import ModelSet, role_of, set_of
from tritok.serving.engine_client.engine import EngineClient
from tritok.serving.engine_client.triton import CONTROL_SECONDS, ModelInfo, TritonClient, infer_request, outputs_of
from tritok.serving.service import PREPARE_SECONDS
from tritok.serving.sharing import Admission
from tritok.serving.tensors import arrays_of, check_undeclared
from tritok.settings import Settings
from tritok.support.parsing import parse_strings

_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+/?$")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@[^/@]+)?")

log = logging.getLogger(__name__)

# Triton may load other models, or come back with them.
_CONFIG_SECONDS = 5


@dataclass(frozen=True)
class Deployment:
    """One set of Triton's models."""

    names: ModelSet
    # The parameter `tokenizer_dir`.
    source: str
    adapters: Sequence[str]
    ensemble: ModelInfo
    transport: Transport
    limits: Settings
    # Counts the prompts whose replies this process has not yet handed to their clients.
    unsent: Admission
    # The connection to Triton on which all this was learnt.
    connection: object

    def declared(self, row: Row) -> dict[str, Any]:
        """The fields that this repository has a tensor for. Any other is refused, unless it asks for nothing."""
        known = self.ensemble.inputs.keys() | CARRIED
        for name in row.keys() - known:
            check_undeclared(name, row[name])
        return {name: value for name, value in row.items() if name in known}

    async def prepare(self, row: Row) -> Prompt:
        return await self.transport.prepare(self.declared(row))

    async def window(self) -> int | None:
        """The model's window, which only a prompt tells. None where a plugin or a default has that refused."""
        try:
            return (await self.prepare({"text_input": b"a"})).window
        except NotReadyError:
            raise
        except TritokError:
            return None


@dataclass(frozen=True)
class Model:
    """What a client can name."""

    id: str
    deployment: Deployment
    # For an adapter: its name, and its base model's id.
    adapter: str = ""
    parent: str = ""


def public_name(source: str) -> str:
    """A Hugging Face id or a folder's name. A path would tell clients about the server's disk."""
    if cached := _HUB_CACHE.search(source):
        return cached[1].replace("--", "/")
    if hub := _HUB_ID.fullmatch(source):
        return hub[1]
    return PurePosixPath(source).name or ENSEMBLE


class Catalog:
    """A name means the same model whichever others are loaded."""

    def __init__(self, known: Mapping[ModelSet, Deployment | None], unready: Sequence[ModelSet], served_name: str):
        """`known` has each set of the repository as it was last seen, or None for one that never was.

        `served_name` is for the set with the usual names, or for the only one.
        """
        self._unready = unready
        self._unloaded_names = {name for names in unready for name in (names.label, names.ensemble)}
        sets = sorted(known, key=lambda names: names.label)
        everything: dict[str, Model] = {}
        for names in sets:
            if deployment := known[names]:
                name = _base_name(deployment, sets, served_name)
                everything[name] = Model(name, deployment)

        # Of two adapters with one name, the first has it. A set that was never seen may have any adapter.
        unseen = [names.label for names in sets if known[names] is None]
        for base in list(everything.values()):
            for adapter in base.deployment.adapters:
                name = adapter
                if any(label < base.deployment.names.label for label in unseen):
                    self._unloaded_names.add(adapter)
                if name in everything or name in self._unloaded_names:
                    name = f"{base.id}/{adapter}"
                everything[name] = Model(name, base.deployment, adapter, base.id)

        self.models = {name: model for name, model in everything.items() if model.deployment.names not in unready}
        self._unloaded_names |= everything.keys() - self.models.keys()
        self.deployments = [model.deployment for model in self.models.values() if not model.adapter]

    def choose(self, asked: str) -> Model:
        """For a request. Where there is only one model, any name will do."""
        models = list(self.models.values())
        if len(models) == 1 and not self._unready:
            return models[0]
        if asked:
            return self.find(asked)
        for model in models:
            if not model.deployment.names.label or (len(self.deployments) == 1 and not self._unready):
                return model
        message = f"model is missing. This server has {', '.join(self.models)}."
        raise ApiError(400, message, "model", "missing_required_parameter")

    def find(self, asked: str) -> Model:
        if asked in self.models:
            return self.models[asked]
        if asked in self._unloaded_names:
            raise NotReadyError(f"The model {asked} is not loaded.")
        matches = [model for model in self.models.values() if asked in _other_names(model)]
        if len(matches) == 1:
            return matches[0]
        message = f"There is no model {show(asked)}. This server has {', '.join(self.models)}."
        raise ApiError(404, message, "model", "model_not_found")


def _base_name(deployment: Deployment, sets: Sequence[ModelSet], served_name: str) -> str:
    label = deployment.names.label
    if served_name and len(sets) == 1:
        return served_name
    if label:
        return label
    name = served_name or public_name(deployment.source)
    if any(name == names.label for names in sets):
        return deployment.names.ensemble
    return name


def _other_names(model: Model) -> tuple[str, ...]:
    if model.adapter:
        return (f"{model.parent}/{model.adapter}",)
    source, names = model.deployment.source, model.deployment.names
    return model.id.rpartition("/")[2], public_name(source), source, names.ensemble, names.label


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
        self._checking: asyncio.Task[None] | None = None
        self._said: dict[str, str] = {}

    async def close(self) -> None:
        await self._close_transports(self._deployments)
        self._client.close()

    async def check_ready(self) -> None:
        """Raises `NotReadyError` unless every engine answers. It waits behind no request, so a busy one passes."""
        # Anyone may ask, so all who wait share one check.
        if self._checking is None or self._checking.done():
            self._checking = contextvars.Context().run(asyncio.create_task, self._check_deployments())
            self._checking.add_done_callback(ignore_outcome)
        await asyncio.shield(self._checking)

    async def _check_deployments(self) -> None:
        for deployment in (await self.catalog()).deployments:
            names = deployment.names
            for model in (names.preprocessing, names.engine, names.ensemble):
                await self._client.check_ready(model)
            try:
                await self._check_engine(deployment)
            except TritokError as error:
                raise NotReadyError(str(error)) from None

    async def _check_engine(self, deployment: Deployment) -> None:
        """Reaches the engine by the route that a request takes."""
        names = deployment.names
        if isinstance(deployment.transport, Direct):
            await deployment.transport.engine.check_health()
        elif deployment.ensemble.decoupled:
            request = infer_request(names.ensemble, arrays_of([{"text_input": b"a"}]))
            await self._client.infer_decoupled(request, CheckHealth(), CONTROL_SECONDS)
        else:
            # Only a process beside the engine can tell that it is paused, and must then be sent nothing.
            request = infer_request(names.postprocessing, {"TOKENS_BATCH": np.zeros((1, 1, 1), np.int32)})
            await self._client.infer(request, CheckHealth(), CONTROL_SECONDS)
            is_ours = "tritok_format" in (await self._client.describe(names.engine)).parameters
            await EngineClient(self._client, is_ours, names=names).check_health()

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


def ignore_outcome(task: asyncio.Task[Any]) -> None:
    """asyncio logs an exception that nobody has looked at, and those who wait for this task may have left."""
    if not task.cancelled():
        task.exception()
