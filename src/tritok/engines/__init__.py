"""The backends that run as the Python model `tensorrt_llm`."""

import pkgutil
from dataclasses import replace

from tritok.checkpoint.files import locate
from tritok.engines.job import Runner
from tritok.errors import TritokError
from tritok.settings import Settings


def start_backend(settings: Settings) -> Runner:
    backend = settings.backend_row
    if backend.is_native:
        raise TritokError(
            f"The backend {backend.name} is no Python model. Write the repository again with `tritok init`."
        )
    if backend.needs_weights:
        settings = replace(settings, model=str(locate(settings.model, weights=True)))
    runner: Runner = pkgutil.resolve_name(f"tritok.engines.{backend.starter}")(settings)
    return runner
