"""The models that one Triton serves, under the names by which clients choose them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tritok import contract
from tritok.errors import NotReadyError, show
from tritok.fields import Row
from tritok.gateway.errors import ApiError
from tritok.gateway.ways import Way
from tritok.model_sets import ModelSet
from tritok.serving.client import ModelInfo
from tritok.serving.tensors import check_undeclared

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
    way: Way

    def declared(self, row: Row) -> dict[str, Any]:
        """The fields that this repository has a tensor for. Any other is refused, unless it asks for nothing."""
        for name in row.keys() - self.ensemble.inputs.keys():
            check_undeclared(name, row[name])
        return {name: value for name, value in row.items() if name in self.ensemble.inputs}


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
    return PurePosixPath(source).name or contract.ENSEMBLE


class Catalog:
    def __init__(self, deployments: Sequence[Deployment], unready: Sequence[ModelSet], served_name: str) -> None:
        """`served_name` is for the set with the usual names, or for the only one."""
        self.deployments = deployments
        self._unready = unready
        self.models: dict[str, Model] = {}
        labels = {deployment.names.label for deployment in deployments}
        for deployment in deployments:
            name = deployment.names.label
            if served_name and (not name or len(deployments) == 1):
                name = served_name
            elif not name:
                name = public_name(deployment.source)
            if name in labels and not deployment.names.label:
                name = deployment.names.ensemble
            self.models[name] = Model(name, deployment)
        for base in list(self.models.values()):
            for adapter in base.deployment.adapters:
                name = adapter
                if name in self.models:
                    name = f"{base.id}/{adapter}"
                self.models[name] = Model(name, base.deployment, adapter, base.id)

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
        if any(asked in (names.label, names.ensemble) for names in self._unready):
            raise NotReadyError(f"The model {asked} is not loaded.")
        matches = [model for model in self.models.values() if not model.adapter and asked in _other_names(model)]
        if len(matches) == 1:
            return matches[0]
        message = f"There is no model {show(asked)}. This server has {', '.join(self.models)}."
        raise ApiError(404, message, "model", "model_not_found")


def _other_names(model: Model) -> tuple[str, ...]:
    source, names = model.deployment.source, model.deployment.names
    return model.id.rpartition("/")[2], public_name(source), source, names.ensemble, names.label
