"""A request's sampling options -> the engine's, with the checkpoint's defaults filled in."""

from __future__ import annotations

import random
from typing import Any

from tritok.checkpoint.model import Checkpoint
from tritok.preprocessing.request import Request

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SWITCHES = (
    "return_log_probs",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
    "return_kv_cache_reuse_stats",
)
# Below this, dividing logits by the temperature overflows.
_LEAST_TEMPERATURE = 1e-5


def engine_options(request: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    """Scalars for the engine, under its newest names. Only what has an effect is sent."""
    defaults = checkpoint.sampling
    options: dict[str, Any] = {name: True for name in _SWITCHES if getattr(request, name)}
    for name in _PENALTIES:
        value = getattr(request, name)
        value = defaults.get(name) if value is None else value
        if value is not None and value != (1 if name == "repetition_penalty" else 0):
            options[name] = value
    if request.min_tokens:
        options["min_tokens"] = request.min_tokens
    if request.num_return_sequences > 1:
        options["num_return_sequences"] = request.num_return_sequences
    if request.length_penalty is not None:
        options["len_penalty"] = request.length_penalty
    if request.prompt_vocab_size is not None:
        options["prompt_vocab_size"] = request.prompt_vocab_size
    if request.seed is not None:
        options["seed"] = request.seed

    if request.beam_width > 1:
        given = {
            "temperature": request.temperature,
            "runtime_top_k": request.top_k,
            "runtime_top_p": request.top_p,
        }
        return options | {"beam_width": request.beam_width} | {name: value for name, value in given.items() if value}

    temperature = defaults.get("temperature", 1.0) if request.temperature is None else request.temperature
    top_k = int(defaults.get("top_k", 0)) if request.top_k is None else request.top_k
    asked = request.temperature or request.top_k or request.top_p
    if not (asked or checkpoint.do_sample) or temperature < _LEAST_TEMPERATURE or top_k == 1:
        # The engine rewrites temperature 0 to 1. Only top_k 1 is sure to be greedy.
        options["runtime_top_k"] = 1
        return options
    # Without top_k or top_p the engine is greedy, and without a seed it repeats itself.
    options["runtime_top_p"] = request.top_p or defaults.get("top_p") or 1.0
    options["runtime_top_k"] = top_k
    options["temperature"] = temperature
    options.setdefault("seed", random.getrandbits(63))
    return options
