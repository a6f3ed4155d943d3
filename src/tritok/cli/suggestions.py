"""What a flag that a command does not have may have been meant as."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tritok.errors import closest


def _in_llm_args(setting: str) -> str:
    return f"--llm-args '{setting}'"


# vLLM's flags, and what takes their place.
_FROM_VLLM = {
    "--model": "MODEL, without a flag",
    "--port": "--openai-port",
    "--max-model-len": "--max-sequence-tokens",
    "--tensor-parallel-size": _in_llm_args("tensor_parallel_size: N"),
    "-tp": _in_llm_args("tensor_parallel_size: N"),
    "--pipeline-parallel-size": _in_llm_args("pipeline_parallel_size: N"),
    "-pp": _in_llm_args("pipeline_parallel_size: N"),
    "--gpu-memory-utilization": _in_llm_args("kv_cache_config: {free_gpu_memory_fraction: F}")
    + ", or on an engine --engine-param kv_cache_free_gpu_mem_fraction=F. F is a share of the memory left free",
    "--max-num-seqs": _in_llm_args("max_batch_size: N"),
    "--max-num-batched-tokens": _in_llm_args("max_num_tokens: N"),
    "--kv-cache-dtype": _in_llm_args("kv_cache_config: {dtype: fp8}"),
    "--enable-prefix-caching": _in_llm_args("kv_cache_config: {enable_block_reuse: true}"),
    "--enable-chunked-prefill": _in_llm_args("enable_chunked_prefill: true"),
    "--enforce-eager": _in_llm_args("cuda_graph_config: null"),
    "--speculative-config": _in_llm_args("speculative_config: {...}"),
    "--quantization": "no flag: serve a checkpoint that is quantised already",
    "--enable-auto-tool-choice": "no flag: tool calls are read by default",
    "--tool-call-parser": "no flag: the format is found from the template. --tool-parser overrides that",
    "--enable-lora": "--lora NAME=DIR",
    "--lora-modules": "--lora NAME=DIR",
    "--override-generation-config": "--request-defaults",
    "--default-chat-template-kwargs": "--request-defaults, with chat_template_kwargs in it",
    "--limit-mm-per-prompt": "--max-media-items",
    "--allowed-media-domains": "--allowed-media-hosts",
    "--disable-log-requests": "--access-log off",
    "--disable-uvicorn-access-log": "--access-log off",
}


def suggestion(unknown: Sequence[str], flags: Collection[str]) -> str:
    """A sentence for each unknown flag that has one. `flags` are the command's own."""
    sentences = []
    for argument in unknown:
        given = argument.partition("=")[0]
        if not given.startswith("-"):
            continue
        usual = given.replace("_", "-").lower()
        # Only the commands that take a deployment's settings have anything of vLLM's.
        if usual in _FROM_VLLM and "--backend" in flags:
            sentences.append(f"{given} is vLLM's. Here, use {_FROM_VLLM[usual]}.")
            continue
        completions = (flag for flag in flags if flag.startswith(usual) and len(usual) > 4)
        if meant := closest(f"--{usual.lstrip('-')}", flags) or next(completions, ""):
            sentences.append(f"For {given}, did you mean {meant}?")
    return " ".join(sentences)
