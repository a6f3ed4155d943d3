"""Chooses and starts what fills the `tensorrt_llm` slot."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tritok.checkpoint.locate import locate
from tritok.checkpoint.model import Checkpoint
from tritok.engines.echo import EchoBackend
from tritok.engines.job import Backend
from tritok.errors import TritokError
from tritok.guard.engine import read_engine
from tritok.guard.runtime import package_folder
from tritok.settings import Settings


def choose_backend(settings: Settings) -> str:
    """What `auto` stands for here. It is never `echo`."""
    if settings.backend != "auto":
        return settings.backend
    if settings.engine:
        return "tensorrtllm"
    return "llmapi" if package_folder() else "transformers"


def start_backend(settings: Settings) -> Backend:
    """One of the backends that run as a Python model."""
    name = choose_backend(settings)
    if name == "echo":
        checkpoint = Checkpoint.load(settings)
        size = max(checkpoint.vocab_size, checkpoint.tokenizer.size)
        size = read_engine(Path(settings.engine)).vocab_size if settings.engine else size
        return EchoBackend(size, settings.echo_step_ms / 1000)
    if name == "llmapi":
        from tritok.engines.llmapi.backend import LlmApiBackend

        return LlmApiBackend(replace(settings, model=str(locate(settings.model, weights=True))))
    if name == "transformers":
        from tritok.engines.hf.backend import TransformersBackend

        return TransformersBackend(locate(settings.model, weights=True), settings)
    raise TritokError(f"The backend {name} is no Python model. Write the repository again with `tritok init`.")
