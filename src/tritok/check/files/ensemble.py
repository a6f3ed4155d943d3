"""The rules that Triton applies to an ensemble: its steps exist, agree on each tensor, and leave no loose end."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tritok.check.files.config import enum_name, versions
from tritok.check.findings import Finding
from tritok.errors import closest
from tritok.repository.pbtxt import VARIABLE, Block
from tritok.repository.read import ModelFolder

_AGREE = "Make the two configs agree. NVIDIA's must all come from one release."


@dataclass(frozen=True)
class _Declared:
    """A tensor, as one model declares it."""

    where: str
    type: str
    dims: list[int]
    # With the batch axis, if the model has one.
    full_dims: list[int]


def check_ensemble(ensemble: ModelFolder, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    """`models` holds those whose configs are readable."""
    for step in ensemble.steps():
        yield from _check_step(ensemble, step, models)
    yield from check_agreement(ensemble, models)
    loose_ends = list(_check_graph(ensemble))
    yield from loose_ends
    if not loose_ends:
        yield from _check_streams(ensemble, models)


def _mismatch(ensemble: ModelFolder, line: int, found: str, needed: str, fix: str) -> Finding:
    return Finding("ensemble-mismatch", f"{ensemble.path}:{line} {found}", needed, fix)


def _check_step(ensemble: ModelFolder, step: Block, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    name = step.text("model_name")
    if not name or not (ensemble.path.parent.parent / name).is_dir():
        fix = "Put the model back, or correct model_name."
        if nearest := closest(name, models.keys() - _step_names(ensemble)):
            fix = f"Did you mean {nearest}?"
        found = f"{ensemble.path}:{step.line} has a step for {name or 'no model'}, which is not in the repository."
        yield Finding("step-without-model", found, "a model for every step.", fix)
        return
    model = models.get(name)
    if model is None:
        return
    if ensemble.name in _models_under(model, models):
        yield _mismatch(ensemble, step.line, f"calls itself, through {name}.", "no circle.", "Correct model_name.")
    version = step.integer("model_version")
    if version != -1 and versions(model) and version not in versions(model):
        found = f"asks for version {version} of {name}, which Triton would not load."
        yield _mismatch(ensemble, step.line, found, "a version that is loaded.", "Set model_version: -1.")
    most, asked = model.config.integer("max_batch_size"), ensemble.config.integer("max_batch_size")
    if 0 < most < asked:
        found = f"has max_batch_size {asked}, and {name} has only {most}."
        line = ensemble.config.value("max_batch_size").line
        yield _mismatch(ensemble, line, found, "no more than any step's.", "Lower the one, or raise the other.")
    for tensor, entry in model.tensors("input").items():
        if not entry.is_true("optional") and tensor not in step.mapping("input_map"):
            found = f"maps nothing to {tensor}, which {name} requires."
            yield _mismatch(ensemble, step.line, found, "every required input mapped.", "Add it to input_map.")


def _step_names(model: ModelFolder) -> set[str]:
    return {step.text("model_name") for step in model.steps()}


def _models_under(model: ModelFolder, models: Mapping[str, ModelFolder]) -> set[str]:
    """Itself, its steps, and theirs."""
    names, waiting = {model.name}, [model]
    while waiting:
        new = _step_names(waiting.pop()) - names
        names |= new
        waiting += [models[name] for name in new if name in models]
    return names


def _declared(model: ModelFolder, tensor: Block, reshaped: bool = False) -> _Declared:
    dims = tensor.integers("dims")
    if reshaped and tensor.has("reshape"):
        dims = tensor.message("reshape").integers("shape")
    full_dims = dims
    if model.config.integer("max_batch_size") > 0:
        full_dims = [-1, *dims]
    where = f"{tensor.text('name')} in {model.path}:{tensor.line}"
    return _Declared(where, enum_name(tensor.value("data_type"), "DataType"), dims, full_dims)


def check_agreement(ensemble: ModelFolder, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    """Triton compares each use of a tensor with the first."""
    first: dict[str, _Declared] = {}
    for side in ("input", "output"):
        for tensor in ensemble.config.messages(side):
            first.setdefault(tensor.text("name"), _declared(ensemble, tensor, reshaped=True))
    for step in ensemble.steps():
        if not (model := models.get(step.text("model_name"))):
            continue
        for side in ("input", "output"):
            mapping = step.mapping(f"{side}_map")
            for tensor in model.config.messages(side):
                if tensor.text("name") in mapping:
                    this = _declared(model, tensor)
                    yield from _compare(first.setdefault(mapping[tensor.text("name")], this), this)


def _compare(one: _Declared, other: _Declared) -> Iterator[Finding]:
    # An unfilled variable has a finding of its own.
    if VARIABLE.search(one.type + other.type):
        return
    if one.type != other.type:
        found = f"{one.where} is {one.type}, and is mapped to {other.where}, which is {other.type}."
        yield Finding("ensemble-mismatch", found, "one data_type for both.", _AGREE)
    elif not _match(one.dims, other.dims) and not _match(one.full_dims, other.full_dims):
        found = f"{one.where} has the dims {one.dims}, and is mapped to {other.where}, which has {other.dims}."
        yield Finding("ensemble-mismatch", found, "dims that match.", _AGREE)


def _match(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def _check_graph(ensemble: ModelFolder) -> Iterator[Finding]:
    steps, inputs, outputs = ensemble.steps(), ensemble.tensors("input"), ensemble.tensors("output")
    if not steps:
        line = ensemble.config.message("ensemble_scheduling").line
        yield _mismatch(ensemble, line, "has no step.", "one or more.", "Add the steps.")
        return
    # Each tensor, and the line of a step that makes or takes it.
    made: dict[str, int] = {}
    taken: dict[str, int] = {}
    for step in steps:
        for side in ("input_map", "output_map"):
            if not step.mapping(side):
                yield _mismatch(ensemble, step.line, f"has a step without {side}.", "one in every step.", "Add it.")
        taken |= dict.fromkeys(step.mapping("input_map").values(), step.line)
        for name in step.mapping("output_map").values():
            if name in made:
                yield _mismatch(ensemble, step.line, f"makes {name} a second time.", "one source.", "Rename one.")
            made[name] = step.line

    wanted = taken | {name: tensor.line for name, tensor in outputs.items()}
    unmade = {name: line for name, line in wanted.items() if name not in made and name not in inputs}
    for name, line in unmade.items():
        found = f"uses {name}, which no step makes and which is no input."
        yield _mismatch(ensemble, line, found, "a source for every tensor.", "Map or declare it, or remove its use.")
    offered = made | {name: tensor.line for name, tensor in inputs.items()}
    for name, line in offered.items():
        if name not in taken and (name not in made or name not in outputs):
            found = f"has {name}, which no step takes."
            yield _mismatch(ensemble, line, found, "a use for every tensor.", "Map it, or remove it.")
    ordered = _in_order(ensemble)
    if not unmade and len(ordered) < len(steps):
        line = next(step.line for step in steps if step not in ordered)
        yield _mismatch(ensemble, line, "has a step that waits for its own output.", "no circle.", "Correct the maps.")


def _in_order(ensemble: ModelFolder) -> list[Block]:
    """The steps that can run, each after those that it waits for."""
    ready, waiting, ordered = set(ensemble.tensors("input")), ensemble.steps(), []
    while step := next((step for step in waiting if ready.issuperset(step.mapping("input_map").values())), None):
        waiting.remove(step)
        ordered.append(step)
        ready.update(step.mapping("output_map").values())
    return ordered


def _check_streams(ensemble: ModelFolder, models: Mapping[str, ModelFolder]) -> Iterator[Finding]:
    """What comes once cannot be joined with what comes for each response of a decoupled model."""
    # Each tensor, and the number of the last decoupled step before it.
    origins = dict.fromkeys(ensemble.tensors("input"), 0)
    steps = _in_order(ensemble)
    joins = []
    for number, step in enumerate(steps, 1):
        name, taken = step.text("model_name"), list(step.mapping("input_map").values())
        joins.append((step.line, f"The step for {name}", taken))
        origin = max(origins[tensor] for tensor in taken)
        if name not in models:
            return
        if any(models[inner].is_decoupled for inner in _models_under(models[name], models) if inner in models):
            origin = number
        origins |= dict.fromkeys(step.mapping("output_map").values(), origin)
    joins.append((ensemble.config.message("output").line, "The reply", list(ensemble.tensors("output"))))
    for line, who, tensors in joins:
        if len({origins[tensor] for tensor in tensors}) > 1:
            early, late = min(tensors, key=origins.__getitem__), max(tensors, key=origins.__getitem__)
            source = steps[origins[late] - 1].text("model_name")
            yield Finding(
                "decoupled-join",
                f"{ensemble.path}:{line}: {who} takes {late}, of the decoupled {source}, and {early}, from before it.",
                "only a decoupled model's outputs after it.",
                f"Set decoupled to false, or do without {early}. For streams, use tritok's default repository.",
            )
