"""NVIDIA's side, written from its published tensors and not from tritok's contract: configs, engines, runtimes."""

import json
import os
import shutil
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

VERSIONS = (
    *("0.12.0", "0.13.0", "0.14.0", "0.15.0", "0.16.0", "0.17.0.post1", "0.18.2", "0.19.0"),
    *("0.20.0", "0.21.0", "1.0.0", "1.1.0", "1.2.1"),
)
# Mistral's 32000 ids, padded.
VOCAB_SIZE = 32064

# Names | type | dims | flags: Optional, Reshaped to a scalar, raGged | first and last release.
ENGINE_INPUTS = """
input_ids | INT32 | -1 | G | 0.12 0.14
input_ids | INT32 | -1 | OG | 0.15
input_lengths request_output_len | INT32 | 1 | R
end_id pad_id beam_width runtime_top_k prompt_vocab_size | INT32 | 1 | OR
runtime_top_p_reset_ids decoder_input_lengths | INT32 | 1 | OR
temperature runtime_top_p len_penalty repetition_penalty presence_penalty frequency_penalty | FP32 | 1 | OR
draft_acceptance_threshold runtime_top_p_min runtime_top_p_decay beam_search_diversity_rate | FP32 | 1 | OR
stop streaming return_log_probs return_context_logits return_generation_logits early_stopping | BOOL | 1 | OR
min_length | INT32 | 1 | OR | 0.12 0.19
random_seed | UINT64 | 1 | OR | 0.12 0.19
min_tokens | INT32 | 1 | OR | 0.20
seed | UINT64 | 1 | OR | 0.20
stop_words_list bad_words_list | INT32 | 2,-1 | OG
embedding_bias | FP32 | -1 | OG
prompt_embedding_table lora_weights | FP16 | -1,-1 | OG
draft_input_ids decoder_input_ids | INT32 | -1 | OG
lora_config | INT32 | -1,3 | OG
draft_logits | FP32 | -1,-1 | OG
lora_task_id | UINT64 | 1 | OR
prompt_table_extra_ids | UINT64 | -1 | OG | 0.13
num_return_sequences | INT32 | 1 | OR | 0.14
exclude_input_in_output | BOOL | 1 | OR | 0.14
context_phase_params | UINT8 | -1 | OG | 0.14
encoder_input_features | FP16 | -1,-1 | OG | 0.15
encoder_output_lengths | INT32 | 1 | OR | 0.15
cross_attention_mask | BOOL | -1,-1 | OG | 0.15
return_kv_cache_reuse_stats | BOOL | 1 | OR | 0.16 0.18
skip_cross_attn_blocks | BOOL | 1 | OG | 0.16
retention_token_range_starts retention_token_range_ends | INT32 | -1 | OG | 0.17
retention_token_range_priorities retention_token_range_durations_ms | INT32 | -1 | OG | 0.17
retention_decode_priority retention_decode_duration_ms | INT32 | 1 | OG | 0.17
return_perf_metrics | BOOL | 1 | OR | 0.19
mrope_rotary_cos_sin | FP32 | -1 | O | 0.19
mrope_position_deltas | INT64 | 1 | O | 0.19
guided_decoding_guide_type guided_decoding_guide | STRING | 1 | OG | 0.19
lookahead_window_size lookahead_ngram_size lookahead_verification_set_size | INT32 | 1 | OG | 0.19
return_num_input_tokens return_num_output_tokens | BOOL | 1 | OR | 1.0
"""
_SHARED_OUTPUTS = """
cum_log_probs | FP32 | -1 |
output_log_probs context_logits | FP32 | -1,-1 |
generation_logits | FP32 | -1,-1,-1 |
batch_index | INT32 | 1 |
sequence_index | INT32 | 1 | | 0.14
kv_cache_alloc_new_blocks kv_cache_reused_blocks kv_cache_alloc_total_blocks | INT32 | 1 | | 0.16
arrival_time_ns first_scheduled_time_ns first_token_time_ns last_token_time_ns | INT64 | 1 | | 0.19
acceptance_rate | FP32 | 1 | | 0.19
total_accepted_draft_tokens total_draft_tokens | INT32 | 1 | | 0.19
num_input_tokens num_output_tokens | INT32 | 1 | | 1.0
"""
ENGINE_OUTPUTS = f"""
output_ids | INT32 | -1,-1 |
sequence_length | INT32 | -1 |
context_phase_params | UINT8 | -1 | | 0.14
{_SHARED_OUTPUTS}"""
ENSEMBLE_INPUTS = """
text_input | STRING | 1 |
max_tokens | INT32 | 1 |
decoder_text_input | STRING | 1 | O
bad_words stop_words embedding_bias_words | STRING | -1 | O
embedding_bias_weights | FP32 | -1 | O
end_id pad_id top_k beam_width prompt_vocab_size | INT32 | 1 | O
top_p temperature length_penalty repetition_penalty presence_penalty frequency_penalty | FP32 | 1 | O
min_length | INT32 | 1 | O | 0.12 0.19
random_seed | UINT64 | 1 | O | 0.12 0.19
min_tokens | INT32 | 1 | O | 0.20
seed | UINT64 | 1 | O | 0.20
stream return_log_probs return_context_logits return_generation_logits | BOOL | 1 | O
prompt_embedding_table | FP16 | -1,-1 | O
image_input | FP16 | 3,224,224 | O | 0.12 0.12
prompt_table_extra_id | UINT64 | 1 | O | 0.13
num_return_sequences | INT32 | 1 | O | 0.14
lora_task_id | UINT64 | 1 | O | 0.15
lora_weights | FP16 | -1,-1 | OG | 0.15
lora_config | INT32 | -1,3 | OG | 0.15
exclude_input_in_output | BOOL | 1 | O | 0.16
return_kv_cache_reuse_stats | BOOL | 1 | O | 0.16 0.18
return_perf_metrics | BOOL | 1 | O | 0.19
guided_decoding_guide_type guided_decoding_guide | STRING | 1 | OG | 0.19
return_num_input_tokens return_num_output_tokens | BOOL | 1 | O | 1.0
"""
ENSEMBLE_OUTPUTS = f"text_output | STRING | -1 |\n{_SHARED_OUTPUTS}"

# The ensemble's input -> preprocessing's; then the engine's input -> preprocessing's output.
_TO_PREPROCESSING = {
    "text_input": "QUERY",
    "decoder_text_input": "DECODER_QUERY",
    "max_tokens": "REQUEST_OUTPUT_LEN",
    "bad_words": "BAD_WORDS_DICT",
    "stop_words": "STOP_WORDS_DICT",
    "image_input": "IMAGE",
    **{name: name.upper() for name in ("embedding_bias_words", "embedding_bias_weights", "end_id", "pad_id")},
    "prompt_table_extra_id": "PROMPT_TABLE_EXTRA_ID",
}
_FROM_PREPROCESSING = {
    "input_ids": "INPUT_ID",
    "input_lengths": "REQUEST_INPUT_LEN",
    "decoder_input_ids": "DECODER_INPUT_ID",
    "decoder_input_lengths": "REQUEST_DECODER_INPUT_LEN",
    "request_output_len": "REQUEST_OUTPUT_LEN",
    "stop_words_list": "STOP_WORDS_IDS",
    "bad_words_list": "BAD_WORDS_IDS",
    "embedding_bias": "EMBEDDING_BIAS",
    "end_id": "OUT_END_ID",
    "pad_id": "OUT_PAD_ID",
    "prompt_table_extra_ids": "OUT_PROMPT_TABLE_EXTRA_IDS",
}
_TO_ENGINE = {
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
    "length_penalty": "len_penalty",
    "stream": "streaming",
}


def read_config(repository, model):
    return text_format.Parse((repository / model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def parameters_of(config):
    return {key: value.string_value for key, value in config.parameters.items()}


def release(version):
    return tuple(map(int, version.split(".")[:2]))


def tensors(table, version):
    """Name -> (type, dims, flags)."""
    found = {}
    for line in filter(None, table.splitlines()):
        names, kind, dims, flags, *span = (part.strip() for part in line.split("|"))
        first, last, *_ = [*(span[0].split() if span else ["0.0"]), "9.9"]
        if release(first) <= release(version) <= release(last):
            found |= dict.fromkeys(names.split(), (kind, [int(n) for n in dims.split(",")], set(flags)))
    return found


def _declare(side, declared):
    extras = {"O": "optional: true", "R": "reshape: { shape: [ ] }", "G": "allow_ragged_batch: true"}
    entries = (
        f'  {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} {" ".join(extras[flag] for flag in sorted(flags))} }}'
        for name, (kind, dims, flags) in declared.items()
    )
    return f"{side} [\n" + ",\n".join(entries) + "\n]\n"


def parameters_text(parameters):
    return "".join(f'parameters: {{ key: "{k}" value: {{ string_value: "{v}" }} }}\n' for k, v in parameters.items())


def engine_config(version, parameters, backend="python", decoupled=True, batch=8):
    return (
        f'name: "tensorrt_llm"\nbackend: "{backend}"\nmax_batch_size: {batch}\n'
        f"model_transaction_policy {{ decoupled: {decoupled} }}\n"
        + _declare("input", tensors(ENGINE_INPUTS, version))
        + _declare("output", tensors(ENGINE_OUTPUTS, version))
        + "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        + parameters_text(parameters)
    )


def ensemble_config(version, batch=8):
    """NVIDIA's text ensemble."""
    inputs, outputs = tensors(ENSEMBLE_INPUTS, version), tensors(ENSEMBLE_OUTPUTS, version)
    asked = {inner: outer for outer, inner in _TO_PREPROCESSING.items() if outer in inputs}
    fed = {name: made for name, made in _FROM_PREPROCESSING.items() if name in tensors(ENGINE_INPUTS, version)}
    if release(version) == (0, 12):
        asked["PROMPT_EMBEDDING_TABLE"] = "prompt_embedding_table"
        fed["prompt_embedding_table"] = "OUT_PROMPT_EMBEDDING_TABLE"
    direct = {_TO_ENGINE.get(name, name): name for name in inputs if name not in asked.values()}
    others = [name for name in outputs if name != "text_output"]
    relayed = others if release(version) <= (0, 13) else []
    decoded = {"output_ids": "TOKENS_BATCH", "sequence_length": "SEQUENCE_LENGTH"} | {n: n.upper() for n in relayed}
    steps = {
        "preprocessing": (asked, {made: f"_{made}" for made in fed.values()}),
        "tensorrt_llm": (
            direct | {name: f"_{made}" for name, made in fed.items()},
            {name: name for name in others} | {name: f"_{inner}" for name, inner in decoded.items()},
        ),
        "postprocessing": (
            {inner: f"_{inner}" for inner in decoded.values()},
            {"OUTPUT": "text_output"} | {f"OUT_{name.upper()}": name for name in relayed},
        ),
    }
    text = f'name: "ensemble"\nplatform: "ensemble"\nmax_batch_size: {batch}\n'
    text += _declare("input", inputs) + _declare("output", outputs) + "ensemble_scheduling {\n"
    for model, maps in steps.items():
        text += f'step {{\n  model_name: "{model}"\n  model_version: -1\n'
        for side, pairs in zip(("input", "output"), maps, strict=True):
            text += "".join(f'  {side}_map {{ key: "{key}" value: "{value}" }}\n' for key, value in pairs.items())
        text += "}\n"
    return text + "}\n"


def make_engine(path, version="1.2.1", ranks=1, model=(), plugins=(), header=b"plan", **build):
    """A folder as `trtllm-build` leaves it, with a few bytes for each plan."""
    config = {
        "version": version,
        "pretrained_config": {
            "architecture": "LlamaForCausalLM",
            "dtype": "float16",
            "logits_dtype": "float32",
            "vocab_size": VOCAB_SIZE,
            "mapping": {"world_size": ranks, "tp_size": ranks},
            **dict(model),
        },
        "build_config": {
            "max_input_len": 16,
            "max_seq_len": 64,
            "max_num_tokens": 32,
            "max_batch_size": 8,
            "max_beam_width": 3,
            "plugin_config": {
                "gpt_attention_plugin": "auto",
                "remove_input_padding": True,
                "paged_kv_cache": True,
                "context_fmha": True,
                "use_paged_context_fmha": True,
                **dict(plugins),
            },
            **build,
        },
    }
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    for rank in range(ranks):
        (path / f"rank{rank}.engine").write_bytes(header)
    return path


def write_model(repository, name, config):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    (repository / name / "config.pbtxt").write_text(config)


def put_stand_in(repository, version, parameters=None):
    """Replaces the engine model's tensors and code. Unless others are given, the parameters that tritok wrote stay."""
    options = {}
    if parameters is None:
        written = read_config(repository, "tensorrt_llm")
        parameters = parameters_of(written)
        options = {"decoupled": written.model_transaction_policy.decoupled, "batch": written.max_batch_size}
    write_model(repository, "tensorrt_llm", engine_config(version, parameters, **options))
    shutil.copy(Path(__file__).with_name("strict_engine.py"), repository / "tensorrt_llm/1/model.py")


def install(path, **distributions):
    """An environment in which packages seem installed at these versions."""
    for name, version in distributions.items():
        (path / f"{name}-{version}.dist-info").mkdir(parents=True)
        (path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {**os.environ, "PYTHONPATH": str(path)}


def program(path, name, text):
    """An environment with this program first on PATH."""
    path.mkdir(exist_ok=True)
    (path / name).write_text(text)
    (path / name).chmod(0o755)
    return {**os.environ, "PATH": f"{path}{os.pathsep}{os.environ['PATH']}"}
