"""Prompts -> the outputs of `preprocessing`.

Its callers want different tensors, and a true ensemble can say who it is only by the outputs that it asks for. Only
those are built, since each tensor costs more than tokenising a short prompt.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from tritok.contract.prompt import Prompt
from tritok.contract.tensors import PACKED_PROMPTS, PREPARED_NAMES, REPLY_PLAN, STOCK_OUTPUT_NAMES
from tritok.errors import RequestError
from tritok.serving import tensors
from tritok.serving.tensors import Array
from tritok.settings import Settings

_PACKED, _PLAN = PACKED_PROMPTS.name, REPLY_PLAN.name
# The engine's inputs that NVIDIA's preprocessing always makes.
_STOCK = STOCK_OUTPUT_NAMES.keys() - {"prompt_table_extra_ids"}
_INPUT_NAMES = {output: name for name, output in PREPARED_NAMES.items()}


def is_for_serving(wanted: Collection[str]) -> bool:
    """Whether the caller is the default `ensemble` or the gateway."""
    return _PACKED in wanted and _PLAN not in wanted


def prepared_outputs(prompts: Sequence[Prompt], wanted: Collection[str], settings: Settings) -> dict[str, Array]:
    if is_for_serving(wanted):
        return {_PACKED: tensors.pack_prompts(prompts)}
    needed: set[str] = set()
    for prompt in prompts:
        if prompt.reply.logprobs:
            raise RequestError(
                "logprobs needs the streaming ensemble. Use return_log_probs, or serve without --no-streaming.",
                "unsupported",
                fields=["logprobs"],
            )
        needed.update(tensors.needed_inputs(prompt))
    if _PLAN in wanted and _PACKED not in wanted:
        _check_true_ensemble(prompts, needed, wanted, settings)
        plans = tensors.strings(json.dumps(vars(prompt.reply)) for prompt in prompts)
        return _engine_inputs(prompts, needed | {"exclude_input_in_output"}, wanted) | {_PLAN: plans[:, None]}
    # NVIDIA's ensemble, or a client. For a client that names no output, Triton asks for all, and it gets NVIDIA's.
    if _PACKED in wanted:
        needed -= prompts[0].options.keys()
    else:
        # There, postprocessing gets no plan, so only the engine can apply a stop.
        prompts = [replace(prompt, stop_words=[*prompt.stop_words, *prompt.withheld_stop_words]) for prompt in prompts]
    return _engine_inputs(prompts, needed | _STOCK, wanted)


def _engine_inputs(prompts: Sequence[Prompt], names: set[str], wanted: Collection[str]) -> dict[str, Array]:
    outputs = {}
    for output in wanted:
        if _INPUT_NAMES.get(output) in names:
            outputs[output] = tensors.engine_input(_INPUT_NAMES[output], prompts)
    return outputs


def _check_true_ensemble(
    prompts: Sequence[Prompt], needed: set[str], wanted: Collection[str], settings: Settings
) -> None:
    if prompts[0].stream:
        raise RequestError("stream needs the streaming ensemble. Serve without --no-streaming.", "unsupported")
    several = len(prompts) > 1 or ("num_return_sequences" in needed and "beam_width" not in needed)
    if several and settings.backend_row.is_native:
        raise RequestError(
            "With --no-streaming, the engine takes one prompt and returns one sequence. "
            "Send separate requests, or serve without --no-streaming.",
            "unsupported",
        )
    for name in sorted(needed):
        if PREPARED_NAMES[name] not in wanted:
            raise tensors.cannot_honour(name)
