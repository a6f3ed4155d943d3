"""Which models of a repository serve one checkpoint together. Standard library only.

A model's siblings are named as it is: `llama_ensemble` goes with `llama_preprocessing`, and `ensemble_2` with
`preprocessing_2`. Where the repository has no model of such a name, it is the one with the usual name.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tritok.contract.tensors import ENGINE, ENSEMBLE, ENSEMBLE_UNARY, MODELS, POSTPROCESSING, PREPROCESSING
from tritok.errors import TritokError, show

_NAME = re.compile(rf"(.*)({ENSEMBLE_UNARY}|{ENSEMBLE}|{PREPROCESSING}|{POSTPROCESSING}|{ENGINE})(.*)")
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@dataclass(frozen=True)
class ModelSet:
    # What tells its names from the usual ones, such as `llama`.
    label: str = ""
    preprocessing: str = PREPROCESSING
    postprocessing: str = POSTPROCESSING
    engine: str = ENGINE
    ensemble: str = ENSEMBLE
    ensemble_unary: str = ENSEMBLE_UNARY

    @property
    def by_role(self) -> dict[str, str]:
        """Each usual name, and this set's name for that model."""
        names = (self.preprocessing, self.postprocessing, self.engine, self.ensemble, self.ensemble_unary)
        return dict(zip(MODELS, names, strict=True))


USUAL = ModelSet()


def named_set(label: str) -> ModelSet:
    """The models that `tritok init --name` writes."""
    if not label:
        return USUAL
    if not _LABEL.fullmatch(label):
        raise TritokError(f"--name is {show(label)}. Use letters, digits, dots, dashes and underscores, as in llama-3.")
    return ModelSet(label, *(f"{label}_{role}" for role in MODELS))


def role_of(model: str) -> str:
    """The usual name that is a part of this one; empty for none."""
    if match := _NAME.fullmatch(model):
        return match[2]
    return ""


def set_of(model: str, existing: Collection[str]) -> ModelSet:
    """The set that a model belongs to. A name with no usual name in it is taken for an ensemble's."""
    match = _NAME.fullmatch(model)
    if not match:
        return ModelSet(model, ensemble=model)
    before, _, after = match.groups()
    names = []
    for role in MODELS:
        if f"{before}{role}{after}" in existing:
            names.append(f"{before}{role}{after}")
        else:
            names.append(role)
    label = "_".join(filter(None, (before.strip("_-."), after.strip("_-."))))
    return ModelSet(label, *names)
