"""Gives known errors of the TensorRT-LLM runtime their cause and fix. Standard library only."""

from __future__ import annotations

import re

_REBUILD = "Run `tritok check --engine DIR`, and build the engine in the image that serves it (scripts/build_engine)."
_KNOWN = (
    (
        r"expected \d+ dims, provided \d+ dims",
        "The engine and the backend come from different TensorRT-LLM releases, or the engine was built without "
        f"remove_input_padding. No change to the request cures this. {_REBUILD}",
    ),
    (
        r"Version tag does not match|plan file is not compatible with this version of TensorRT",
        f"The engine was built with another TensorRT. {_REBUILD}",
    ),
    (
        r"Failed to deserialize cuda engine",
        f"The engine file is damaged, or was built with another TensorRT or for another GPU. {_REBUILD}",
    ),
    (
        r"key 'builder_config' not found",
        f"The folder's config.json is no engine's, or the runtime is older than the engine. {_REBUILD}",
    ),
    (r"Missing kv_cache_type field", f"The engine is older than the runtime. {_REBUILD}"),
    (r"expected type \S+, provided type", f"The engine and the runtime disagree on a type. {_REBUILD}"),
    (
        r"Assertion failed: d == a \+ length",
        f"The engine and TensorRT-LLM's plugins come from different builds. {_REBUILD}",
    ),
    (
        r"unable to find backend library for backend 'tensorrtllm'",
        "This Triton has no tensorrtllm backend. Serve in NVIDIA's image whose tag ends in -trtllm-python-py3.",
    ),
    (
        r"CUDA out of memory|OutOfMemoryError|CUDA runtime error.*out of memory",
        "The GPU's memory is full. Lower the KV cache's share of it (--engine-param kv_cache_free_gpu_mem_fraction, or "
        "kv_cache_config.free_gpu_memory_fraction in --llm-args), or serve on more GPUs.",
    ),
    (
        # Triton itself says that the driver is insufficient on any machine without a GPU.
        r"CUDA runtime error in .*: CUDA driver version is insufficient|NVIDIA driver on your system is too old"
        r"|forward compatibility was attempted on non supported HW",
        "The host's NVIDIA driver is too old for this image. Upgrade the driver, or serve in an older image.",
    ),
    (
        r"exceeds maximum input length",
        "The prompt is longer than the engine takes. Shorten it, or set --max-input-tokens to that limit.",
    ),
    (
        r"Streaming is only supported if model is deployed using decoupled mode",
        "The tensorrt_llm model is not decoupled. Write the repository again without --no-streaming.",
    ),
)


def explain(message: str) -> str:
    """The cause and the fix of a runtime's error, or "" if it is not a known one."""
    return next((advice for pattern, advice in _KNOWN if re.search(pattern, message)), "")
