"""What every adapter does: load, read tensors, answer, fail."""

from __future__ import annotations

import contextlib
import gc
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from tritok import contract
from tritok.checkpoint.model import Checkpoint
from tritok.errors import RequestError, TritokError
from tritok.memory import trim_heap
from tritok.preprocessing.request import check_unknown_keys
from tritok.serving.tensors import Array
from tritok.settings import Settings
from tritok.triton.repository.deployment import check_at_load
from tritok.triton.server.launcher import LOG_PREFIX

log = logging.getLogger("tritok")

_OUR_MODEL_PY = re.compile(rb"from tritok\.triton\.models\.\w+ import TritonPythonModel( +#.*)?\s*")
_FIELDS = [tensor.name for tensor in contract.ENSEMBLE_INPUTS]


@dataclass(frozen=True)
class Model:
    name: str
    repository: Path
    settings: Settings
    parameters: dict[str, str]
    decoupled: bool

    def is_ours(self, sibling: str) -> bool:
        """Whether another model of this repository still has the `model.py` that `tritok init` wrote."""
        sources = list((self.repository / sibling).glob("*/model.py"))
        return len(sources) == 1 and _OUR_MODEL_PY.fullmatch(sources[0].read_bytes()) is not None

    def checked(self, checkpoint: Checkpoint) -> Checkpoint:
        check_at_load(self.settings, self.repository, self.name, checkpoint)
        return checkpoint


@contextlib.contextmanager
def loading(args: Mapping[str, str]) -> Iterator[Model]:
    """The body of `initialize`. A refusal fails the load with its own words."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.handlers[0].setFormatter(logging.Formatter(LOG_PREFIX + "%(message)s"))
        log.setLevel(logging.INFO)
        log.propagate = False
    config = json.loads(args["model_config"])
    parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
    decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
    try:
        settings = Settings.from_parameters(parameters)
        yield Model(args["model_name"], Path(args["model_repository"]).parent, settings, parameters, decoupled)
    except TritokError as error:
        raise pb_utils.TritonModelException(str(error)) from None
    # Loading parses tens of megabytes of JSON. Give that memory back, and spare the collector what stays.
    gc.collect()
    gc.freeze()
    trim_heap()


def inputs_of(request: Any) -> dict[str, Array]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def check_parameters(request: Any) -> None:
    """Triton turns a key that names no input into a parameter, so a typo would pass."""
    try:
        text = request.parameters()
    except UnicodeDecodeError:
        raise RequestError("An unknown key, or its value, is not valid UTF-8. Remove it.") from None
    if len(text) > 2:
        try:
            keys = json.loads(text)
        except ValueError:
            raise RequestError("An unknown key has a value that is not valid JSON. Remove it.") from None
        check_unknown_keys(keys, _FIELDS)
