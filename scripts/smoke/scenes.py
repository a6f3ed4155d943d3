"""The servers to start for each backend, and what to check on each."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smoke import checks
from smoke.server import Server
from tritok.contract.abilities import ONE_SAMPLER
from tritok.contract.releases import Version

Check = Callable[[Server], checks.Outcome]

_EVERYWHERE: list[Check] = [
    checks.a_chat_turn_ends,
    checks.the_length_limit_holds,
    checks.a_stream_equals_the_whole,
    checks.a_stop_string_stops,
    checks.only_a_seed_repeats,
    checks.each_penalty_acts,
    checks.a_bad_word_is_avoided,
    checks.greedy_log_probs_are_not_zero,
    checks.each_sampled_token_has_one_log_prob_streamed_or_not,
    checks.a_dropped_stream_harms_nobody,
]
_GUIDES: list[Check] = [checks.a_guide_holds, checks.no_guide_harms_a_running_request]
_LOWERED: list[Check] = [checks.a_lowered_window_is_shown_and_a_reply_that_fills_it_says_length]


@dataclass(frozen=True)
class Scene:
    name: str
    # Of `tritok serve`.
    arguments: list[str]
    checks: list[Check]
    long_reply_tokens: int = 1500
    # Of a `trtllm-serve` to start beside it.
    engine_arguments: Sequence[str] = ()
    # Words with which `serve` must refuse to start.
    refusal: str = ""


def for_transformers(model: str, scratch: Path) -> list[Scene]:
    arguments = [model, "--backend=transformers", f"--lora={_write_adapter(model, scratch)}"]
    own = [checks.penalties_leave_the_prompt_out, checks.an_adapter_changes_only_its_own_reply]
    return [Scene("transformers", arguments, [*_EVERYWHERE, *_GUIDES, *own], long_reply_tokens=40)]


def for_engine(model: str, folder: Path, has_guides: bool) -> list[Scene]:
    arguments = [model, f"--engine={folder}"]
    main = [*_EVERYWHERE, checks.the_engines_load_is_published, checks.beams_run_and_not_with_a_guide]
    if has_guides:
        main += _GUIDES
    small_cache = f"--engine-param=max_tokens_in_paged_kv_cache={checks.SMALL_CACHE_TOKENS}"
    return [
        Scene("tensorrtllm", arguments, main),
        Scene("tensorrtllm, small cache", [*arguments, small_cache], _LOWERED),
    ]


def for_llm(model: str, vision_model: str, gpus: int, version: Version, scratch: Path) -> list[Scene]:
    def arguments(served: str = model, **llm_args: Any) -> list[str]:
        llm_args |= {"tensor_parallel_size": gpus, "max_seq_len": 2048}
        return [served, "--backend=llmapi", f"--llm-args={json.dumps(llm_args)}"]

    main = [*_EVERYWHERE, *_GUIDES, checks.the_engines_load_is_published, checks.the_workers_may_use_several_cores]
    if version.release >= (1, 2):
        main.append(checks.penalties_leave_the_prompt_out)
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "max_matching_ngram_size": 2}
    scenes = [
        Scene("llmapi", arguments(), main),
        # The model's whole window, and tritok's own size for the sampler.
        Scene("llmapi, default settings", [model], [checks.a_chat_turn_ends, checks.greedy_log_probs_are_not_zero]),
        Scene("llmapi, beams", arguments(max_beam_width=2), [checks.beams_run_and_not_with_a_guide]),
        Scene("llmapi, small cache", arguments(kv_cache_config={"max_tokens": checks.SMALL_CACHE_TOKENS}), _LOWERED),
        Scene(
            "llmapi, speculation",
            arguments(speculative_config=drafts, disable_overlap_scheduler=True),
            [checks.a_chat_turn_ends],
        ),
        Scene("llmapi, a dead worker", arguments(), [checks.a_dead_worker_ends_the_streams_and_the_server]),
        with_adapter("llmapi, an adapter", model, version, scratch),
    ]
    if vision_model:
        scenes.append(Scene("llmapi, images", arguments(vision_model), [checks.text_runs_beside_an_image]))
    return scenes


def with_adapter(name: str, model: str, version: Version, scratch: Path) -> Scene:
    """On a release that would not apply an adapter to this family, the scene is the refusal."""
    from tritok.check.files.family import check_adapters
    from tritok.checkpoint.adapters import read_adapters
    from tritok.checkpoint.files import Folder, locate

    adapter = _write_adapter(model, scratch)
    arguments = [model, "--backend=llmapi", "--max-sequence-tokens=2048", f"--lora={adapter}"]
    if any(check_adapters(Folder(locate(model)), read_adapters([adapter]).values(), version)):
        return Scene(name, arguments, [], refusal="is not known to apply")
    return Scene(name, arguments, [checks.an_adapter_changes_only_its_own_reply])


def for_remote(model: str, gpus: int, version: Version, scratch: Path) -> list[Scene]:
    options = scratch / "trtllm-serve.yaml"
    options.write_text(json.dumps({"guided_decoding_backend": "xgrammar", "enable_iter_perf_stats": True}))
    engine = [model, f"--tp_size={gpus}", "--max_seq_len=2048", f"--extra_llm_api_options={options}"]
    main = [checks.a_chat_turn_ends, checks.the_length_limit_holds, checks.a_stream_equals_the_whole]
    main += [checks.a_stop_string_stops, checks.a_dropped_stream_harms_nobody]
    if version.stage >= ONE_SAMPLER:
        main = [check for check in _EVERYWHERE if check is not checks.a_bad_word_is_avoided]
    main += [*_GUIDES, checks.the_engines_load_is_published, checks.a_dead_engine_ends_the_streams_and_not_the_server]
    return [Scene("remote", [model, "--backend=remote"], main, engine_arguments=engine)]


def _write_adapter(model: str, scratch: Path) -> str:
    """Writes random weights for attention and the MLP as PEFT would, for a model that is laid out as Llama is."""
    import numpy as np
    from safetensors.numpy import save_file

    from tritok.checkpoint.files import locate

    config = json.loads((locate(model) / "config.json").read_text())
    width, rank = config["hidden_size"], 8
    head_width = config.get("head_dim") or width // config["num_attention_heads"]
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    heights = {"self_attn.q_proj": config["num_attention_heads"] * head_width}
    heights |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), heads * head_width)
    heights |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), config["intermediate_size"])
    draw, weights = np.random.default_rng(0), {}
    for layer in range(config["num_hidden_layers"]):
        for module, height in heights.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            weights[f"{name}.lora_A.weight"] = draw.normal(0, 0.2, (rank, width)).astype(np.float16)
            weights[f"{name}.lora_B.weight"] = draw.normal(0, 0.2, (height, rank)).astype(np.float16)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    save_file(weights, folder / "adapter_model.safetensors")
    targets = [module.partition(".")[2] for module in heights]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return f"{checks.ADAPTER}={folder}"
