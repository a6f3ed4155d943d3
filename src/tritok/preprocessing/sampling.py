"""A request's sampling options -> the engine's, with the checkpoint's defaults filled in."""

import logging
import random
from collections.abc import Mapping
from typing import Any

from tritok.checkpoint.model import Checkpoint
from tritok.contract.fields import FIELDS, OPTION, OPTIONS
from tritok.errors import RequestError
from tritok.preprocessing.engine import EngineRules
from tritok.preprocessing.request import Request

log = logging.getLogger(__name__)

# Below this, dividing logits by the temperature overflows.
_LEAST_TEMPERATURE = 1e-5
_ENGINE_NAMES = {row.name: row.engine_name for row in OPTIONS}


class Sampling:
    def __init__(self, checkpoint: Checkpoint, engine: EngineRules) -> None:
        self._missing = engine.missing_options
        self._samples_by_default = checkpoint.do_sample and "temperature" not in self._missing
        self._defaults = dict(checkpoint.sampling)
        for name in sorted(self._missing.keys() & self._defaults.keys()):
            # Refusing it would refuse every request.
            if self._defaults.pop(name) != FIELDS[name].off:
                log.warning("warning: This engine has no %s, so that of generation_config.json is not used.", name)

    def engine_options(self, request: Request) -> dict[str, Any]:
        """Scalars for the engine, under its newest names. Only what has an effect is sent."""
        values = self._defaults | request.options
        options, sampling, asked = {}, {}, {}
        for name, value in values.items():
            row = FIELDS[name]
            if value == row.off:
                continue
            if row.role is OPTION:
                options[name] = value
            else:
                sampling[name] = value
                if name in request.options:
                    asked[name] = value
        needed: dict[str, Any] = {}
        if request.beam_width > 1:
            options |= asked
        elif self._is_greedy(values, bool(asked)):
            # The engine rewrites temperature 0 to 1. Only top_k 1 is sure to be greedy.
            needed["top_k"] = 1
            if "seed" in self._missing:
                options.pop("seed", None)
        else:
            options |= sampling
            # Without top_k or top_p the engine is greedy, and without a seed it repeats itself.
            needed = {"temperature": 1.0, "top_k": 0, "top_p": self._defaults.get("top_p") or 1.0}
            needed["seed"] = random.getrandbits(63)
        for name, fix in self._missing.items():
            if name in options:
                raise RequestError(
                    f"This engine cannot honour {name}. Leave it out, or {fix}.", "unsupported", fields=[name]
                )
        options = needed | options
        return {_ENGINE_NAMES[name]: value for name, value in options.items()}

    def _is_greedy(self, values: Mapping[str, Any], asks_for_sampling: bool) -> bool:
        if not asks_for_sampling and not self._samples_by_default:
            return True
        return bool(values.get("temperature", 1.0) < _LEAST_TEMPERATURE or values.get("top_k") == 1)
