"""The arguments of `tensorrt_llm.LLM`: the user's YAML, on top of what tritok needs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import yaml

from tritok.checkpoint.model import Checkpoint
from tritok.errors import TritokError, one_line, show
from tritok.settings import Settings

# LLM's default for max_num_tokens. Without chunked prefill, it is the longest prompt.
_TOKENS_A_STEP = 8192


def _read(text: str) -> dict[str, Any]:
    try:
        given = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise TritokError(f"--llm-args is not valid YAML: {one_line(str(error), 300)}") from None
    given = {} if given is None else given
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise TritokError(f"--llm-args holds {show(given)}. Write names and values, such as `max_batch_size: 64`.")
    if "triton_config" in given:
        raise TritokError(
            "triton_config in --llm-args is no argument of LLM. Remove it: tritok writes Triton's config."
        )
    for name in ("max_seq_len", "max_num_tokens", "max_beam_width"):
        if given.get(name) is not None and (type(given[name]) is not int or given[name] < 1):
            raise TritokError(f"{name} in --llm-args is {show(given[name])}; use a positive whole number.")
    return given


def with_limits(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Stores LLM's limits as tritok's, so that preprocessing refuses or truncates what LLM would not take."""
    given = _read(settings.llm_args)
    window = given.get("max_seq_len") or 0
    longest = 0 if given.get("enable_chunked_prefill") else given.get("max_num_tokens") or 0
    for flag, asked, name, most in (
        ("--max-sequence-tokens", settings.max_sequence_tokens, "max_seq_len", window),
        ("--max-input-tokens", settings.max_input_tokens, "max_seq_len", window),
        ("--max-input-tokens", settings.max_input_tokens, "max_num_tokens", longest),
    ):
        if asked > most > 0:
            raise TritokError(f"{flag} is {asked}, but {name} in --llm-args is {most}. Lower one or raise the other.")
    settings = replace(settings, max_sequence_tokens=settings.max_sequence_tokens or window)
    if settings.max_input_tokens or given.get("enable_chunked_prefill"):
        return settings
    longest = longest or _TOKENS_A_STEP
    binds = longest < (settings.max_sequence_tokens or checkpoint.window.value)
    return replace(settings, max_input_tokens=longest) if binds else settings


def llm_arguments(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    given, folder = _read(settings.llm_args), checkpoint.folder
    arguments: dict[str, Any] = {"model": str(folder.path)}
    # Only guides need LLM to have a tokenizer, and its xgrammar cannot be trusted to read a custom one.
    custom = "auto_map" in folder.tokenizer_config and not folder.has("tokenizer.json")
    if not custom and not given.get("skip_tokenizer_init"):
        arguments["guided_decoding_backend"] = "xgrammar"
    if not (arguments | given).get("guided_decoding_backend"):
        arguments["skip_tokenizer_init"] = True
    if settings.trust_remote_code:
        arguments["trust_remote_code"] = True
    if settings.max_sequence_tokens:
        arguments["max_seq_len"] = settings.max_sequence_tokens
    if settings.max_input_tokens > _TOKENS_A_STEP and not given.get("enable_chunked_prefill"):
        arguments["max_num_tokens"] = settings.max_input_tokens
    return arguments | given
