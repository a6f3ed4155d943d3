"""Joins settings, checkpoint and engine: what `init`, `serve` and the models agree on."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tritok.checkpoint.files import check_weights
from tritok.checkpoint.locate import locate
from tritok.checkpoint.model import Checkpoint
from tritok.engines.backends import choose_backend
from tritok.engines.llmapi.arguments import with_limits
from tritok.errors import TritokError
from tritok.guard import findings
from tritok.guard.engine import read_engine
from tritok.guard.releases import NEWEST_IMAGE
from tritok.guard.repository import ModelFolder, pipelines, read_models
from tritok.guard.runtime import find_runtime, package_folder
from tritok.guard.verdict import VERSION_VARIABLE, Guard, engine_folder
from tritok.preprocessing.length import Capacity
from tritok.settings import Settings
from tritok.triton.repository.tensorrtllm import native_files
from tritok.triton.repository.writer import repository_files

log = logging.getLogger(__name__)

# Triton fails by itself on a config that it cannot parse, and may not have been asked to load that model.
_NOT_AT_LOAD = ("unfilled-variable", "config-unreadable", "not-a-repository")


def _stages(settings: Settings, repository: Path) -> list[ModelFolder]:
    """The models that work with the one that has these settings, the engine's first."""
    for stages in pipelines(read_models(repository)[0]):
        stored = {(stage.config.parameter("tokenizer_dir"), engine_folder([stage])) for stage in stages}
        if (settings.model, settings.engine) in stored:
            return sorted(stages, key=lambda stage: not stage.is_slot)
    return []


def engine_capacity(settings: Settings, repository: Path | None = None) -> Capacity | None:
    """The limits that the engine sets, where they are not the checkpoint's."""
    stages = _stages(settings, repository) if repository else []
    folder = engine_folder(stages) or settings.engine
    if not folder:
        return None
    try:
        engine = read_engine(Path(folder))
    except TritokError as error:
        # At load, the guard reports it.
        if repository:
            return None
        raise TritokError(str(findings.no_engine(str(error)))) from None
    slot = next((stage for stage in stages if stage.is_slot), None)
    width = slot.config.parameter("max_beam_width") if slot else ""
    # Unless it is told otherwise, the C++ backend runs one beam.
    beams = int(width) if width.isdecimal() else 1 if slot and slot.is_native else engine.max_beam_width
    return Capacity(
        max_input=engine.prompt_limit(bool(slot and slot.is_on("enable_chunked_context"))),
        window=engine.max_seq_len,
        vocab_size=engine.vocab_size,
        max_beam_width=max(1, min(beams, engine.max_beam_width)),
        encoder_decoder=bool(engine.max_encoder_input_len),
    )


def check_at_load(settings: Settings, repository: Path, model: str, checkpoint: Checkpoint) -> None:
    """What each model checks when Triton loads it. Raises `TritokError`.

    `settings.runtime_version` says only what the repository was written for, so it is no evidence here.
    """
    runtime = find_runtime(os.environ.get(VERSION_VARIABLE, ""))
    guard = Guard(runtime, sizes={settings.model: checkpoint.tokenizer.size})
    guard.check_repository(repository, {model, *(stage.name for stage in _stages(settings, repository))})
    if settings.engine and not guard.engines:
        guard.check_engine(settings.engine, [settings.model], runs=False)
    for finding in guard.findings:
        if finding.code == "unfilled-optional" and finding.found.startswith(f"{repository / model}/"):
            log.warning("warning: %s", finding)
    guard.findings = [finding for finding in guard.findings if finding.code not in _NOT_AT_LOAD]
    guard.enforce(settings.skip_version_check, warnings=False)


def resolve(settings: Settings, serving: bool) -> Settings:
    """Settles `auto`, and makes paths absolute. For `serving`, it also downloads and checks what will run."""
    settings = replace(settings, backend=choose_backend(settings))
    _check_backend(settings, serving)
    if settings.engine:
        engine_capacity(settings)
        settings = replace(settings, engine=str(read_engine(Path(settings.engine)).path))
        if serving:
            # Before any download. The whole guard follows, on the repository.
            guard = Guard(find_runtime(settings.runtime_version))
            guard.check_engine(settings.engine, runs=settings.backend == "tensorrtllm")
            if not settings.skip_version_check:
                guard.enforce(skip=False, warnings=False)
    needs_weights = serving and settings.backend in ("transformers", "llmapi")
    folder = locate(settings.model, weights=needs_weights, progress=True)
    if serving or Path(settings.model).expanduser().is_dir():
        settings = replace(settings, model=str(folder))
    checkpoint = Checkpoint.load(replace(settings, model=str(folder)))
    if settings.backend == "llmapi":
        settings = with_limits(settings, checkpoint)
    Capacity.resolve(checkpoint, settings, engine_capacity(settings))
    if serving and settings.backend == "transformers":
        check_weights(folder)
    return settings


def _check_backend(settings: Settings, serving: bool) -> None:
    backend = settings.backend
    find_runtime(settings.runtime_version)
    if backend == "tensorrtllm" and not settings.engine:
        raise TritokError("The tensorrtllm backend needs --engine DIR. Build an engine with scripts/build_engine.")
    if backend == "llmapi" and settings.engine:
        raise TritokError("The llmapi backend loads the checkpoint, not an engine. Leave out --engine or --backend.")
    if backend != "llmapi" and settings.llm_args:
        raise TritokError(f"--llm-args is for --backend llmapi, and the backend is {backend}.")
    if serving and backend == "llmapi" and not package_folder():
        raise TritokError(
            f"The llmapi backend needs TensorRT-LLM (tensorrt_llm) 1.0 or later. Serve in {NEWEST_IMAGE.name}, "
            "or install tritok's `llmapi` extra."
        )
    if serving and backend == "transformers" and not (find_spec("torch") and find_spec("transformers")):
        raise TritokError("The transformers backend needs torch and transformers. Install tritok's `local` extra.")


def deployment_files(settings: Settings, target: Path) -> dict[str, str]:
    """The repository for resolved settings, to be written to `target`."""
    return native_files(settings, target) if settings.backend == "tensorrtllm" else repository_files(settings)
