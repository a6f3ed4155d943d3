"""Every tensor of every model, declared once. Each `config.pbtxt` is written from here. Standard library only."""

from dataclasses import dataclass, replace

from tritok.contract import fields
from tritok.contract.abilities import first_on_engines
from tritok.contract.backends import Release

PREPROCESSING, POSTPROCESSING, ENGINE = "preprocessing", "postprocessing", "tensorrt_llm"
ENSEMBLE, ENSEMBLE_UNARY = "ensemble", "ensemble_unary"
MODELS = (PREPROCESSING, POSTPROCESSING, ENGINE, ENSEMBLE, ENSEMBLE_UNARY)
# Above the limit on rows, so that the refusal is ours; and no lower than that of any ensemble we drop into.
MAX_BATCH_SIZE = 8192

ONE, MANY, MATRIX, WORDS = (1,), (-1,), (-1, -1), (2, -1)


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    # Without the batch axis.
    dims: tuple[int, ...] = ONE
    required: bool = False
    # Triton reshapes it to a scalar before the model sees it.
    scalar: bool = False
    ragged: bool = False
    # The first and last TensorRT-LLM release that has it.
    since: Release = (0, 0)
    until: Release = (99, 0)


def _each(kind: str, names: str, dims: tuple[int, ...] = ONE, since: Release = (0, 0)) -> list[Tensor]:
    return [Tensor(name, kind, dims, since=since) for name in names.split()]


def _scalars(kind: str, names: str, since: Release = (0, 0), until: Release = (99, 0)) -> list[Tensor]:
    return [Tensor(name, kind, scalar=True, since=since, until=until) for name in names.split()]


def _ragged(name: str, kind: str, dims: tuple[int, ...], since: Release = (0, 0)) -> Tensor:
    return Tensor(name, kind, dims, ragged=True, since=since)


# --- tensorrt_llm: the part of NVIDIA's contract that an ensemble reaches.

ENGINE_INPUTS = (
    Tensor("input_ids", "INT32", MANY, required=True, ragged=True),
    Tensor("input_lengths", "INT32", required=True, scalar=True),
    Tensor("request_output_len", "INT32", required=True, scalar=True),
    *_scalars("INT32", "end_id pad_id beam_width runtime_top_k prompt_vocab_size decoder_input_lengths"),
    *_scalars("FP32", "temperature runtime_top_p len_penalty repetition_penalty presence_penalty frequency_penalty"),
    *_scalars("BOOL", "streaming stop return_log_probs return_context_logits return_generation_logits"),
    *_scalars("UINT64", "lora_task_id"),
    _ragged("stop_words_list", "INT32", WORDS),
    _ragged("bad_words_list", "INT32", WORDS),
    _ragged("embedding_bias", "FP32", MANY),
    _ragged("decoder_input_ids", "INT32", MANY),
    _ragged("prompt_embedding_table", "FP16", MATRIX),
    _ragged("lora_weights", "FP16", MATRIX),
    _ragged("lora_config", "INT32", (-1, 3)),
    _ragged("prompt_table_extra_ids", "UINT64", MANY, since=first_on_engines("prompt_table_extra_ids")),
    *_scalars("INT32", "num_return_sequences", since=first_on_engines("num_return_sequences")),
    *_scalars("BOOL", "exclude_input_in_output", since=(0, 14)),
    *_scalars("BOOL", "return_kv_cache_reuse_stats", since=(0, 16), until=(0, 18)),
    *_scalars("BOOL", "return_perf_metrics", since=first_on_engines("return_perf_metrics")),
    _ragged("guided_decoding_guide_type", "STRING", ONE, since=first_on_engines("guided_decoding_guide_type")),
    _ragged("guided_decoding_guide", "STRING", ONE, since=first_on_engines("guided_decoding_guide")),
    *_scalars("UINT64", "random_seed", until=(0, 19)),
    *_scalars("INT32", "min_length", until=(0, 19)),
    *_scalars("UINT64", "seed", since=(0, 20)),
    *_scalars("INT32", "min_tokens", since=(0, 20)),
)
# Newest name -> the name before 0.20.
OLD_NAMES = {row.engine_name: row.alias for row in fields.OPTIONS if row.alias}
# The request's options for which NVIDIA has no tensor.
EXTRA_OPTIONS = tuple(row for row in fields.OPTIONS if row.engine_name not in {t.name for t in ENGINE_INPUTS})
# tritok's own backends take every name above, and media.
MEDIA = _ragged("multimodal_data", "UINT8", MANY)
# How many of the likeliest tokens to give for each place, and whether to score the prompt's tokens too.
TOP_COUNT = Tensor("num_top_log_probs", "INT32", scalar=True)
SCORE_PROMPT = Tensor("return_prompt_log_probs", "BOOL", scalar=True)
PYTHON_ENGINE_INPUTS = (
    *ENGINE_INPUTS,
    MEDIA,
    TOP_COUNT,
    SCORE_PROMPT,
    *(Tensor(row.engine_name, row.type, scalar=True) for row in EXTRA_OPTIONS),
)

# What `ensemble` passes on from the engine unchanged.
RELAYED_OUTPUTS = (
    Tensor("cum_log_probs", "FP32", MANY),
    Tensor("output_log_probs", "FP32", MATRIX),
    Tensor("context_logits", "FP32", MATRIX),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
    *_each("INT32", "kv_cache_alloc_new_blocks kv_cache_reused_blocks kv_cache_alloc_total_blocks", since=(0, 16)),
    *_each(
        "INT64",
        "arrival_time_ns first_scheduled_time_ns first_token_time_ns last_token_time_ns",
        since=(0, 19),
    ),
    *_each("FP32", "acceptance_rate", since=(0, 19)),
    *_each("INT32", "total_accepted_draft_tokens total_draft_tokens", since=(0, 19)),
)
INDEX_OUTPUTS = (Tensor("batch_index", "INT32"), Tensor("sequence_index", "INT32", since=(0, 14)))
ENGINE_OUTPUTS = (
    Tensor("output_ids", "INT32", MATRIX),
    Tensor("sequence_length", "INT32", MANY),
    *RELAYED_OUTPUTS,
    *INDEX_OUTPUTS,
)
# tritok's own backends also say, for each beam, if the engine ran out of room before `request_output_len`.
CUT_SHORT = Tensor("cut_short", "BOOL", MANY)
CACHED_TOKENS = Tensor("cached_tokens", "INT32")
# A row for each new token, and for each of the prompt's but its first. An id of -1 is padding.
SCORE_OUTPUTS = (
    *_each("INT32", "top_log_prob_ids prompt_top_log_prob_ids", MATRIX),
    *_each("FP32", "top_log_probs prompt_top_log_probs", MATRIX),
    Tensor("prompt_log_probs", "FP32", MANY),
)
PYTHON_ENGINE_OUTPUTS = (*ENGINE_OUTPUTS, CUT_SHORT, CACHED_TOKENS, *SCORE_OUTPUTS)

# The whole of NVIDIA's C++ backend: the above, and what only its direct clients and NVIDIA's own models send.
NATIVE_INPUTS = (
    *ENGINE_INPUTS,
    _ragged("draft_input_ids", "INT32", MANY),
    _ragged("draft_logits", "FP32", MATRIX),
    *_scalars("FP32", "draft_acceptance_threshold runtime_top_p_min runtime_top_p_decay beam_search_diversity_rate"),
    *_scalars("INT32", "runtime_top_p_reset_ids"),
    *_scalars("BOOL", "early_stopping"),
    _ragged("context_phase_params", "UINT8", MANY, since=(0, 14)),
    _ragged("encoder_input_features", "FP16", MATRIX, since=(0, 15)),
    *_scalars("INT32", "encoder_output_lengths", since=(0, 15)),
    _ragged("cross_attention_mask", "BOOL", MATRIX, since=(0, 15)),
    _ragged("skip_cross_attn_blocks", "BOOL", ONE, since=(0, 16)),
    *(
        _ragged(f"retention_token_range_{part}", "INT32", MANY, since=(0, 17))
        for part in ("starts", "ends", "priorities", "durations_ms")
    ),
    *(_ragged(f"retention_decode_{part}", "INT32", ONE, since=(0, 17)) for part in ("priority", "duration_ms")),
    Tensor("mrope_rotary_cos_sin", "FP32", MANY, since=(0, 19)),
    Tensor("mrope_position_deltas", "INT64", since=(0, 19)),
    *(
        _ragged(f"lookahead_{part}_size", "INT32", ONE, since=(0, 19))
        for part in ("window", "ngram", "verification_set")
    ),
    *_scalars("BOOL", "return_num_input_tokens return_num_output_tokens", since=(1, 0)),
)
NATIVE_OUTPUTS = (
    *ENGINE_OUTPUTS,
    Tensor("context_phase_params", "UINT8", MANY, since=(0, 14)),
    *_each("INT32", "num_input_tokens num_output_tokens", since=(1, 0)),
)

# --- ensemble


def _request_tensor(spelling: str, row: fields.Field) -> Tensor:
    if row.many:
        return Tensor(spelling, row.type, MANY)
    return Tensor(spelling, row.type)


_WITH_TENSORS = {spelling: row for spelling, row in fields.BY_SPELLING.items() if row.has_tensor}
# What preprocessing reads.
REQUEST_FIELDS = tuple(_request_tensor(spelling, row) for spelling, row in _WITH_TENSORS.items())
# What goes straight to the engine.
PASSED_THROUGH = tuple(
    Tensor(t.name, t.type, t.dims)
    for t in ENGINE_INPUTS
    if t.name in ("prompt_embedding_table", "lora_task_id", "lora_weights", "lora_config")
)
ENSEMBLE_INPUTS = (*REQUEST_FIELDS, *PASSED_THROUGH)
ENSEMBLE_INPUT_NAMES = frozenset(tensor.name for tensor in ENSEMBLE_INPUTS)

# Reply tensor -> its name on `postprocessing`. Each has one value a sequence, and is flat, as NVIDIA's is.
REPLY_NAMES = {
    "text_output": "OUTPUT",
    "reasoning_output": "REASONING_OUTPUT",
    "tool_calls": "TOOL_CALLS",
    "finish_reason": "FINISH_REASON",
    "num_input_tokens": "NUM_INPUT_TOKENS",
    "num_output_tokens": "NUM_OUTPUT_TOKENS",
    "num_reasoning_tokens": "NUM_REASONING_TOKENS",
}
REPLY_OUTPUTS = tuple(Tensor(name, "INT32" if name.startswith("num_") else "STRING", MANY) for name in REPLY_NAMES)
LOGPROBS = Tensor("logprobs", "STRING", MANY)
ENSEMBLE_OUTPUTS = (*REPLY_OUTPUTS, LOGPROBS, *RELAYED_OUTPUTS, *INDEX_OUTPUTS)

# --- preprocessing

# Request field -> its name on `preprocessing`.
FIELD_NAMES = {spelling: row.stock or spelling.upper() for spelling, row in _WITH_TENSORS.items()}
# NVIDIA's engine-based multimodal inputs. They are declared so that every release's ensemble loads, and refused.
RETIRED_INPUTS = (
    Tensor("IMAGE", "FP16", (3, 224, 224)),
    Tensor("IMAGE_URL", "STRING"),
    *_each("UINT8", "IMAGE_BYTES VIDEO_BYTES", (-1, -1, -1, -1)),
)
# Only 0.12's ensemble sends the prompt table through preprocessing.
PROMPT_TABLE_IN = _ragged("PROMPT_EMBEDDING_TABLE", "FP16", MATRIX)
PROMPT_TABLE_OUT = Tensor("OUT_PROMPT_EMBEDDING_TABLE", "FP16", MATRIX)
PREPROCESSING_INPUTS = (
    *(replace(t, name=FIELD_NAMES[t.name], ragged=t.dims == MANY) for t in REQUEST_FIELDS),
    *RETIRED_INPUTS,
    PROMPT_TABLE_IN,
)

# Engine input -> the output of `preprocessing` that feeds it: NVIDIA's, then ours.
STOCK_OUTPUT_NAMES = {
    "input_ids": "INPUT_ID",
    "input_lengths": "REQUEST_INPUT_LEN",
    "request_output_len": "REQUEST_OUTPUT_LEN",
    "end_id": "OUT_END_ID",
    "pad_id": "OUT_PAD_ID",
    "stop_words_list": "STOP_WORDS_IDS",
    "bad_words_list": "BAD_WORDS_IDS",
    "embedding_bias": "EMBEDDING_BIAS",
    "decoder_input_ids": "DECODER_INPUT_ID",
    "decoder_input_lengths": "REQUEST_DECODER_INPUT_LEN",
    "prompt_table_extra_ids": "OUT_PROMPT_TABLE_EXTRA_IDS",
}
_NOT_PREPARED = {"streaming", "stop", *OLD_NAMES.values(), *(t.name for t in PASSED_THROUGH)}
_PREPARED = [t for t in PYTHON_ENGINE_INPUTS if t.name not in _NOT_PREPARED]
PREPARED_NAMES = {t.name: STOCK_OUTPUT_NAMES.get(t.name, f"OUT_{t.name.upper()}") for t in _PREPARED}
# JSON for `postprocessing`, in a true ensemble.
REPLY_PLAN = Tensor("REPLY_PLAN", "STRING")
# Every prompt of the request in one tensor, for `ensemble` and the gateway. Its format is private.
PACKED_PROMPTS = Tensor("PACKED_PROMPTS", "UINT8", MANY)
PREPROCESSING_OUTPUTS = (
    *(Tensor(PREPARED_NAMES[t.name], t.type, MANY if t.name == "request_output_len" else t.dims) for t in _PREPARED),
    PROMPT_TABLE_OUT,
    REPLY_PLAN,
    PACKED_PROMPTS,
)

# --- postprocessing

# Up to 0.13, NVIDIA's ensemble relays these through postprocessing, to outputs named OUT_*.
POSTPROCESSING_RELAYS = tuple(
    Tensor(t.name.upper(), t.type, t.dims, ragged=t.dims != ONE) for t in (*RELAYED_OUTPUTS[:4], INDEX_OUTPUTS[0])
)
POSTPROCESSING_INPUTS = (
    Tensor("TOKENS_BATCH", "INT32", MATRIX, required=True, ragged=True),
    _ragged("SEQUENCE_LENGTH", "INT32", MANY),
    REPLY_PLAN,
    Tensor("SKIP_SPECIAL_TOKENS", "BOOL"),
    *POSTPROCESSING_RELAYS,
)
POSTPROCESSING_OUTPUTS = (
    *(replace(t, name=REPLY_NAMES[t.name]) for t in REPLY_OUTPUTS),
    *(Tensor(f"OUT_{t.name}", t.type, t.dims) for t in POSTPROCESSING_RELAYS),
)
