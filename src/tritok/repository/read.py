"""Reads a model repository, ours or NVIDIA's, and finds which models serve one checkpoint. Standard library only.

A model's siblings are named as it is: `llama_ensemble` goes with `llama_preprocessing`, and `ensemble_2` with
`preprocessing_2`. Where the repository has no model of such a name, it is the one with the usual name.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tritok.check.findings import Finding
from tritok.contract.backends import LLMAPI, REMOTE, TENSORRTLLM
from tritok.contract.tensors import ENGINE, ENSEMBLE, ENSEMBLE_UNARY, MODELS, POSTPROCESSING, PREPROCESSING, REPLY_PLAN
from tritok.errors import TritokError, show
from tritok.repository import pbtxt
from tritok.support.parsing import parse_boolean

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


@dataclass(frozen=True)
class ModelFolder:
    name: str
    path: Path
    config: pbtxt.Block

    @property
    def is_native(self) -> bool:
        """Whether NVIDIA's C++ backend runs it."""
        return self.config.text("backend") in (TENSORRTLLM.name, "${triton_backend}")

    @property
    def is_ours(self) -> bool:
        return bool(self.config.parameter("tritok_format"))

    @property
    def is_decoupled(self) -> bool:
        policies = self.config.messages("model_transaction_policy")
        return any(parse_boolean(policy.text("decoupled")) for policy in policies)

    @property
    def is_engine_model(self) -> bool:
        if self.is_native or self.name.endswith(ENGINE):
            return True
        return self.is_ours and "input_ids" in self.input_names()

    @property
    def is_our_ensemble(self) -> bool:
        """A true one has no parameters, but only ours passes a plan on."""
        keys = [entry.text("key") for step in self.steps() for entry in step.messages("input_map")]
        return REPLY_PLAN.name in keys or (self.is_ours and "text_input" in self.input_names())

    @property
    def runs_tensorrt_llm(self) -> bool:
        return self.is_native or (self.is_engine_model and self.config.parameter("backend") == LLMAPI.name)

    @property
    def calls_remote_engine(self) -> bool:
        return self.is_engine_model and self.config.parameter("backend") == REMOTE.name

    def input_names(self) -> set[str]:
        return {entry.text("name") for entry in self.config.messages("input")}

    def stored(self) -> dict[str, str]:
        """Its parameters."""
        return {key: value.text for key, value in self.config.parameters().items()}

    def tensors(self, side: str) -> dict[str, pbtxt.Block]:
        """Its inputs or its outputs, by name."""
        return {entry.text("name"): entry for entry in self.config.messages(side)}

    def imports_our_adapter(self) -> bool:
        """Whether its `model.py` is tritok's, or builds on tritok's."""
        programs = self._programs()
        return bool(programs) and all(any(map(_imports_adapter, statements)) for statements in programs)

    def completes_its_config(self) -> bool:
        """Whether Triton may learn tensors from the model itself, as from an ONNX file or `auto_complete_config`."""
        if self.config.text("backend") not in ("python", "") and not self.is_native:
            return True
        nodes = (node for statements in self._programs() for statement in statements for node in ast.walk(statement))
        return any(isinstance(node, ast.FunctionDef) and node.name == "auto_complete_config" for node in nodes)

    def runs_our_adapter_unchanged(self) -> bool:
        """Whether its code is still the one import that `tritok init` wrote. Comments make no difference."""
        program = self.config.text("default_model_filename") or "model.py"
        if self.config.text("backend") != "python" or program != "model.py":
            return False
        return self.imports_our_adapter() and all(len(statements) == 1 for statements in self._programs())

    def _programs(self) -> list[list[ast.stmt]]:
        """The statements of each version's `model.py`."""
        try:
            return [ast.parse(path.read_bytes()).body for path in self.path.parent.glob("*/model.py")]
        except (OSError, SyntaxError, ValueError):
            return []

    def is_on(self, parameter: str) -> bool:
        return bool(parse_boolean(self.config.parameter(parameter)))

    def is_unfilled(self, parameter: str) -> bool:
        value = self.config.parameters().get(parameter)
        return bool(value and pbtxt.VARIABLE.search(value.text))

    def steps(self) -> list[pbtxt.Block]:
        return [step for part in self.config.messages("ensemble_scheduling") for step in part.messages("step")]


def _imports_adapter(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        modules = [statement.module or ""]
    elif isinstance(statement, ast.Import):
        modules = [alias.name for alias in statement.names]
    else:
        return False
    return any(module.startswith("tritok.triton.models") for module in modules)


def read_models(repository: Path, only: Collection[str] = ()) -> tuple[dict[str, ModelFolder], list[Finding]]:
    """Each model whose config parses, and a finding for each other."""
    models, findings = {}, []
    for path in sorted(repository.glob("*/config.pbtxt")):
        if not only or path.parent.name in only:
            try:
                models[path.parent.name] = ModelFolder(path.parent.name, path, pbtxt.read(path))
            except TritokError as error:
                findings.append(Finding("config-unreadable", str(error), "protobuf text.", "Correct the file."))
    return models, findings


def engine_folder(models: Iterable[ModelFolder]) -> str:
    """The engine that the first of these models names."""
    return next(filter(None, (model.config.parameter("gpt_model_path") for model in models)), "")


def stages_with(repository: Path, checkpoint: str, engine: str) -> list[ModelFolder]:
    """The models that work together with one that names this checkpoint and engine. The engine's model is first."""
    models, _ = read_models(repository)
    for stages in pipelines(models):
        named = {(stage.config.parameter("tokenizer_dir"), engine_folder([stage])) for stage in stages}
        if (checkpoint, engine) in named:
            return sorted(stages, key=lambda stage: not stage.is_engine_model)
    return []


def pipelines(models: dict[str, ModelFolder]) -> list[list[ModelFolder]]:
    """The models that work on one request, and so must share a tokenizer and an engine."""
    sets = [USUAL, *(set_of(name, models) for name, m in models.items() if m.is_our_ensemble and not m.steps())]
    groups = [list(names.by_role.values()) for names in dict.fromkeys(sets)]
    groups += [names for m in models.values() if (names := [step.text("model_name") for step in m.steps()])]
    grouped = {name for names in groups for name in names}
    groups += [[name] for name, model in models.items() if model.is_native and name not in grouped]
    return [[models[name] for name in names if name in models] for names in groups]


def served_sets(models: Mapping[str, ModelFolder]) -> list[ModelSet]:
    """The set of `ensemble`, whoever wrote that, and of each other ensemble of tritok's."""
    found = []
    for model in models.values():
        is_unary = not model.steps() and not model.is_decoupled
        if model.name == ENSEMBLE or (model.is_our_ensemble and not is_unary):
            found.append(set_of(model.name, models))
    return sorted(found, key=lambda names: names.label)
