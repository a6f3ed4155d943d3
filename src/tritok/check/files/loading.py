"""Whether Triton would load a repository, by Triton's own rules. Standard library only; no model's code is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from tritok.check.files import config, ensemble, folders, schema, stages
from tritok.check.findings import Finding
from tritok.repository.pbtxt import VARIABLE
from tritok.repository.read import ModelFolder, read_models


def check_loading(repository: Path, count_gpus: Callable[[], int | None]) -> Iterator[Finding]:
    """Leaves out what `Guard.check_repository` finds, such as a config that does not parse."""
    models, unreadable = read_models(repository)
    if not models and not unreadable:
        return
    yield from folders.check_strays(repository)
    yield from schema.warn_if_unavailable()
    # A config that Triton cannot read says nothing reliable about the rest.
    readable = {}
    for name, model in models.items():
        if _has_bare_variable(model):
            continue
        errors = list(folders.check_encoding(model)) or list(schema.check_fields(model))
        yield from errors
        if not errors:
            readable[name] = model
    for model in readable.values():
        yield from folders.check_model(model)
        yield from config.check_config(model, count_gpus)
        if model.config.has("ensemble_scheduling"):
            yield from ensemble.check_ensemble(model, readable)
    yield from stages.check_stages(readable)


def _has_bare_variable(model: ModelFolder) -> bool:
    return any(VARIABLE.search(value.text) and not value.quoted for value in model.config.values())
