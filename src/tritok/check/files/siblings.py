"""Finds an ensemble that would be answered by another checkpoint's models. Standard library only."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tritok.check.findings import Finding
from tritok.contract.tensors import ENGINE
from tritok.repository.model_sets import set_of
from tritok.repository.read import ModelFolder

# They say which model answers.
_IDENTITY = ("tokenizer_dir", "gpt_model_path", "backend", "lora")
_FIX = "Write each model into the repository with `tritok init MODEL --name NAME`."


def check_siblings(ensemble: ModelFolder, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    """For one of tritok's ensembles that does not have its usual name."""
    names = set_of(ensemble.name, models)
    if not ensemble.is_our_ensemble or not names.label:
        return
    for step in ensemble.steps():
        called = step.text("model_name")
        own = names.by_role.get(called, called)
        if own != called:
            found = f"{ensemble.name} has a step that calls {called}, although the repository has {own}."
            yield Finding("sibling-of-another-model", found, f"model_name {own} in that step.", _FIX)
    if ensemble.steps():
        return
    for name in (names.preprocessing, names.engine):
        needed = f"models that are named as {ensemble.name} is, such as NAME_ensemble and NAME_{ENGINE}."
        if name in models and (key := _difference(ensemble, models[name])):
            found = f"{ensemble.name} would call {name}, which has another {key}."
            yield Finding("sibling-of-another-model", found, needed, _FIX)


def _difference(ensemble: ModelFolder, sibling: ModelFolder) -> str:
    for key in _IDENTITY:
        own, other = ensemble.config.parameter(key), sibling.config.parameter(key)
        # NVIDIA's backend has only some of these.
        is_comparable = sibling.is_ours or (own and other and not sibling.is_unfilled(key))
        if is_comparable and own != other:
            return key
    return ""
