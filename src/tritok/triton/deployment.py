"""Joins settings, checkpoint and engine: what `init`, `serve` and the models agree on."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tritok.checkpoint.files import check_weights
from tritok.checkpoint.locate import locate
from tritok.checkpoint.model import Checkpoint
from tritok.engines.backends import choose_backend
from tritok.errors import TritokError
from tritok.preprocessing.length import Capacity
from tritok.settings import Settings
from tritok.triton.repository import repository_files


def engine_capacity(settings: Settings, repository: Path | None = None) -> Capacity | None:
    """The limits that the engine sets, where they are not the checkpoint's."""
    return None


def check_at_load(settings: Settings, repository: Path, model: str, checkpoint: Checkpoint) -> None:
    """What each model checks when Triton loads it. Raises `TritokError`."""


def resolve(settings: Settings, serving: bool) -> Settings:
    """Settles `auto`, and makes paths absolute. For `serving`, it also downloads and checks what will run."""
    settings = replace(settings, backend=choose_backend(settings))
    if settings.backend in ("tensorrtllm", "llmapi"):
        raise TritokError(f"The backend {settings.backend} is not available. Use transformers or echo.")
    needs_weights = serving and settings.backend == "transformers"
    if needs_weights and not (find_spec("torch") and find_spec("transformers")):
        raise TritokError("The transformers backend needs torch and transformers. Install tritok's `local` extra.")
    folder = locate(settings.model, weights=needs_weights, progress=True)
    if serving or Path(settings.model).expanduser().is_dir():
        settings = replace(settings, model=str(folder))
    checkpoint = Checkpoint.load(replace(settings, model=str(folder)))
    Capacity.resolve(checkpoint, settings, engine_capacity(settings))
    if needs_weights:
        check_weights(folder)
    return settings


def deployment_files(settings: Settings) -> dict[str, str]:
    """The repository for resolved settings."""
    return repository_files(settings)
