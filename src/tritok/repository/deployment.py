"""Joins settings, checkpoint and engine: what `init`, `serve` and the models agree on."""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tritok.check.files.guard import Guard
from tritok.check.files.parameters import read_engine_parameters
from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.files import Folder, check_weights, locate
from tritok.checkpoint.model import Checkpoint
from tritok.contract.backends import LLMAPI, TENSORRTLLM, TRANSFORMERS, Backend, tensorrt_llm_folder
from tritok.contract.releases import NEWEST_IMAGE, VERSION_VARIABLE, find_runtime
from tritok.engines.llmapi.arguments import llm_arguments, with_limits
from tritok.errors import TritokError
from tritok.plugins import load_plugins
from tritok.preprocessing.engine import engine_capacity
from tritok.preprocessing.length import Capacity
from tritok.preprocessing.pipeline import Preprocessor
from tritok.repository.engine import read_engine
from tritok.repository.model_sets import USUAL, ModelSet
from tritok.repository.read import stages_with
from tritok.repository.tensorrtllm import native_files
from tritok.repository.writer import repository_files
from tritok.serving.offload.preparer import warn_if_media_is_refused
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Triton fails by itself on a config that it cannot parse, and may not have been asked to load that model.
_NOT_AT_LOAD = ("unfilled-variable", "config-unreadable", "not-a-repository")


def check_at_load(settings: Settings, repository: Path, model: str, checkpoint: Checkpoint) -> None:
    """What each model checks when Triton loads it. Raises `TritokError`.

    `settings.runtime_version` says only what the repository was written for, so it is no evidence here.
    """
    runtime = find_runtime(os.environ.get(VERSION_VARIABLE, ""))
    guard = Guard(runtime, sizes={settings.model: checkpoint.tokenizer.size})
    stages = stages_with(repository, settings.model, settings.engine)
    guard.check_repository(repository, {model, *(stage.name for stage in stages)})
    if settings.engine and not guard.engines:
        guard.check_engine(settings.engine, [settings.model], runs=False)
    for finding in guard.findings:
        if finding.code == "unfilled-optional" and finding.found.startswith(f"{repository / model}/"):
            log.warning("warning: %s", finding)
    guard.findings = [finding for finding in guard.findings if finding.code not in _NOT_AT_LOAD]
    guard.enforce(settings.skip_version_check, warnings=False)


def resolve(settings: Settings, serving: bool) -> Settings:
    """Settles `auto`, and makes paths absolute. For `serving`, it also downloads and checks what will run."""
    backend = _backend_for(settings)
    settings = replace(settings, backend=backend.name)
    _check_backend(settings, serving)
    # Before any download.
    plugins = load_plugins(settings.plugin)
    read_engine_parameters(settings.engine_param)
    read_adapters(settings.lora)
    if settings.engine:
        engine_capacity(settings)
        settings = replace(settings, engine=str(read_engine(Path(settings.engine)).path))
        if serving and not settings.skip_version_check:
            # The whole guard follows, on the repository.
            guard = Guard(find_runtime(settings.runtime_version))
            guard.check_engine(settings.engine, runs=backend.is_native)
            guard.enforce(skip=False, warnings=False)
    folder = locate(settings.model, weights=serving and backend.needs_weights, progress=True)
    if serving or Path(settings.model).expanduser().is_dir():
        settings = replace(settings, model=str(folder))
    checkpoint = Checkpoint.load(replace(settings, model=str(folder)))
    if backend.uses_llm_api:
        settings = with_limits(settings, checkpoint)
        llm_arguments(settings, checkpoint)
    Capacity.resolve(checkpoint, settings, engine_capacity(settings))
    if settings.request_defaults:
        # It checks them against the checkpoint and the engine.
        Preprocessor(replace(settings, model=str(folder)), plugins)
    # LLM reads more formats of weights than tritok knows.
    if serving and backend.needs_weights and not backend.uses_llm_api:
        check_weights(folder)
    warn_if_media_is_refused(checkpoint, replace(settings, model=str(folder)))
    return settings


def _backend_for(settings: Settings) -> Backend:
    """`auto` passes over a backend that cannot load this family of models."""
    backend = settings.backend_row
    if settings.backend != "auto" or not backend.lacks_models:
        return backend
    family = Folder(locate(settings.model, progress=True)).config.get("model_type")
    if family not in backend.lacks_models:
        return backend
    log.warning("warning: TensorRT-LLM cannot load %s, so the slower %s backend runs it.", family, TRANSFORMERS.name)
    return TRANSFORMERS


def _check_backend(settings: Settings, serving: bool) -> None:
    backend = settings.backend_row
    find_runtime(settings.runtime_version)
    if backend.is_native and not settings.engine:
        raise TritokError(f"The {backend.name} backend needs --engine DIR. Build an engine with scripts/build_engine.")
    if backend.uses_llm_api and settings.engine:
        raise TritokError(
            f"The {backend.name} backend loads the checkpoint, not an engine. Leave out --engine or --backend."
        )
    if settings.llm_args and not backend.uses_llm_api:
        raise TritokError(f"--llm-args is for --backend {LLMAPI.name}, and the backend is {backend.name}.")
    if settings.engine_param and not backend.is_native:
        raise TritokError(f"--engine-param is for --backend {TENSORRTLLM.name}, and the backend is {backend.name}.")
    if not serving:
        return
    if backend.uses_llm_api and not tensorrt_llm_folder():
        raise TritokError(
            f"The {backend.name} backend needs TensorRT-LLM (tensorrt_llm) 1.0 or later. Serve in {NEWEST_IMAGE.name}, "
            "or install tritok's `llmapi` extra."
        )
    if not all(map(find_spec, backend.needs_packages)):
        needed = " and ".join(backend.needs_packages)
        raise TritokError(f"The {backend.name} backend needs {needed}. Install tritok's `{backend.extra}` extra.")


def deployment_files(settings: Settings, target: Path, names: ModelSet = USUAL) -> dict[str, str]:
    """The repository for resolved settings, to be written to `target`."""
    if settings.backend_row.is_native:
        return native_files(settings, target, names)
    return repository_files(settings, names=names)
