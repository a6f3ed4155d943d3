"""The arguments of `tensorrt_llm.LLM`: the user's YAML, on top of what tritok needs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.model import Checkpoint
from tritok.contract.abilities import CPP_SAMPLER
from tritok.contract.llm_args import drafts_in_one_model, llm_abilities, read_llm_args, sampler_arguments
from tritok.contract.llm_families import llm_family
from tritok.errors import TritokError
from tritok.settings import Settings

# LLM's default for max_num_tokens. Without chunked prefill, it is the longest prompt.
_TOKENS_A_STEP = 8192
_QUERY_KEY_VALUE = {"attn_q", "attn_k", "attn_v"}
_MOST_ADAPTERS_ON_GPU = 8
# The C++ sampler allocates several arrays of batch x beams x window on each GPU, and LLM's own batch is 2,048.
_SAMPLER_TOKENS, _LEAST_BATCH, _MOST_BATCH = 1 << 23, 64, 256


def with_limits(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Stores LLM's limits as tritok's, so that preprocessing refuses or truncates what LLM would not take."""
    given = _given_arguments(settings, checkpoint)
    window = given.get("max_seq_len") or 0
    longest = 0
    if not given.get("enable_chunked_prefill"):
        longest = given.get("max_num_tokens") or 0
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
    if binds:
        return replace(settings, max_input_tokens=longest)
    return settings


def llm_arguments(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    given, folder = _given_arguments(settings, checkpoint), checkpoint.folder
    can = llm_abilities(settings)
    stage = can.stage
    arguments: dict[str, Any] = {"model": str(folder.path), "enable_iter_perf_stats": True}
    arguments |= sampler_arguments(given, stage)
    if can.column == CPP_SAMPLER:
        window = given.get("max_seq_len") or settings.max_sequence_tokens or checkpoint.window.value
        batch = _SAMPLER_TOKENS // (max(window, 1) * (given.get("max_beam_width") or 1))
        arguments["max_batch_size"] = min(max(batch, _LEAST_BATCH), _MOST_BATCH)
    # Only guides need LLM to have a tokenizer, and its xgrammar cannot be trusted to read a custom one.
    custom = "auto_map" in folder.tokenizer_config and not folder.has("tokenizer.json")
    excludes_guides = stage < (1, 1) and drafts_in_one_model(given.get("speculative_config") or {})
    if not custom and not excludes_guides and not given.get("skip_tokenizer_init"):
        arguments["guided_decoding_backend"] = "xgrammar"
    if not (arguments | given).get("guided_decoding_backend"):
        arguments["skip_tokenizer_init"] = True
    if settings.trust_remote_code:
        arguments["trust_remote_code"] = True
    if settings.max_sequence_tokens:
        arguments["max_seq_len"] = settings.max_sequence_tokens
    if settings.max_input_tokens > _TOKENS_A_STEP and not given.get("enable_chunked_prefill"):
        arguments["max_num_tokens"] = settings.max_input_tokens
    if settings.lora and stage < (1, 3):
        # A CUDA graph is captured without the adapters, and would generate the base model's tokens.
        arguments["cuda_graph_config"] = None
    arguments |= given
    if settings.lora:
        arguments["lora_config"] = _lora_config(settings, checkpoint) | (given.get("lora_config") or {})
    return arguments


def contradicted_arguments(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the checkpoint's family needs, and --llm-args has set otherwise."""
    given, needed = _given_arguments(settings, checkpoint), llm_family(checkpoint.folder.config).arguments
    return {name: needed[name] for name, value in _merged(given, needed).items() if value != given[name]}


def _given_arguments(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """--llm-args, on top of what the checkpoint's family needs."""
    return _merged(llm_family(checkpoint.folder.config).arguments, read_llm_args(settings.llm_args))


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**below, **above}
    for name, value in below.items():
        if isinstance(value, dict) and isinstance(above.get(name) or {}, dict):
            merged[name] = value | (above.get(name) or {})
    return merged


def _lora_config(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """It names no `lora_dir`, since LLM would then prefer that folder's tokenizer."""
    adapters = read_adapters(settings.lora).values()
    modules = [module for adapter in adapters for module in adapter.modules_for_tensorrt_llm(checkpoint.folder)]
    names = {module.name for module in modules}
    # LLM takes these three together or not at all.
    if names & _QUERY_KEY_VALUE:
        names |= _QUERY_KEY_VALUE
    return {
        "lora_target_modules": sorted(names),
        "max_lora_rank": max(module.rank for module in modules),
        "max_loras": min(len(adapters), _MOST_ADAPTERS_ON_GPU),
        "max_cpu_loras": len(adapters),
    }
