"""A server's models, and which of them work together. A stage is known by its tensors, never by its name."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tritok.contract.llm_args import fixed_beam_width
from tritok.contract.tensors import ENGINE, POSTPROCESSING, PREPROCESSING, REPLY_PLAN, STOCK_OUTPUT_NAMES
from tritok.errors import TritokError
from tritok.repository.read import set_of
from tritok.support.parsing import parse_boolean

# NVIDIA's names on `preprocessing`, for what the ensemble calls these.
_STOCK_INPUTS = {"text_input": "QUERY", "max_tokens": "REQUEST_OUTPUT_LEN", "stop_words": "STOP_WORDS_DICT"}


@dataclass(frozen=True)
class TensorConfig:
    # As requests spell it, such as INT32 or BYTES.
    type: str
    # With the batch axis, if the model has one.
    dims: list[int]
    required: bool


@dataclass(frozen=True)
class EnsembleStep:
    model: str
    # The model's tensor -> the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class ModelConfig:
    name: str
    inputs: dict[str, TensorConfig]
    outputs: dict[str, TensorConfig]
    parameters: dict[str, str]
    steps: list[EnsembleStep]
    is_decoupled: bool

    @classmethod
    def from_config(cls, name: str, config: Any) -> ModelConfig:
        """Raises `AttributeError`, `KeyError`, `TypeError` or `ValueError` for what is no config."""
        batch_axis = []
        if int(config.get("max_batch_size", 0)):
            batch_axis = [-1]

        def tensors(side: str) -> dict[str, TensorConfig]:
            return {
                entry["name"]: TensorConfig(
                    entry["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"),
                    [*batch_axis, *map(int, entry["dims"])],
                    not entry.get("optional"),
                )
                for entry in config.get(side, ())
            }

        steps = config.get("ensemble_scheduling", {}).get("step", ())
        return cls(
            name,
            tensors("input"),
            tensors("output"),
            {key: str(value["string_value"]) for key, value in config.get("parameters", {}).items()},
            [EnsembleStep(step["model_name"], dict(step["input_map"]), dict(step["output_map"])) for step in steps],
            bool(config.get("model_transaction_policy", {}).get("decoupled")),
        )

    @property
    def is_ours(self) -> bool:
        return "tritok_format" in self.parameters

    @property
    def is_front(self) -> bool:
        """Whether clients send it text, and get text back."""
        return "text_input" in self.inputs and "text_output" in self.outputs

    @property
    def role(self) -> str:
        """The usual name of the stage that it is; empty if it is none."""
        for role, taken, made in (
            (PREPROCESSING, "QUERY", "INPUT_ID"),
            (ENGINE, "input_ids", "output_ids"),
            (POSTPROCESSING, "TOKENS_BATCH", "OUTPUT"),
        ):
            if taken in self.inputs and made in self.outputs and not self.steps:
                return role
        return ""

    def is_on(self, parameter: str) -> bool:
        return bool(parse_boolean(self.parameters.get(parameter, "")))


@dataclass(frozen=True)
class Pipeline:
    """The models that work on one request. Any of them may be absent, or not ready."""

    front: ModelConfig | None = None
    first: ModelConfig | None = None
    engine: ModelConfig | None = None
    last: ModelConfig | None = None
    # A field of the request -> the first stage's input for it.
    takes: dict[str, str] = field(default_factory=dict)
    # An input of the engine -> the first stage's output that reaches it.
    feeds: dict[str, str] = field(default_factory=dict)

    @property
    def models(self) -> list[ModelConfig]:
        return [model for model in (self.front, self.first, self.engine, self.last) if model]

    @property
    def is_wired(self) -> bool:
        """Whether Triton itself passes the tensors on, as in a true ensemble."""
        return bool(self.front and self.front.steps)

    @property
    def is_ours(self) -> bool:
        """Whether tritok both prepares each request and reads its reply."""
        if self.front is None:
            return False
        return self.front.is_ours or any(REPLY_PLAN.name in step.inputs for step in self.front.steps)

    @property
    def streams(self) -> bool:
        if self.front is None:
            return False
        return self.front.is_decoupled or bool(self.is_wired and self.engine and self.engine.is_decoupled)

    @property
    def settings(self) -> dict[str, str]:
        """What `tritok init` stored, if the first stage is ours."""
        if self.first and self.first.is_ours:
            return self.first.parameters
        return {}


def find_pipelines(models: Mapping[str, ModelConfig]) -> list[Pipeline]:
    pipelines = []
    for model in models.values():
        if model.is_front and model.steps:
            pipelines.append(_from_steps(model, models))
        elif model.is_front:
            pipelines.append(_from_neighbours(model, models))
    # Clients may also call the stages one by one, and an ensemble that failed to load leaves its steps behind.
    used = {model.name for pipeline in pipelines for model in pipeline.models}
    for model in models.values():
        if model.name in used:
            continue
        if model.role == PREPROCESSING:
            pipelines.append(_with_stock_names(None, model, None, None))
        elif model.role == ENGINE:
            pipelines.append(Pipeline(engine=model))
        elif model.role == POSTPROCESSING:
            pipelines.append(Pipeline(last=model))
    return pipelines


def _from_steps(front: ModelConfig, models: Mapping[str, ModelConfig]) -> Pipeline:
    steps = [step for step in front.steps if step.model in models]
    middle = next((step for step in steps if models[step.model].role == ENGINE), None)
    if middle is None:
        return Pipeline(front)
    engine = models[middle.model]
    last = next((models[step.model] for step in steps if models[step.model].role == POSTPROCESSING), None)
    for step in steps:
        if "text_input" in step.inputs.values() and middle.inputs.get("input_ids") in step.outputs.values():
            takes = {outer: inner for inner, outer in step.inputs.items()}
            made = {outer: inner for inner, outer in step.outputs.items()}
            feeds = {name: made[outer] for name, outer in middle.inputs.items() if outer in made}
            return Pipeline(front, models[step.model], engine, last, takes, feeds)
    return Pipeline(front, None, engine, last)


def _from_neighbours(front: ModelConfig, models: Mapping[str, ModelConfig]) -> Pipeline:
    """A Python model calls its stages from its code. NVIDIA's for the LLM API has none."""
    if "max_tokens" not in front.inputs:
        return Pipeline(front)
    first, engine, last = (_neighbour(front, role, models) for role in (PREPROCESSING, ENGINE, POSTPROCESSING))
    return _with_stock_names(front, first, engine, last)


def _neighbour(front: ModelConfig, role: str, models: Mapping[str, ModelConfig]) -> ModelConfig | None:
    """The stage that a parameter names; else the one that is named as the front is; else the only one."""
    candidates = {name: model for name, model in models.items() if model.role == role}
    named = [value for key, value in front.parameters.items() if "draft" not in key]
    named.append(front.name.removesuffix(f"{ENGINE}_bls") + role)
    named.append(set_of(front.name, candidates).by_role[role])
    for name in [*named, role]:
        if name in candidates:
            return candidates[name]
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    return None


def _with_stock_names(
    front: ModelConfig | None, first: ModelConfig | None, engine: ModelConfig | None, last: ModelConfig | None
) -> Pipeline:
    if first is None:
        return Pipeline(front, None, engine, last)
    takes = {outer: inner for outer, inner in _STOCK_INPUTS.items() if inner in first.inputs}
    feeds = {name: output for name, output in STOCK_OUTPUT_NAMES.items() if output in first.outputs}
    return Pipeline(front, first, engine, last, takes, feeds)


def beam_fields(pipeline: Pipeline) -> dict[str, int]:
    """The LLM API takes only requests of the beam width that it was started with."""
    text = next((model.parameters["llm_args"] for model in pipeline.models if "llm_args" in model.parameters), "{}")
    with contextlib.suppress(ImportError, TritokError):
        if (width := fixed_beam_width(text)) > 1:
            return {"beam_width": width}
    return {}
