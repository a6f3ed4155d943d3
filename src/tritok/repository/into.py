"""`tritok init --into`: puts our two stages in the place of those in NVIDIA's repository."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from tritok.check.files.ensemble import check_agreement
from tritok.check.files.repository import check_wiring
from tritok.contract.backends import TRANSFORMERS
from tritok.contract.tensors import POSTPROCESSING, PREPROCESSING
from tritok.errors import TritokError
from tritok.repository.deployment import resolve
from tritok.repository.flags import settings_from_flags
from tritok.repository.read import ModelFolder, read_models
from tritok.repository.writer import repository_files
from tritok.settings import Settings
from tritok.support.parsing import as_path, parse_boolean

log = logging.getLogger(__name__)

_HEADER = "# Written by `tritok init --into`. Its parameters are that command's options.\n"
# These flags are about models that --into leaves as they are.
_NOT_FOR_STAGES = ("backend", "engine", "engine_param", "llm_args", "lora", "dtype", "echo_step_ms", "streaming")
_MULTIMODAL = ("multimodal_model_path", "visual_model_path")
# Triton's Python backend reads these itself.
_OF_THE_BACKEND = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_UNDERSTOOD = ("tokenizer_dir", "add_special_tokens", "skip_special_tokens", "gpt_model_path", *_OF_THE_BACKEND)


@dataclass(frozen=True)
class Replacement:
    old: ModelFolder
    # Each new file's path in the model's folder, and its text.
    files: Mapping[str, str]


def replace_stages(repository: Path, replacements: list[Replacement], backup: Path | None) -> Path:
    """Returns the folder that now holds the old stages. On any error, the repository is as it was."""
    backup = _choose_backup(repository, backup)
    try:
        with tempfile.TemporaryDirectory(prefix="tritok-") as scratch:
            trial = Path(scratch)
            _write_trial(repository, replacements, trial)
            _refuse_misfits(repository, trial)
            _swap(repository, [replacement.old.name for replacement in replacements], trial, backup)
    except OSError as error:
        raise TritokError(
            f"Cannot replace the stages in {repository}: {error}. Nothing was changed. "
            f"Both it and {backup} must be writable; --backup DIR chooses another place for the old stages."
        ) from None
    return backup


def _choose_backup(repository: Path, given: Path | None) -> Path:
    whole = repository.resolve()
    if given is None:
        later = (f"{whole.name}.before-tritok-{number}" for number in itertools.count(2))
        places = (whole.parent / name for name in itertools.chain([f"{whole.name}.before-tritok"], later))
        return next(place for place in places if not place.exists())
    if given.resolve().is_relative_to(whole):
        raise TritokError(
            f"--backup {given} is in the repository, where Triton would load it. Choose a folder outside."
        )
    if given.exists() and (not given.is_dir() or any(given.iterdir())):
        raise TritokError(f"--backup {given} is not an empty folder. Choose a new one.")
    return given


def _write_trial(repository: Path, replacements: list[Replacement], trial: Path) -> None:
    """The repository as it will be, with links for the models that stay."""
    for replacement in replacements:
        for name, text in replacement.files.items():
            path = trial / replacement.old.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    for path in repository.iterdir():
        if not (trial / path.name).exists():
            (trial / path.name).symlink_to(path.absolute())


def _refuse_misfits(repository: Path, trial: Path) -> None:
    """Only those that the new stages would bring. The others are reported once they are in."""
    new = sorted(_misfits(trial, shown_as=repository) - _misfits(repository, shown_as=repository))
    if new:
        raise TritokError(
            f"tritok's stages do not fit this repository, so nothing was changed. With them, {new[0]} "
            "Take NVIDIA's text ensemble of 0.7 or later, or write a whole repository with `tritok init MODEL -o DIR`."
        )


def _misfits(repository: Path, shown_as: Path) -> set[str]:
    models, _ = read_models(repository)
    ensembles = [model for model in models.values() if model.steps()]
    findings = [finding for model in ensembles for finding in check_wiring(model, models)]
    findings += [finding for model in ensembles for finding in check_agreement(model, models)]
    return {finding.found.replace(f"{repository}/", f"{shown_as}/") for finding in findings}


def _swap(repository: Path, names: list[str], trial: Path, backup: Path) -> None:
    """Nothing leaves the repository until its copy is whole, and the swap itself only renames."""
    is_new = not backup.exists()
    backup.mkdir(parents=True, exist_ok=True)
    renamed: list[tuple[Path, Path]] = []
    try:
        for name in names:
            shutil.copytree(repository / name, backup / name, symlinks=True)
        # In the repository, since a rename cannot leave a mounted volume.
        holding = Path(tempfile.mkdtemp(prefix=".tritok-", dir=repository))
        try:
            for name in names:
                shutil.copytree(trial / name, holding / "new" / name)
            (holding / "old").mkdir()
            for name in names:
                for source, target in (
                    (repository / name, holding / "old" / name),
                    (holding / "new" / name, repository / name),
                ):
                    source.rename(target)
                    renamed.append((source, target))
        except BaseException:
            for source, target in reversed(renamed):
                target.rename(source)
            renamed.clear()
            raise
        finally:
            # If even the way back failed, the copy in `backup` stays.
            shutil.rmtree(holding, ignore_errors=True)
    except BaseException:
        if not renamed:
            for name in names:
                shutil.rmtree(backup / name, ignore_errors=True)
            if is_new:
                backup.rmdir()
        raise


def plan_stages(repository: Path, flags: Mapping[str, Any]) -> list[Replacement]:
    """`flags` are those that were given, and win over what the old stages say. Raises `TritokError`."""
    for name in _NOT_FOR_STAGES:
        if name in flags:
            flag = name.replace("_", "-").replace("streaming", "no-streaming")
            raise TritokError(f"--into leaves the engine and the ensemble as they are, so --{flag} has no effect.")
    models, unreadable = read_models(repository)
    if unreadable:
        raise TritokError(f"{unreadable[0].found} Correct that first.")
    if any(model.is_ours and "text_input" in model.input_names() for model in models.values()):
        raise TritokError(f"{repository} is tritok's own. Write it again with `tritok init MODEL -o DIR --force`.")
    first, last = _find_stages(repository, models, flags.get("model", ""))
    settings = _settings(first, last, flags)
    for stage in (first, last):
        _refuse_losses(stage, models, settings)
    written = repository_files(settings)
    mapped = {key for model in models.values() for step in model.steps() for key in step.mapping("output_map")}
    return [
        _replacement(first, PREPROCESSING, written, mapped, settings.preprocessing_instances),
        _replacement(last, POSTPROCESSING, written, mapped, _instances(last)),
    ]


def _find_stages(repository: Path, models: Mapping[str, ModelFolder], model: str) -> tuple[ModelFolder, ModelFolder]:
    stages = []
    for role, tensor in ((PREPROCESSING, "QUERY"), (POSTPROCESSING, "TOKENS_BATCH")):
        found = [stage for stage in models.values() if tensor in stage.input_names() and not stage.steps()]
        if not found and role in models:
            found = [models[role]]
        if not found:
            raise TritokError(
                f"{repository} has no {role} model: none takes {tensor}. Give the folder that holds NVIDIA's models, "
                "or write a whole repository with -o."
            )
        chosen = found
        if len(found) > 1:
            chosen = [stage for stage in found if _same_place(stage.config.parameter("tokenizer_dir"), model)]
        if len(chosen) != 1:
            raise TritokError(
                f"{repository} has several {role} models: {', '.join(stage.name for stage in found)}. "
                "Give as MODEL the tokenizer_dir that only one of them has."
            )
        stages.append(chosen[0])
    return stages[0], stages[1]


def _same_place(one: str, other: str) -> bool:
    return bool(one and other) and as_path(one).resolve() == as_path(other).resolve()


def _settings(first: ModelFolder, last: ModelFolder, flags: Mapping[str, Any]) -> Settings:
    model = flags.get("model") or first.config.parameter("tokenizer_dir")
    if not model:
        raise TritokError(f"{first.path} names no checkpoint in tokenizer_dir. Give MODEL.")
    carried = Settings()
    if first.is_ours:
        carried = Settings.from_parameters(first.stored() | {"tokenizer_dir": model})
    changes: dict[str, Any] = {"preprocessing_instances": _instances(first)}
    for stage, name in ((first, "add_special_tokens"), (last, "skip_special_tokens")):
        if (value := parse_boolean(stage.config.parameter(name))) is not None:
            changes[name] = value
    given = settings_from_flags({**flags, "model": model})
    changes |= {spec.name: getattr(given, spec.name) for spec in fields(Settings) if spec.name in {*flags, "model"}}
    # The stages find the engine through its own model's config. With `auto`, they would take it for the LLM API.
    return resolve(replace(carried, **changes, backend=TRANSFORMERS.name), serving=False)


def _instances(stage: ModelFolder) -> int:
    return sum(max(group.integer("count"), 1) for group in stage.config.messages("instance_group")) or 1


def _refuse_losses(stage: ModelFolder, models: Mapping[str, ModelFolder], settings: Settings) -> None:
    """The stage's folder is about to move, so nothing that stays may rely on it."""
    for key in _MULTIMODAL:
        if stage.config.parameter(key):
            raise TritokError(
                f"{stage.path} sets {key}, and tritok's stages do not feed NVIDIA's multimodal ensemble. "
                "Serve the checkpoint with `tritok serve MODEL --backend llmapi`."
            )
    folder = stage.path.parent
    paths = [settings.model, *settings.plugin]
    paths += [model.config.parameter("EXECUTION_ENV_PATH") for model in models.values()]
    paths += [value for model in models.values() if model.is_engine_model for value in model.stored().values()]
    if stage.config.parameter("EXECUTION_ENV_PATH").startswith("$$TRITON_MODEL_DIRECTORY"):
        paths.append(
            stage.config.parameter("EXECUTION_ENV_PATH").replace("$$TRITON_MODEL_DIRECTORY", str(folder.absolute()))
        )
    for path in paths:
        if path.startswith("/") and as_path(path).resolve().is_relative_to(folder.resolve()):
            raise TritokError(
                f"{path} is inside {folder}, which is about to be replaced. Move it out of the repository first."
            )


def _replacement(
    old: ModelFolder, role: str, written: Mapping[str, str], mapped: set[str], instances: int
) -> Replacement:
    config = text_format.Parse(written[f"{role}/config.pbtxt"], pb.ModelConfig())
    config.name = old.name
    config.instance_group[0].count = instances
    config.max_batch_size = max(config.max_batch_size, old.config.integer("max_batch_size"))
    for key in _OF_THE_BACKEND:
        if value := old.config.parameter(key):
            config.parameters[key].string_value = value
    # NVIDIA's BLS model asks for every output that its own preprocessing declares, and does without absent ones.
    ours = {output.name for output in config.output}
    for name, tensor in old.tensors("output").items():
        if name not in ours | mapped and tensor.text("data_type") in pb.DataType.keys():  # noqa: SIM118
            config.output.add(name=name, data_type=tensor.text("data_type"), dims=tensor.integers("dims"))

    dropped = [key for key in old.stored() if old.config.parameter(key) and key not in _UNDERSTOOD]
    if dropped and not old.is_ours:
        log.warning("warning: tritok has no use for %s in %s, and leaves that out.", ", ".join(dropped), old.name)
    text = text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)
    return Replacement(old, {"config.pbtxt": _HEADER + text, "1/model.py": written[f"{role}/1/model.py"]})
