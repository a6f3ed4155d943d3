"""Reads --llm-args, and works out from them and from the release what `tensorrt_llm.LLM` will act on."""

import math
import os
from typing import Any

from tritok.contract import abilities
from tritok.contract.abilities import Abilities, Stage
from tritok.contract.releases import NEWEST_IMAGE, VERSION_VARIABLE, find_runtime
from tritok.errors import RequestError, TritokError, one_line, show
from tritok.settings import Settings
from tritok.support.parsing import add_pythonpath, parse_yaml

# From `abilities.ONE_SAMPLER`, these kinds of speculation share a sampler of their own.
_ONE_MODEL_MODES = ("MTP", "Eagle", "Eagle3", "SA", "DraftTarget", "PARD", "DFlash", "DSpark")


def parse_llm_args(text: str, where: str = "--llm-args") -> dict[str, Any]:
    """Reads arguments for `tensorrt_llm.LLM` from YAML or JSON. Raises `TritokError`."""
    try:
        given = parse_yaml(text)
    except ValueError as error:
        raise TritokError(f"{where} is not valid YAML: {one_line(str(error), 300)}. Correct it.") from None
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise TritokError(f"{where} holds {show(given)}. Write names and values, such as `max_batch_size: 64`.")
    return given


def as_number(value: object) -> float:
    """NaN for what is no number. LLM takes one in quotes too."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def as_count(value: object) -> int:
    """0 for what is no positive whole number."""
    number = as_number(value)
    if number >= 1 and number.is_integer():
        return int(number)
    return 0


def read_llm_args(text: str) -> dict[str, Any]:
    """Reads --llm-args, and checks those that tritok itself acts on. The guard checks the rest."""
    given = parse_llm_args(text)
    if "triton_config" in given:
        raise TritokError(
            "triton_config in --llm-args is no argument of LLM. Remove it: tritok writes Triton's config."
        )
    for name in ("max_seq_len", "max_num_tokens", "max_beam_width"):
        if given.get(name) is not None:
            if not as_count(given[name]):
                raise TritokError(f"{name} in --llm-args is {show(given[name])}; use a positive whole number.")
            given[name] = as_count(given[name])
    for name in ("speculative_config", "lora_config"):
        if not isinstance(given.get(name) or {}, dict):
            raise TritokError(f"{name} in --llm-args is {show(given[name])}. Write names and values under it.")
    return given


def fixed_beam_width(llm_args: str) -> int:
    """LLM takes no request whose beam width is not exactly this."""
    return int(read_llm_args(llm_args).get("max_beam_width") or 1)


def wrong_beam_width(asked: int, fixed: int) -> RequestError:
    return RequestError(
        f"beam_width is {asked}, but LLM takes only its own max_beam_width, {fixed}. "
        f"Send beam_width {fixed}, or set max_beam_width to {asked} in --llm-args.",
        "unsupported",
        fields=["beam_width"],
    )


def llm_abilities(settings: Settings) -> Abilities:
    """What LLM will act on, on the release that runs. Where that is not known, it is the newest image's."""
    add_pythonpath()
    named = os.environ.get(VERSION_VARIABLE) or settings.runtime_version
    stage = (find_runtime().version or find_runtime(named).version or NEWEST_IMAGE.version).stage
    given = read_llm_args(settings.llm_args)
    sampler = _sampler(sampler_arguments(given, stage) | given, stage)
    enabled: tuple[str, ...] = ()
    if sampler == abilities.DRAFT_SAMPLER and given["speculative_config"].get("enable_penalty"):
        enabled = abilities.PENALTIES
    return Abilities(sampler, stage, enabled)


def check_beam_log_probs(can: Abilities, llm_args: str) -> None:
    """Call it for a request with beams and log-probabilities. Raises `RequestError` where they would end the loop."""
    if can.column == abilities.CPP_SAMPLER and as_count(read_llm_args(llm_args).get("max_batch_size")) != 1:
        raise RequestError(
            "return_log_probs cannot be used with beam_width: beside another request, the pair ends TensorRT-LLM's "
            "engine. Leave it out, or set max_batch_size to 1 in --llm-args.",
            "unsupported",
            fields=["return_log_probs"],
        )


def sampler_arguments(given: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Asks for the C++ sampler while there is one, since the default one ignores seeds and penalties."""
    if given.get("speculative_config") and stage < (1, 1):
        return {"enable_mixed_sampler": True}
    if given.get("speculative_config") or given.get("enable_mixed_sampler") or stage >= (1, 3):
        return {}
    if stage < (1, 1):
        return {"enable_trtllm_sampler": True}
    return {"sampler_type": "TRTLLMSampler"}


def _sampler(arguments: dict[str, Any], stage: Stage) -> str:
    """The column of `abilities` for the sampler that LLM chooses, given these arguments."""
    speculation = arguments.get("speculative_config") or {}
    if stage >= abilities.ONE_SAMPLER:
        if speculation.get("decoding_type") in _ONE_MODEL_MODES:
            return abilities.DRAFT_SAMPLER
        return abilities.TORCH_SAMPLER
    if drafts_in_one_model(speculation):
        return abilities.GREEDY_SAMPLER
    asked = arguments.get("sampler_type", "auto")
    for_beams = asked == "auto" and stage >= (1, 1) and (arguments.get("max_beam_width") or 1) > 1
    if (asked == "TRTLLMSampler" or arguments.get("enable_trtllm_sampler") or for_beams) and not speculation:
        return abilities.CPP_SAMPLER
    if stage < (1, 1) and not arguments.get("enable_mixed_sampler"):
        return abilities.GREEDY_SAMPLER
    return abilities.TORCH_SAMPLER


def drafts_in_one_model(speculation: dict[str, Any]) -> bool:
    """Such a model chooses its own tokens, and always the likeliest."""
    kind = speculation.get("decoding_type")
    if kind in ("Eagle", "Eagle3"):
        return bool(speculation.get("eagle3_one_model", True))
    return kind == "MTP"
