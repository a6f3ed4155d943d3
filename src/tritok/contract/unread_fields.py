"""What becomes of a request's key that its route does not read, on every route.

A field of tritok, OpenAI, vLLM, SGLang or `trtllm-serve` is refused by name, unless its value asks for nothing:
routers write such defaults into every request. A near miss of a field is refused too. Any other key is logged.
"""

import logging
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from tritok.contract.fields import BY_SPELLING, HINTS, Field
from tritok.errors import RequestError, closest, show

log = logging.getLogger(__name__)

_MOST_KEYS = 64
_LONGEST_KEY = 80
_MOST_LOGGED = 1000
_logged: set[str] = set()
# A client sends the same keys in every request, and one search costs more than the rest of a short request.
_nearest = lru_cache(maxsize=_MOST_LOGGED)(closest)

# No value of these changes a reply. They are for billing, logs, placement, or routes that tritok does not have.
_LABELS_TEXT = """
    model user metadata client_metadata service_tier safety_identifier store verbosity stream_options stream_interval
    prompt_cache_key prompt_cache_options prompt_cache_retention request_id rid session_id custom_labels
    conversation_params agent_hierarchy data_parallel_rank routed_dp_rank spaces_between_special_tokens
    return_mm_kwargs return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64
"""
_LABELS = frozenset(_LABELS_TEXT.split())

_LEAVE_OUT = "Leave it out."
_USE_GUIDE = "Use this API's own field for structured output."
# Fields, their values that ask for nothing beside "" and [], and what to do where a route does not read them.
# fmt: off
_ROWS: tuple[tuple[str, tuple[Any, ...], str], ...] = (
    # Some routes read these.
    ("stream logprobs ignore_eos truncate include_stop_str_in_output no_stop_trim continue_final_message "
     "add_special_tokens", (False,), ""),
    ("skip_special_tokens add_generation_prompt parallel_tool_calls exclude_input_in_output return_num_input_tokens "
     "return_num_output_tokens", (True,), ""),
    ("chat_template_kwargs mm_processor_kwargs logit_bias", ({},), ""),
    ("length_penalty top_p", (1,), ""),
    ("top_k", (-1,), ""),
    ("tool_choice", ("none", "auto"), ""),
    ("truncation", ("disabled",), "Set truncate to true."),
    ("top_logprobs", (0,), "On /v1/completions, give that number as logprobs."),
    ("thinking_token_budget", (-1,), ""),
    ("return_token_ids", (False,), "It applies to /v1/chat/completions and /v1/completions."),
    ("echo", (False,), "It applies to /v1/completions."),
    ("beam_width num_beams", (1,), "Use beam_width on Triton's /generate."),
    ("lora_task_id lora_weights lora_config prompt_embedding_table", (), "It applies to Triton's /generate."),
    ("system instructions", (), "Send a message with the role system."),
    ("thinking reasoning", ({},), "Use reasoning_effort."),
    ("response_format", ({"type": "text"},), _USE_GUIDE),
    ("structured_outputs", ({},), _USE_GUIDE),
    ("guided_json guided_regex guided_choice guided_grammar json_schema regex ebnf output_format", (), _USE_GUIDE),
    ("previous_response_id previous_input_messages session_params", ({},), "Send the whole conversation."),
    ("background", (False,), "Use stream."),

    # No route reads these.
    ("structural_tag guided_whitespace_pattern", (), _USE_GUIDE),
    ("guided_decoding_backend", ("auto",), _LEAVE_OUT),
    ("best_of", (1,), "Ask for that many replies, and choose one."),
    ("use_beam_search early_stopping", (False,), "Use beam_width on Triton's /generate."),
    ("do_sample", (), "Use temperature, where 0 is greedy."),
    ("typical_p", (1,), "Use top_p or top_k."),
    ("sampling_params", ({},), "Put its fields at the top of the request."),
    ("prompt_logprobs", (), "Use echo with logprobs, on /v1/completions."),
    ("return_logprob", (False,), "Use logprobs."),
    ("suffix", (), "Put the model's own fill-in tokens in the prompt."),
    ("functions", (), "Use tools."),
    ("function_call", ("none", "auto"), "Use tool_choice."),
    ("moderation", (), "Moderate in a plugin of the server."),
    ("chat_template", (), "Serve with --chat-template."),
    ("modalities", (["text"],), "Replies are text."),
    ("truncate_prompt_tokens", (), "Set truncate to true."),
    ("truncation_side", ("left",), _LEAVE_OUT),
    ("include_reasoning separate_reasoning stream_reasoning", (True,), "Reasoning comes in a field of its own."),
    ("image_data audio_data video_data", (), "Put media in the parts of a message."),
    ("priority", (0, 0.5), "Requests are served in the order of their arrival."),
    ("kv_transfer_params ec_transfer_params disaggregated_params bootstrap_host bootstrap_port bootstrap_room "
     "disagg_prefill_dp_rank disagg_local_prefill", ({}, False), "This server does not split prefill from decode."),
    ("detokenize", (True,), _LEAVE_OUT),
    ("top_p_min prompt_ignore_length no_repeat_ngram_size routed_experts_prompt_start routed_experts_start_len "
     "top_logprobs_num", (0,), _LEAVE_OUT),
    ("return_token_strs return_tokens_as_token_ids return_token_offsets return_prompt_text "
     "return_prompt_token_ids return_hidden_states return_routed_experts return_cached_tokens_details "
     "return_spec_tokens_details return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext "
     "return_sampling_mask return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_audio "
     "return_assistant_tokens_mask enable_response_messages use_audio_in_video watermarking", (False,), _LEAVE_OUT),
    ("vllm_xargs custom_params media_io_kwargs images_config video_config doc_split_options repetition_detection "
     "watermark", ({},), _LEAVE_OUT),
    ("audio prediction web_search_options allowed_token_ids logprob_token_ids token_ids_logprob prompt_embeds "
     "input_embeds logits_processors custom_logit_processor stop_regex sampling_logprobs_mode task max_dynamic_patch "
     "min_dynamic_patch prompt_token_ids_b64 injected_chat_template_kwargs", (), _LEAVE_OUT),
)
# fmt: on
_TABLE = {key: (neutral, advice) for keys, neutral, advice in _ROWS for key in keys.split()}


class MisspeltKeyError(RequestError):
    """Its one field is the key, as the client spelt it."""


def check_unread_fields(given: Mapping[str, Any], known: frozenset[str]) -> None:
    """Refuses whatever a request asks for in vain. `given` is what its route did not read, and `known` what it can."""
    unknown = []
    for key, value in given.items():
        if value is None or key in _LABELS:
            continue
        field = BY_SPELLING.get(HINTS.get(key, key))
        if field is None and key not in _TABLE:
            unknown.append(key)
            continue
        neutral, advice = _TABLE.get(key, ((), ""))
        if field and (key in field.spellings or key in field.openai_names):
            neutral = (*neutral, field.off)
        if not is_one_of(value, (*neutral, "", [])):
            raise RequestError(_refusal(key, field, known, advice), "unsupported", fields=[key])
    if unknown:
        _check_unknown_keys(unknown, known - _LABELS, {key: name for key, name in HINTS.items() if name in known})


def is_one_of(value: Any, choices: Collection[Any]) -> bool:
    """Compares as JSON does, where true is not 1."""
    if not isinstance(value, (str, int, float, list, dict)):
        return False
    return any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in choices)


def _refusal(key: str, field: Field | None, known: frozenset[str], advice: str) -> str:
    if field:
        for name in (*field.spellings, *field.openai_names, *field.hints):
            if name in known:
                return f"{key} is not supported. Did you mean {name}?"
    if advice:
        return f"{key} is not supported. {advice}"
    return f"{key} does not apply to this request. {_LEAVE_OUT}"


def _check_unknown_keys(keys: Collection[str], known: frozenset[str], hints: Mapping[str, str]) -> None:
    """Refuses a key that was meant to be one of `known`, by its likeness or by `hints`. Any other is logged, once."""
    if len(keys) > _MOST_KEYS:
        raise RequestError(f"The request has {len(keys)} unknown keys, over the limit of {_MOST_KEYS}.", "limit")
    for whole_key in keys:
        key = whole_key[:_LONGEST_KEY]
        refuse_if_misspelt(key, known, hints)
        if key not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(key)
            log.warning("Requests carry the unknown key %s, which has no effect.", show(key))


def refuse_if_misspelt(key: str, known: frozenset[str], hints: Mapping[str, str]) -> None:
    plain = key.lower().replace("-", "_")
    meant = hints.get(plain) or _nearest(plain, known)
    if meant:
        raise MisspeltKeyError(f"Unknown key {show(key)}. Did you mean {meant}?", fields=[key])
