"""The models that one Triton serves, under the names by which clients choose them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tritok.contract.fields import Row
from tritok.contract.prompt import Prompt
from tritok.contract.tensors import ENSEMBLE
from tritok.errors import NotReadyError, TritokError, show
from tritok.gateway.errors import ApiError
from tritok.gateway.transports import Transport
from tritok.repository.model_sets import ModelSet
from tritok.serving.admission import Admission
from tritok.serving.engine_client.triton import ModelInfo
from tritok.serving.tensors import check_undeclared
from tritok.settings import Settings

_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+/?$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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
        for name in row.keys() - self.ensemble.inputs.keys():
            check_undeclared(name, row[name])
        return {name: value for name, value in row.items() if name in self.ensemble.inputs}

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
    if _HUB_ID.fullmatch(source):
        return source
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
