"""Validation: a client's fields -> a `Request`."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritok import checks
from tritok.checks import Check, boolean, integer, json_of, number, several, text, word
from tritok.errors import RequestError, show
from tritok.settings import Settings

log = logging.getLogger(__name__)

GUIDE_TYPES = ("json", "json_schema", "regex", "ebnf_grammar")


@dataclass(init=False)
class Request:
    """One prompt's fields, each of the right type and in range. None is "not given"."""

    text_input: str | None = None
    messages: list[Any] | None = None
    prompt_ids: list[int] | None = None
    decoder_text_input: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    truncate: bool = False

    max_tokens: int | None = None
    min_tokens: int | None = None
    end_id: Sequence[int] = ()
    pad_id: int | None = None
    ignore_eos: bool = False
    stop_words: Sequence[str] = ()
    bad_words: Sequence[str] = ()
    embedding_bias_words: Sequence[str] = ()
    embedding_bias_weights: Sequence[float] = ()
    logit_bias: dict[str, Any] | None = None
    guided_decoding_guide_type: str | None = None
    guided_decoding_guide: str | None = None

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    length_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    beam_width: int = 1
    num_return_sequences: int = 1
    prompt_table_extra_id: int | None = None
    prompt_vocab_size: int | None = None

    stream: bool = False
    exclude_input_in_output: bool = True
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    return_num_input_tokens: bool = True
    return_num_output_tokens: bool = True
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_perf_metrics: bool = False
    return_kv_cache_reuse_stats: bool = False

    def __init__(self, **given: Any) -> None:
        """The defaults stay on the class: copying some fifty of them costs as much as checking the request."""
        self.__dict__ = given


def _ids(name: str, value: Any, _: Settings) -> list[int]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        checks.refuse(name, value, "a list of token ids")
    return value


def _tool_choice(name: str, value: Any, settings: Settings) -> Any:
    source = text(name, checks.as_json_text(name, value), settings).strip()
    return checks.parse_json(name, source, settings) if source[:1] in ("{", '"') else source or None


def _guide(name: str, value: Any, settings: Settings) -> str:
    return text(name, checks.as_json_text(name, value), settings)


_UINT64 = integer(0, 2**64 - 1)
_OBJECT = json_of(dict, "a JSON object")
CHECKS: dict[str, Check] = {
    **{name: boolean for name, kind in Request.__annotations__.items() if kind.startswith("bool")},
    "text_input": text,
    "messages": json_of(list, "a JSON list of messages"),
    "prompt_ids": _ids,
    "decoder_text_input": text,
    "tools": json_of(list, "a JSON list of tools"),
    "tool_choice": _tool_choice,
    "chat_template_kwargs": _OBJECT,
    "mm_processor_kwargs": _OBJECT,
    "max_tokens": integer(1),
    "min_tokens": integer(0),
    "min_length": integer(0),
    "end_id": several(integer(-1)),
    "pad_id": integer(-1),
    "stop_words": several(word),
    "bad_words": several(word),
    "embedding_bias_words": several(word),
    "embedding_bias_weights": several(number()),
    "logit_bias": _OBJECT,
    "guided_decoding_guide_type": word,
    "guided_decoding_guide": _guide,
    "seed": _UINT64,
    "random_seed": _UINT64,
    "temperature": number(0),
    "top_k": integer(0),
    "top_p": number(0, 1),
    "length_penalty": number(),
    "repetition_penalty": number(0, above=True),
    "presence_penalty": number(),
    "frequency_penalty": number(),
    "beam_width": integer(1),
    "num_return_sequences": integer(1),
    "prompt_table_extra_id": _UINT64,
    "prompt_vocab_size": integer(0),
}
_OLD_SPELLINGS = {"random_seed": "seed", "min_length": "min_tokens"}
_CHAT_ONLY = (
    "tools",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


def parse_request(fields: Mapping[str, Any], settings: Settings) -> Request:
    """`fields` holds one prompt's known fields; strings may still be bytes."""
    clean = {name: CHECKS[name](name, value, settings) for name, value in fields.items()}
    for old, new in _OLD_SPELLINGS.items():
        if old in clean:
            value = clean.pop(old)
            if clean.setdefault(new, value) != value:
                raise RequestError(f"{old} ({value}) and {new} ({clean[new]}) are one option. Give only one.")
    request = Request(**clean)
    _check_prompt(request)

    for name in ("beam_width", "num_return_sequences"):
        if clean.get(name, 1) > settings.max_sequences:
            raise checks.over_limit(name, clean[name], settings.max_sequences, "--max-sequences")
    if 1 < request.beam_width < request.num_return_sequences:
        checks.refuse("num_return_sequences", request.num_return_sequences, f"at most beam_width, {request.beam_width}")
    if request.min_tokens and request.max_tokens and request.min_tokens > request.max_tokens:
        checks.refuse("min_tokens", request.min_tokens, f"at most max_tokens, {request.max_tokens}")
    words, weights = request.embedding_bias_words, request.embedding_bias_weights
    if len(words) != len(weights) and (any(words) or any(weights)):
        raise RequestError(
            f"embedding_bias_words has {len(words)} entries and embedding_bias_weights has {len(weights)}. "
            "Give one weight for each word."
        )
    return request


def _check_prompt(request: Request) -> None:
    given = [name for name in ("text_input", "messages", "prompt_ids") if getattr(request, name) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "neither"
        raise RequestError(f"Give exactly one of text_input and messages (or prompt_ids); this request has {found}.")
    if not getattr(request, given[0]):
        raise RequestError(f"{given[0]} is empty. Give a prompt.")
    if request.messages is None:
        for name in _CHAT_ONLY:
            if getattr(request, name):
                raise RequestError(f"{name} applies to messages, but this request has {given[0]}. Send messages.")
    elif request.add_special_tokens:
        raise RequestError("add_special_tokens applies to text_input. With messages, the chat template adds them.")


_OTHER_NAMES = {
    "prompt": "text_input",
    "inputs": "text_input",
    "input": "text_input",
    "text": "text_input",
    "input_ids": "prompt_ids",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "request_output_len": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop": "stop_words",
    "stop_sequences": "stop_words",
    "stop_token_ids": "end_id",
    "eos_token_id": "end_id",
    "pad_token_id": "pad_id",
    "streaming": "stream",
    "temp": "temperature",
    "do_sample": "temperature",
    "n": "num_return_sequences",
    "num_beams": "beam_width",
    "logprobs": "return_log_probs",
    "echo": "exclude_input_in_output",
    "enable_thinking": "chat_template_kwargs",
    "response_format": "guided_decoding_guide_type",
}
_logged: set[str] = set()
_MOST_UNKNOWN_KEYS = 64


def check_unknown_keys(keys: Collection[str], known: Iterable[str] = CHECKS) -> None:
    """Refuses a key that was meant to be an option. Any other is logged, once."""
    if len(keys) > _MOST_UNKNOWN_KEYS:
        raise RequestError(
            f"The request has {len(keys)} unknown keys, over the limit of {_MOST_UNKNOWN_KEYS}.", "limit"
        )
    names = list(known)
    for key in keys:
        key = key[:80]
        if key in _logged or key.startswith("triton_"):
            continue
        if key in names:
            raise RequestError(f"{key} is not an input of this model, so it would be ignored. Use tritok's ensemble.")
        plain = key.lower().replace("-", "_")
        near = [_OTHER_NAMES[plain]] if plain in _OTHER_NAMES else difflib.get_close_matches(plain, names, 1, 0.78)
        if near:
            raise RequestError(f"Unknown key {show(key)}. Did you mean {near[0]}?")
        if len(_logged) < 1000:
            _logged.add(key)
            log.warning("Requests carry the unknown key %s, which has no effect.", show(key))


_LISTS = ("prompt_ids", "end_id", "stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights")
_JSON = ("messages", "tools")


def rows_of_body(body: Any) -> list[dict[str, Any]]:
    """The prompts of a `/generate` body, as `tritok encode` reads it. A single value serves every prompt."""
    if not isinstance(body, dict):
        checks.refuse("The request", body, "a JSON object")
    nested = body.get("parameters")
    flat = {**body, **nested} if isinstance(nested, dict) else body
    check_unknown_keys([key for key in flat if key not in CHECKS and key not in ("id", "parameters")])
    fields = {key: value for key, value in flat.items() if key in CHECKS and value is not None}
    columns = {
        key: value
        for key, value in fields.items()
        if isinstance(value, list)
        and value
        and key not in _LISTS
        and (key not in _JSON or all(isinstance(item, str) and item.lstrip()[:1] == "[" for item in value))
    }
    count = len(columns.get("text_input") or columns.get("messages") or [None])
    for key, column in columns.items():
        if len(column) not in (1, count):
            raise RequestError(f"{key} has {len(column)} values for {count} prompts. Give one, or one for each.")
    return [fields | {key: column[row % len(column)] for key, column in columns.items()} for row in range(count)]
