"""How much a built engine can take, from its folder and from the repository's configs."""

from __future__ import annotations

from pathlib import Path

from tritok.check import findings
from tritok.check.files.parameters import read_engine_parameters
from tritok.errors import TritokError
from tritok.preprocessing.length import Capacity
from tritok.repository.engine import read_engine
from tritok.repository.read import ModelFolder, engine_folder, stages_with
from tritok.settings import Settings
from tritok.support.parsing import parse_boolean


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
    parameters, beams = read_engine_parameters(settings.engine_param), engine.max_beam_width
    if slot := find_slot(settings, repository):
        parameters = slot.stored()
        if slot.is_native and not parameters.get("max_beam_width", "").isdecimal():
            # Unless it is told otherwise, the C++ backend runs one beam.
            beams = 1
    if parameters.get("max_beam_width", "").isdecimal():
        beams = max(1, min(int(parameters["max_beam_width"]), beams))
    chunked_context = bool(parse_boolean(parameters.get("enable_chunked_context", "")))
    return Capacity(
        max_input=engine.prompt_limit(chunked_context),
        window=engine.max_seq_len,
        vocab_size=engine.vocab_size,
        max_beam_width=beams,
        encoder_decoder=bool(engine.max_encoder_input_len),
    )


def find_slot(settings: Settings, repository: Path | None) -> ModelFolder | None:
    """The engine's model in the repository that these settings are served from."""
    return next((stage for stage in _stages(settings, repository) if stage.is_slot), None)


def _stages(settings: Settings, repository: Path | None) -> list[ModelFolder]:
    if repository is None:
        return []
    return stages_with(repository, settings.model, settings.engine)
