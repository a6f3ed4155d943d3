"""What differs from one `model_type` to the next. A family that is not named here works as Llama does."""

from ._double import since

_FIRST = dict.fromkeys(("qwen3_5", "gemma4", "deepseek_v4", "glm_moe_dsa", "kimi_k25", "cohere2", "t5"), "1.3.0rc0")
_FIRST |= dict.fromkeys(("gemma2", "chatglm", "granite", "smollm3", "lfm2"), "99")


def load(family, arguments):
    """Raises as LLM does once the weights are there."""
    if not since(_FIRST.get(family, "0")):
        raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {family}")
    reuses = (arguments.kv_cache_config or {}).get("enable_block_reuse", True)
    if family in ("qwen3_next", "nemotron_h"):
        assert not reuses, "mamba hybrid cache requires block reuse to be disabled in KV cache config"
    if family == "gemma3":
        assert arguments.attn_backend == "FLASHINFER", "Only FlashInfer backend supports custom attention mask"
        assert not reuses and not arguments.enable_chunked_prefill


def adapter_breaks_forward(family):
    """Qwen's MLP has no layer index. Before 1.2, the adapter never reached it."""
    is_mended = family == "qwen3" and since("1.3.0rc13")
    return family in ("qwen2", "qwen3") and since("1.2.0rc7") and not is_mended
