"""Checks an engine's settings: the parameters of NVIDIA's C++ backend, and the arguments of `tensorrt_llm.LLM`.

The backend passes over a key that it does not know, and takes its default for a value that it cannot read.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tritok.check.findings import Finding, warning
from tritok.contract.abilities import OLDEST, first_on_engines
from tritok.contract.backends import Release
from tritok.contract.llm_args import as_count, as_number, parse_llm_args
from tritok.errors import TritokError, closest, show
from tritok.repository.pbtxt import VARIABLE
from tritok.repository.read import ModelFolder
from tritok.support.parsing import decode_text, parse_boolean


@dataclass(frozen=True)
class _Kind:
    pattern: str
    words: str


def _one_of(names: str) -> _Kind:
    return _Kind("|".join(names.split()), f"one of {', '.join(names.split())}")


_SWITCH = _Kind("true|false", "true or false")
_COUNT = _Kind(r"\d{1,9}", "a whole number below 1000000000")
_BYTES = _Kind(r"\d{1,18}", "a number of bytes, without a unit")
_FRACTION = _Kind(r"0?\.\d*[1-9]\d*", "a number between 0 and 1, such as 0.8")
_SHARE = _Kind(r"0|0?\.\d+|1(\.0*)?", "a number from 0 to 1")
_COUNTS = _Kind(r"\d+( *[,;] *\d+)*", "whole numbers with commas between them")
_TEXT = _Kind(".*", "text")

# Keys, their kind, and the first release that reads them.
_ROWS: tuple[tuple[str, _Kind, Release], ...] = (
    ("enable_chunked_context enable_kv_cache_reuse enable_trt_overlap kv_cache_onboard_blocks", _SWITCH, OLDEST),
    ("normalize_log_probs", _SWITCH, OLDEST),
    ("cuda_graph_mode enable_context_fmha_fp32_acc multi_block_mode", _SWITCH, (0, 15)),
    ("speculative_decoding_fast_logits", _SWITCH, (0, 15)),
    ("max_beam_width max_tokens_in_paged_kv_cache sink_token_length", _COUNT, OLDEST),
    ("cancellation_check_period_ms stats_check_period_ms", _COUNT, OLDEST),
    ("iter_stats_max_iterations request_stats_max_iterations", _COUNT, OLDEST),
    ("lora_cache_max_adapter_size lora_cache_optimal_adapter_size", _COUNT, OLDEST),
    ("recv_poll_period_ms", _COUNT, (0, 13)),
    ("cuda_graph_cache_size", _COUNT, (0, 15)),
    ("lookahead_window_size lookahead_ngram_size lookahead_verification_set_size num_nodes", _COUNT, (0, 19)),
    ("kv_cache_host_memory_bytes lora_cache_host_memory_bytes", _BYTES, OLDEST),
    ("kv_cache_free_gpu_mem_fraction lora_cache_gpu_memory_fraction", _FRACTION, OLDEST),
    ("cross_kv_cache_fraction", _FRACTION, (0, 14)),
    ("gpu_weights_percent", _SHARE, OLDEST),
    ("gpu_device_ids max_attention_window_size", _COUNTS, OLDEST),
    ("participant_ids", _COUNTS, (0, 13)),
    ("batch_scheduler_policy", _one_of("guaranteed_no_evict max_utilization"), OLDEST),
    ("decoding_mode", _one_of("top_k top_p top_k_top_p beam_search medusa redrafter lookahead eagle"), OLDEST),
    ("executor_worker_path medusa_choices", _TEXT, OLDEST),
    ("eagle_choices", _TEXT, (0, 16)),
    ("lora_prefetch_dir", _TEXT, (0, 19)),
)
_KNOWN = {key: (kind, first) for keys, kind, first in _ROWS for key in keys.split()}
# The other models rely on these being what `tritok init` wrote.
_OURS = (
    *("gpt_model_path", "gpt_model_type", "encoder_model_path", "tokenizer_dir", "exclude_input_in_output"),
    *("guided_decoding_backend", "xgrammar_tokenizer_info_path"),
)
_GUIDE_KEYS = ("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path")
_LOOKAHEAD_KEYS = ("lookahead_window_size", "lookahead_ngram_size", "lookahead_verification_set_size")
_MODEL_TYPES = ("inflight_fused_batching", "inflight_batching", "V1", "v1")
_SWITCH_WORDS = ("true", "True", "TRUE", "1", "false", "False", "FALSE", "0")
# The executor refuses to start unless these are above 0.
_POSITIVE = ("max_beam_width", "max_tokens_in_paged_kv_cache", "max_attention_window_size", "sink_token_length")
# As in C, the backend reads a number as far as it goes: 90% is 90.
_LEADING_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


def read_engine_parameters(entries: Iterable[str]) -> dict[str, str]:
    """`KEY=VALUE` entries, with each value as the backend reads it. Of two for one key, the later wins."""
    parameters = {}
    for entry in entries:
        key, equals, value = (part.strip() for part in entry.partition("="))
        if not key or not equals:
            raise TritokError(f"--engine-param is {show(entry)}. Write KEY=VALUE, such as enable_chunked_context=true.")
        if key in _OURS:
            raise TritokError(f"--engine-param cannot set {key}, which tritok writes from MODEL and --engine.")
        if key in _KNOWN:
            value = _checked(key, value)
        elif nearest := closest(key, [*_KNOWN, *_OURS], 0.7):
            raise TritokError(f"--engine-param has the unknown key {show(key)}. Did you mean {nearest}?")
        parameters[key] = value
    return parameters


def unknown_parameters(keys: Iterable[str], release: Release) -> list[str]:
    """The keys that tritok has never heard of. Raises `TritokError` for one that only a later release reads."""
    for key in keys:
        if key in _KNOWN and release < _KNOWN[key][1]:
            major, minor = _KNOWN[key][1]
            raise TritokError(f"TensorRT-LLM reads {key} only from {major}.{minor}. Leave that --engine-param out.")
    return [key for key in keys if key not in _KNOWN]


def check_values(where: str, stored: Mapping[str, str]) -> Iterator[Finding]:
    """An error for a value that ends the load, and a warning for one that the backend passes over or misreads."""
    for key, value in stored.items():
        if not value or VARIABLE.search(value):
            continue
        if key not in _KNOWN:
            nearest = closest(key, [*_KNOWN, *_OURS], 0.85)
            if nearest and nearest not in stored:
                found = f"{where} has the parameter {show(key)}, which the backend ignores."
                yield warning("parameter-ignored", found, "a name that it reads.", f"Did you mean {nearest}?")
            continue
        kind, _ = _KNOWN[key]
        found, needed = f"{key} in {where} is {show(value)}", f"{kind.words}."
        if _is_out_of_range(key, kind, value):
            if key in _POSITIVE:
                needed = "a whole number above 0, or an empty value for the default."
            yield Finding("parameter-out-of-range", f"{found}, on which the load fails.", needed, "Correct the value.")
        elif not _is_read_as_written(kind, value):
            found += ", which the backend misreads, or replaces with its default."
            yield warning("parameter-ignored", found, needed, "Correct the value.")


def _is_out_of_range(key: str, kind: _Kind, value: str) -> bool:
    match = _LEADING_NUMBER.match(value)
    if not match:
        return False
    number = float(match[0])
    if kind is _FRACTION and not key.startswith("lora_"):
        return not 0 < number < 1
    if kind in (_FRACTION, _SHARE):
        return not 0 <= number <= 1
    return key in _POSITIVE and number < 1


def _is_read_as_written(kind: _Kind, value: str) -> bool:
    if kind is _SWITCH:
        return value in _SWITCH_WORDS
    if kind in (_FRACTION, _SHARE):
        return bool(_LEADING_NUMBER.fullmatch(value.rstrip()))
    return kind is _TEXT or bool(re.fullmatch(kind.pattern, value.strip(), re.ASCII))


def check_required(where: str, stored: Mapping[str, str], release: Release | None) -> Iterator[Finding]:
    """The parameters without which the C++ backend does not load."""
    filled = {key: value for key, value in stored.items() if value and not VARIABLE.search(value)}
    required = {"gpt_model_type": f"the value {_MODEL_TYPES[0]}"}
    if release and release >= first_on_engines("guided_decoding_guide"):
        required |= dict.fromkeys(_GUIDE_KEYS, "an empty value")
    for key, value in required.items():
        if key not in stored:
            found = f"{where} lacks the parameter {key}."
            yield Finding("parameter-missing", found, f"{key}, or the backend does not load.", f"Add it, with {value}.")
    if filled.get("decoding_mode") == "lookahead" and release and release >= _KNOWN[_LOOKAHEAD_KEYS[0]][1]:
        for key in _LOOKAHEAD_KEYS:
            if key not in filled:
                found = f"decoding_mode in {where} is lookahead, and {key} has no value."
                yield Finding("parameter-missing", found, f"a whole number for {key}.", "Set it.")

    choices: dict[str, tuple[str, ...]] = {"gpt_model_type": _MODEL_TYPES}
    if "guided_decoding_backend" in filled and "xgrammar_tokenizer_info_path" in filled:
        choices["guided_decoding_backend"] = ("xgrammar",)
    for key, allowed in choices.items():
        if key in stored and stored[key] not in allowed and not VARIABLE.search(stored[key]):
            found = f"{key} in {where} is {show(stored[key])}, on which the load fails."
            yield Finding("parameter-invalid", found, f"{' or '.join(allowed[:3])}.", f"Set it to {allowed[0]}.")


def _checked(key: str, value: str) -> str:
    kind, _ = _KNOWN[key]
    if kind is _SWITCH and parse_boolean(value) is not None:
        return str(parse_boolean(value)).lower()
    if not re.fullmatch(kind.pattern, value, re.ASCII):
        raise TritokError(f"{key} in --engine-param is {show(value)}; use {kind.words}.")
    return value


# Those of every release from 1.0 on, since a name that any of them has is no slip.
_ARGUMENTS = """
    model tokenizer tokenizer_mode custom_tokenizer skip_tokenizer_init trust_remote_code dtype revision
    tokenizer_revision model_kwargs load_format checkpoint_format checkpoint_loader backend env_overrides
    tensor_parallel_size pipeline_parallel_size context_parallel_size gpus_per_node cp_config pp_partition
    moe_cluster_parallel_size moe_tensor_parallel_size moe_expert_parallel_size moe_config enable_attention_dp
    attention_dp_config enable_lm_head_tp_in_adp allreduce_strategy orchestrator_type ray_worker_extension_cls
    ray_placement_config ray_worker_nsight_options max_batch_size max_input_len max_seq_len max_beam_width
    max_num_tokens enable_chunked_prefill kv_cache_config kv_connector_config cache_transceiver_config
    scheduler_config batching_type batch_wait_timeout_ms batch_wait_timeout_iters batch_wait_max_tokens_ratio
    disable_overlap_scheduler stream_interval enable_lora lora_config max_lora_rank max_loras max_cpu_loras
    peft_cache_config enable_prompt_adapter max_prompt_adapter_token speculative_config decoding_config
    guided_decoding_backend batched_logits_processor sampler_type sampler_force_async_worker enable_trtllm_sampler
    enable_mixed_sampler disable_flashinfer_sampling normalize_log_probs gather_generation_logits reasoning_parser
    num_postprocess_workers postprocess_tokenizer_dir cuda_graph_config torch_compile_config attn_backend
    sparse_attention_config nvfp4_gemm_config enable_autotuner enable_min_latency force_dynamic_quantization
    use_cute_dsl_blockscaling_mm use_cute_dsl_blockscaling_bmm quant_config calib_config build_config
    enable_build_cache fast_build workspace embedding_parallel_mode extended_runtime_perf_knob_config auto_parallel
    auto_parallel_world_size fail_fast_on_attention_window_too_large mm_encoder_only sleep_config enable_sleep
    enable_tqdm garbage_collection_gen0_threshold enable_iter_perf_stats enable_iter_req_stats print_iter_log
    iter_stats_max_iterations request_stats_max_iterations max_stats_len return_perf_metrics
    perf_metrics_max_requests enable_energy_metrics otlp_traces_endpoint enable_layerwise_nvtx_marker
    layer_wise_benchmarks_config
"""
_CACHE_ARGUMENTS = """
    enable_block_reuse enable_partial_reuse copy_on_partial_reuse max_tokens max_attention_window sink_token_length
    free_gpu_memory_fraction max_gpu_total_bytes host_cache_size onboard_blocks cross_kv_cache_fraction dtype
    secondary_offload_min_priority event_buffer_max_size attention_dp_events_gather_period_ms use_uvm
    tokens_per_block mamba_ssm_cache_dtype
"""
_CACHE_FRACTION = "free_gpu_memory_fraction"
# What `trtllm-serve`'s flags, the C++ backend and vLLM call the same things.
_OTHER_NAMES = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "enable_chunked_context": "enable_chunked_prefill",
    "gpu_memory_utilization": f"{_CACHE_FRACTION}, under kv_cache_config",
    "kv_cache_free_gpu_mem_fraction": f"{_CACHE_FRACTION}, under kv_cache_config",
    _CACHE_FRACTION: f"{_CACHE_FRACTION}, under kv_cache_config",
}
_RANK_FACTORS = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
# High enough that a later release's new argument is seldom taken for a slip.
_LEAST_LIKENESS = 0.88


def sources(model: ModelFolder) -> Iterator[tuple[str, str]]:
    """Where this model's arguments are, and their text."""
    if model.is_ours:
        if model.runs_tensorrt_llm and (text := model.stored().get("llm_args")):
            yield f"llm_args in {model.path}", text
        return
    for path in sorted(model.path.parent.glob("*/model.yaml")):
        with contextlib.suppress(OSError):
            text = decode_text(path.read_bytes(), errors="replace")
            # NVIDIA's own model for LLM has this part. Any other model's YAML is its own affair.
            if "triton_config" in text:
                yield str(path), text


def parse(where: str, text: str) -> dict[Any, Any] | Finding:
    needed = "names and values, as YAML or JSON."
    try:
        return parse_llm_args(text, where)
    except ImportError:
        found = f"{where} was not checked, since this Python has no PyYAML."
        return warning("llm-arguments-unread", found, needed, "Run the check where tritok is installed.")
    except TritokError as error:
        return Finding("llm-argument-invalid", str(error), needed, "Correct it.")


def check_arguments(where: str, arguments: Mapping[Any, Any]) -> Iterator[Finding]:
    yield from _check_names(where, arguments, [*_ARGUMENTS.split(), "triton_config"])
    for name in (*_RANK_FACTORS, "max_batch_size", "max_seq_len", "max_num_tokens", "max_beam_width"):
        if arguments.get(name) is not None and not as_count(arguments[name]):
            yield _out_of_range(where, name, arguments[name], "a whole number above 0.")
    cache = arguments.get("kv_cache_config")
    if isinstance(cache, dict):
        yield from _check_names(f"kv_cache_config of {where}", cache, _CACHE_ARGUMENTS.split())
        if cache.get(_CACHE_FRACTION) is not None and not 0 <= as_number(cache[_CACHE_FRACTION]) <= 1:
            yield _out_of_range(
                where, _CACHE_FRACTION, cache[_CACHE_FRACTION], "a number between 0 and 1, such as 0.8."
            )


def count_ranks(arguments: Mapping[Any, Any]) -> int:
    """Those that need a GPU on this machine. Ray may place them on others."""
    if arguments.get("orchestrator_type") == "ray":
        return 1
    return math.prod(as_count(arguments.get(name)) or 1 for name in _RANK_FACTORS)


def _check_names(where: str, given: Mapping[Any, Any], known: list[str]) -> Iterator[Finding]:
    needed = "only arguments of tensorrt_llm.LLM, which refuses any other."
    for name in map(str, given):
        if name in known:
            continue
        if meant := closest(name, known, _LEAST_LIKENESS) or _OTHER_NAMES.get(name.lower().replace("-", "_")):
            found = f"{where} has {show(name)}, which is no argument of LLM."
            yield Finding("llm-argument-unknown", found, needed, f"Write {meant}.")
        else:
            found = f"{where} has {show(name)}, which tritok does not know."
            yield warning("llm-argument-unknown", found, needed, "Remove it, unless your release has it.")


def _out_of_range(where: str, name: str, value: object, needed: str) -> Finding:
    return Finding("parameter-out-of-range", f"{name} in {where} is {show(value)}.", needed, "Correct the value.")
