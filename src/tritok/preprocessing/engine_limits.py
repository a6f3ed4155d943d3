"""What the engine behind a prompt can take, from its folder and from the repository's configs."""

from __future__ import annotations

import os
from pathlib import Path

from tritok import contract
from tritok.backends import BACKENDS
from tritok.errors import TritokError
from tritok.guard import findings
from tritok.guard.engine import read_engine
from tritok.guard.repository import ModelFolder, engine_folder, stages_with
from tritok.guard.runtime import find_runtime
from tritok.guard.verdict import VERSION_VARIABLE
from tritok.parsing import add_pythonpath
from tritok.preprocessing.length import Capacity
from tritok.preprocessing.request import Request
from tritok.prompt import Prompt
from tritok.settings import Settings


class EngineRules:
    """Refuses the requests that this engine would ignore in part, or be harmed by."""

    def __init__(self, settings: Settings, repository: Path | None = None) -> None:
        self.missing_options = missing_options(settings, repository)
        # Whether a guide may be one of xgrammar's structural tags. Every engine that has guides takes EBNF.
        self.takes_structural_tags = False

    def apply(self, request: Request, prompt: Prompt) -> None:
        """The last step in preparing a prompt. Raises `RequestError`."""


def engine_capacity(settings: Settings, repository: Path | None = None) -> Capacity | None:
    """The limits of a built engine. None without one."""
    stages = _stages(settings, repository)
    folder = engine_folder(stages) or settings.engine
    if not folder:
        return None
    try:
        engine = read_engine(Path(folder))
    except TritokError as error:
        # When a model of a repository loads, the guard reports it.
        if repository:
            return None
        raise TritokError(str(findings.no_engine(str(error)))) from None
    beams, chunked_context = engine.max_beam_width, False
    if slot := _slot(stages):
        chunked_context = slot.is_on("enable_chunked_context")
        width = slot.config.parameter("max_beam_width")
        if width.isdecimal():
            beams = max(1, min(int(width), beams))
        elif slot.is_native:
            # Unless it is told otherwise, the C++ backend runs one beam.
            beams = 1
    return Capacity(
        max_input=engine.prompt_limit(chunked_context),
        window=engine.max_seq_len,
        vocab_size=engine.vocab_size,
        max_beam_width=beams,
        encoder_decoder=bool(engine.max_encoder_input_len),
    )


def missing_options(settings: Settings, repository: Path | None = None) -> dict[str, str]:
    """Of the options that NVIDIA has no tensor for, each that this engine cannot act on, and what would change that."""
    backend, slot = settings.backend_row, _slot(_stages(settings, repository))
    ignored: set[str] = set()
    if backend.ignores_before:
        add_pythonpath()
        runtime = find_runtime(os.environ.get(VERSION_VARIABLE) or settings.runtime_version)
        ignored = backend.ignored_inputs(runtime.release)
    missing = {}
    for row in contract.EXTRA_OPTIONS:
        if backend.is_native or (slot and slot.is_native):
            others = [name for name, other in BACKENDS.items() if other.needs_weights]
            missing[row.name] = f"serve with --backend {' or '.join(others)}"
        elif row.engine_name in ignored:
            major, minor = backend.ignores_before[row.engine_name]
            missing[row.name] = f"serve on TensorRT-LLM {major}.{minor} or later"
        elif slot and row.engine_name not in slot.input_names():
            missing[row.name] = "write the repository again with `tritok init`"
    return missing


def _stages(settings: Settings, repository: Path | None) -> list[ModelFolder]:
    if repository is None:
        return []
    return stages_with(repository, settings.model, settings.engine)


def _slot(stages: list[ModelFolder]) -> ModelFolder | None:
    return next((stage for stage in stages if stage.is_slot), None)
