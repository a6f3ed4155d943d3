"""The families of models that TensorRT-LLM's PyTorch backend loads and adapts, release by release.

A family is known by the `model_type` of its config.json. One that has no row may be newer than this table, so it is
tried. Standard library only.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tritok.contract.abilities import NEVER, Stage

# The newest release that the table was written from. A later one may have any family.
NEWEST_KNOWN = (1, 4)


@dataclass(frozen=True)
class LlmFamily:
    # The first release that loads it.
    loads: Stage = (1, 0)
    # The first release that applies an adapter's attention weights, and its MLP weights. An earlier one ignores them,
    # or ends its loop at the first request.
    adapts_attention: Stage = NEVER
    adapts_mlp: Stage = NEVER
    # Arguments of LLM without which it fails, once the weights have loaded.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # Its media processor starts every prompt with BOS, even one that has it.
    processor_adds_bos: bool = False


_NO_BLOCK_REUSE = {"kv_cache_config": {"enable_block_reuse": False}}
_QWEN3_ADAPTERS = (1, 3, 13)

_ROWS = {
    "llama gemma3_text nemotron-nas": LlmFamily(adapts_attention=(1, 0), adapts_mlp=(1, 0)),
    "mistral": LlmFamily(adapts_attention=(1, 0)),
    "qwen3 qwen3_moe": LlmFamily(adapts_attention=_QWEN3_ADAPTERS, adapts_mlp=_QWEN3_ADAPTERS),
    "gemma3": LlmFamily(
        arguments={"attn_backend": "FLASHINFER", "enable_chunked_prefill": False, **_NO_BLOCK_REUSE},
        processor_adds_bos=True,
    ),
    "nemotron_h": LlmFamily(arguments=_NO_BLOCK_REUSE),
    "qwen3_next": LlmFamily((1, 2), arguments=_NO_BLOCK_REUSE),
    "gpt_oss": LlmFamily((1, 1)),
    "deepseek_v32 glm4_moe qwen3_vl qwen3_vl_moe": LlmFamily((1, 2)),
    "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text gemma4 gemma4_text gemma4_unified": LlmFamily((1, 3)),
    "deepseek_v4 glm_moe_dsa kimi_k25 kimi_k3 minimax_m2 cohere2 t5 bart mbart whisper": LlmFamily((1, 3)),
    "chatglm gemma gemma2 gpt2 granite granitemoehybrid lfm2 qwen smollm3": LlmFamily(NEVER),
    "emu3 ernie4_5_vl_moe fuyu idefics3 paligemma qwen2_audio smolvlm": LlmFamily(NEVER),
}
_BY_TYPE = {name: row for names, row in _ROWS.items() for name in names.split()}


def llm_family(config: Mapping[str, Any]) -> LlmFamily:
    """The row for a checkpoint's config.json."""
    return _BY_TYPE.get(str(config.get("model_type")), LlmFamily())


def families_with_adapters(stage: Stage) -> list[str]:
    return [name for name, row in _BY_TYPE.items() if stage >= row.adapts_attention]
