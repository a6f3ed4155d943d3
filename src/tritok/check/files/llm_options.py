"""What can be wrong in the arguments for `tensorrt_llm.LLM`, in our config or in NVIDIA's `model.yaml`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tritok.check.findings import Finding, warning
from tritok.contract.llm_args import as_count, as_number, parse_llm_args
from tritok.errors import TritokError, closest, show
from tritok.repository.read import ModelFolder
from tritok.support.parsing import decode_text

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
_FRACTION = "free_gpu_memory_fraction"
# What `trtllm-serve`'s flags, the C++ backend and vLLM call the same things.
_OTHER_NAMES = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "enable_chunked_context": "enable_chunked_prefill",
    "gpu_memory_utilization": f"{_FRACTION}, under kv_cache_config",
    "kv_cache_free_gpu_mem_fraction": f"{_FRACTION}, under kv_cache_config",
    _FRACTION: f"{_FRACTION}, under kv_cache_config",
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
        if cache.get(_FRACTION) is not None and not 0 <= as_number(cache[_FRACTION]) <= 1:
            yield _out_of_range(where, _FRACTION, cache[_FRACTION], "a number between 0 and 1, such as 0.8.")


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
