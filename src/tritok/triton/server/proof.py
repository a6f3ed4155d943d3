"""Runs one short generation through the whole path. Most faults of an engine show only in its first request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tritok import contract
from tritok.checkpoint.adapters import adapter_names
from tritok.errors import from_wire, one_line
from tritok.guard.diagnose import explain
from tritok.guard.llm_args import fixed_beam_width
from tritok.guard.repository import ModelFolder
from tritok.model_sets import ModelSet
from tritok.parsing import parse_strings
from tritok.triton import quirks
from tritok.triton.server.ask import SHORTEST_REQUEST, Port

_ADVICE = "Run `tritok check` on it, and serve with --verbose for the engine's own log."


def is_ours(models: Mapping[str, ModelFolder], names: ModelSet) -> bool:
    """Whether `tritok init` wrote the ensemble."""
    return models[names.ensemble].is_our_ensemble


def beam_width(models: Mapping[str, ModelFolder], names: ModelSet) -> int:
    """The width that every request must have."""
    engine = models.get(names.engine)
    if engine is None:
        return 1
    return fixed_beam_width(engine.stored().get("llm_args", ""))


def first_failure(http: Port, models: Mapping[str, ModelFolder], names: ModelSet, seconds: float) -> str:
    """The cause and the fix; empty if the base model and each adapter answer, or if the ensemble is not loaded."""
    if http.get(f"/v2/models/{names.ensemble}/ready") is None:
        return ""
    stored = {}
    if names.preprocessing in models:
        stored = models[names.preprocessing].stored()
    request: dict[str, Any] = {"text_input": "a", "max_tokens": 2}
    if beam_width(models, names) > 1:
        request["beam_width"] = beam_width(models, names)
    if is_ours(models, names):
        # Whatever --request-defaults says, this is a plain and short request.
        request |= {"min_tokens": 0, "stream": False, contract.WIRE_ERRORS: True, contract.UNCOUNTED: True}
    for adapter in ["", *adapter_names(parse_strings(stored.get("lora", "")) or ())]:
        what = "The first generation"
        if names.label:
            what += f" of {names.ensemble}"
        if adapter:
            request["lora_name"] = adapter
            what += f" with the adapter {adapter}"
        try:
            error = _error_of(http, names, request, seconds, has_plugins="plugin" in stored)
        except TimeoutError:
            return f"{what} did not end in {seconds:g} s. If the engine is only slow, raise --stall-seconds. {_ADVICE}"
        if error:
            advice = explain(error) or _ADVICE
            return f"{what} failed: {one_line(error.removesuffix(advice)).rstrip('.')}. {advice}"
    return ""


def _error_of(http: Port, names: ModelSet, request: dict[str, Any], seconds: float, has_plugins: bool) -> str:
    text = http.generate(names.ensemble, request, seconds)
    error = from_wire(text)
    if error and has_plugins:
        # A plugin may turn down, or trip over, a request that is unlike its users'. The engine can still be tried.
        direct = SHORTEST_REQUEST | {"beam_width": request.get("beam_width", 1)}
        return quirks.bare_error(http.generate(names.engine, direct, seconds))
    return str(error or quirks.bare_error(text))
