"""Writes a Triton model repository from the contract."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from tritok.contract import tensors
from tritok.contract.tensors import Tensor
from tritok.errors import TritokError
from tritok.repository.read import USUAL, ModelSet
from tritok.settings import Settings

log = logging.getLogger(__name__)

# The vocabulary for guides, in the folder of NVIDIA's C++ backend.
TOKENIZER_INFO = "xgrammar_tokenizer_info.json"
_HEADER = "# Written by `tritok init`. Its parameters are that command's options.\n"
_CHECKSUM = "# By this checksum, `tritok init --force` can tell that the file was edited: "
# These import paths are stored in every repository: keep them.
_MODEL_PY = "from tritok.triton.models.{} import TritonPythonModel  # noqa: F401\n"
_ADAPTERS = {tensors.ENGINE: "engine", tensors.ENSEMBLE_UNARY: "ensemble"}


@dataclass(frozen=True)
class EngineModel:
    """What fills `tensorrt_llm`."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    parameters: Mapping[str, str]
    backend: str = "python"
    max_batch_size: int = tensors.MAX_BATCH_SIZE


def model_config(
    name: str,
    inputs: Iterable[Tensor],
    outputs: Iterable[Tensor],
    max_batch_size: int = tensors.MAX_BATCH_SIZE,
) -> Any:
    config = pb.ModelConfig(name=name, max_batch_size=max_batch_size)
    for tensor in inputs:
        entry = config.input.add(name=tensor.name, data_type=f"TYPE_{tensor.type}", dims=tensor.dims)
        entry.optional, entry.allow_ragged_batch = not tensor.required, tensor.ragged
        if tensor.scalar:
            entry.reshape.SetInParent()
    for tensor in outputs:
        config.output.add(name=tensor.name, data_type=f"TYPE_{tensor.type}", dims=tensor.dims)
    return config


def _run_on(config: Any, parameters: Mapping[str, str], backend: str = "python", instances: int = 1) -> Any:
    config.backend = backend
    config.instance_group.add(kind="KIND_CPU", count=instances)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _true_ensemble(engine_model: EngineModel) -> Any:
    """preprocessing -> tensorrt_llm -> postprocessing, wired by Triton."""
    inputs = {t.name: t for t in engine_model.inputs}
    passed = [Tensor(t.name, inputs[t.name].type, t.dims) for t in tensors.PASSED_THROUGH if t.name in inputs]
    relayed = [t for t in engine_model.outputs if t.name in {known.name for known in tensors.RELAYED_OUTPUTS}]
    config = model_config(
        tensors.ENSEMBLE,
        [*tensors.REQUEST_FIELDS, *passed],
        [*tensors.REPLY_OUTPUTS, *relayed],
        engine_model.max_batch_size,
    )
    config.platform = "ensemble"
    first, engine, last = (
        config.ensemble_scheduling.step.add(model_name=name, model_version=-1)
        for name in (tensors.PREPROCESSING, tensors.ENGINE, tensors.POSTPROCESSING)
    )
    first.input_map.update({inner: outer for outer, inner in tensors.FIELD_NAMES.items()})
    for name, output in tensors.PREPARED_NAMES.items():
        spelling = name
        if name not in inputs:
            spelling = tensors.OLD_NAMES.get(name, name)
        if spelling in inputs:
            first.output_map[output] = engine.input_map[spelling] = f"_{name}"
        if engine_model.backend != "python" and tensors.OLD_NAMES.get(name) in inputs:
            engine.input_map[tensors.OLD_NAMES[name]] = f"_{name}"
    engine.input_map.update({t.name: t.name for t in passed})
    engine.output_map.update({t.name: t.name for t in relayed})
    engine.output_map["output_ids"] = last.input_map["TOKENS_BATCH"] = "_output_ids"
    engine.output_map["sequence_length"] = last.input_map["SEQUENCE_LENGTH"] = "_sequence_length"
    first.output_map[tensors.REPLY_PLAN.name] = last.input_map[tensors.REPLY_PLAN.name] = "_reply_plan"
    last.output_map.update({inner: outer for outer, inner in tensors.REPLY_NAMES.items()})
    return config


def model_configs(settings: Settings, engine_model: EngineModel | None = None) -> list[Any]:
    """`engine_model` defaults to the Python model that runs `settings.backend`."""
    stored = settings.to_parameters()
    engine_model = engine_model or EngineModel(tensors.PYTHON_ENGINE_INPUTS, tensors.PYTHON_ENGINE_OUTPUTS, stored)
    first = model_config(tensors.PREPROCESSING, tensors.PREPROCESSING_INPUTS, tensors.PREPROCESSING_OUTPUTS)
    last = model_config(tensors.POSTPROCESSING, tensors.POSTPROCESSING_INPUTS, tensors.POSTPROCESSING_OUTPUTS)
    engine = model_config(tensors.ENGINE, engine_model.inputs, engine_model.outputs, engine_model.max_batch_size)
    engine.model_transaction_policy.decoupled = settings.streaming
    configs = [
        _run_on(first, stored, instances=settings.preprocessing_instances),
        _run_on(last, stored),
        _run_on(engine, engine_model.parameters, engine_model.backend),
    ]
    if settings.streaming:
        for name in (tensors.ENSEMBLE, tensors.ENSEMBLE_UNARY):
            adapter = model_config(name, tensors.ENSEMBLE_INPUTS, tensors.ENSEMBLE_OUTPUTS)
            adapter.model_transaction_policy.decoupled = name == tensors.ENSEMBLE
            configs.append(_run_on(adapter, stored))
    # Without a queue delay, this only hands over in one go the requests that are waiting anyway.
    for config in configs:
        config.dynamic_batching.SetInParent()
    if not settings.streaming:
        configs.append(_true_ensemble(engine_model))
    return configs


def repository_files(
    settings: Settings, engine_model: EngineModel | None = None, names: ModelSet = USUAL
) -> dict[str, str]:
    """Each file's path in the repository, and its text."""
    files = {}
    for config in model_configs(settings, engine_model):
        role, config.name = config.name, names.by_role[config.name]
        for step in config.ensemble_scheduling.step:
            step.model_name = names.by_role[step.model_name]
        body = _text(config)
        files[f"{config.name}/config.pbtxt"] = _HEADER + _checksum_line(body) + body
        if config.backend == "python":
            files[f"{config.name}/1/model.py"] = _MODEL_PY.format(_ADAPTERS.get(role, role))
        else:
            # Triton needs the version folder, and Git and Docker drop an empty one.
            files[f"{config.name}/1/.keep"] = ""
    return files


def _text(config: Any) -> str:
    """Protobuf's text, with one line for each tensor."""
    lines = []
    for descriptor, value in config.ListFields():
        if descriptor.name in ("input", "output"):
            for entry in value:
                fields = text_format.MessageToString(entry, as_one_line=True, use_short_repeated_primitives=True)
                lines.append(f"{descriptor.name} {{ {fields} }}\n")
        else:
            lines.append(text_format.MessageToString(pb.ModelConfig(**{descriptor.name: value}), as_utf8=True))
    return "".join(lines)


def _checksum_line(body: str) -> str:
    return f"{_CHECKSUM}{hashlib.sha256(body.encode()).hexdigest()[:16]}\n"


def write_repository(target: Path, files: Mapping[str, str], force: bool = False, names: ModelSet = USUAL) -> None:
    """Refuses to replace a model that differs, unless forced. Other models in `target` are left alone."""
    try:
        folders = [target / name for name in names.by_role.values()]
        existing = [folder for folder in folders if folder.exists() or folder.is_symlink()]
        changing = [path for folder in existing for path in _files_in(folder) if _would_change(path, target, files)]
        edited = [path for path in changing if _may_be_edited(path)]
        if changing and not force:
            raise TritokError(
                f"These files exist and would be lost: {', '.join(map(str, edited or changing))}. "
                "Choose another folder or another --name, or pass --force."
            )
        if edited:
            log.warning(
                "warning: --force overwrites files that are not as this tritok writes them, and any edits in them: %s. "
                "Code in a --plugin survives `tritok init`.",
                ", ".join(map(str, edited)),
            )
        for folder in existing:
            if folder.is_symlink():
                folder.unlink()
            else:
                shutil.rmtree(folder)
        for name, text in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise TritokError(f"Cannot write the repository to {target}: {error}.") from None


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def _would_change(path: Path, target: Path, files: Mapping[str, str]) -> bool:
    new_text = files.get(path.relative_to(target).as_posix())
    return new_text is None or path.read_bytes() != new_text.encode()


def _may_be_edited(path: Path) -> bool:
    """False for a file that is known to be as `tritok init` wrote it, with whatever options."""
    if path.name in (".keep", TOKENIZER_INFO):
        return False
    if path.name not in ("config.pbtxt", "model.py"):
        return True
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.name == "model.py":
        return text not in [_MODEL_PY.format(_ADAPTERS.get(model, model)) for model in tensors.MODELS]
    checksum, _, body = text.removeprefix(_HEADER).partition("\n")
    return f"{checksum}\n" != _checksum_line(body)
