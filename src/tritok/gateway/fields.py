"""An OpenAI request's fields -> `ensemble`'s inputs.

Only what a tensor could not carry is checked here: types, and the range of an integer. Preprocessing checks the rest.
"""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from tritok import checks
from tritok.checks import refuse
from tritok.errors import RequestError, show
from tritok.gateway.errors import ApiError
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Takes a field's name and value, and returns the tensor's value.
Read = Callable[[str, Any], Any]

_DEFAULTS = Settings()
_MOST_UNKNOWN_KEYS = 64
_GUIDE_TENSORS = ("guided_decoding_guide_type", "guided_decoding_guide")
_REGEX_SIGNS = re.compile(r"[\\.^$*+?()\[\]{}|]")


def _read(check: checks.Check) -> Read:
    return lambda name, value: check(name, value, _DEFAULTS)


_boolean, _number, _text = _read(checks.boolean), _read(checks.number()), _read(checks.text)
_count, _natural = _read(checks.integer(1)), _read(checks.integer(0))


def _seed(name: str, value: Any) -> int:
    """OpenAI's seeds are signed, and the engine's are not."""
    return int(checks.integer(-(2**63), 2**64 - 1)(name, value, _DEFAULTS)) % 2**64


def _top_k(name: str, value: Any) -> int:
    """vLLM's clients send -1 for "all"."""
    return max(0, int(checks.integer(-1)(name, value, _DEFAULTS)))


def _words(name: str, value: Any) -> list[str]:
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        refuse(name, value, "a string or a list of strings")
    return [_text(name, word) for word in words]


def _ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(n) is int and 0 <= n <= checks.INT32_MAX for n in value):
        refuse(name, value, f"a list of token ids, each from 0 to {checks.INT32_MAX}")
    return value


def _json(kind: type | tuple[type, ...], needed: str) -> Read:
    def read(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            refuse(name, value, needed)
        return _text(name, checks.as_json_text(name, value))

    return read


_object = _json(dict, "an object")
_schema = _json((dict, str), "a JSON schema object")


def _same(read: Read, names: str) -> dict[str, tuple[str, Read]]:
    return {name: (name, read) for name in names.split()}


# Field -> its tensor, and how it is read.
_GENERATION = {
    **_same(_number, "temperature top_p presence_penalty frequency_penalty repetition_penalty length_penalty"),
    **_same(_boolean, "ignore_eos skip_special_tokens include_stop_str_in_output truncate add_special_tokens"),
    "max_tokens": ("max_tokens", _count),
    # Second, so that it wins over the older name.
    "max_completion_tokens": ("max_tokens", _count),
    "min_tokens": ("min_tokens", _natural),
    "n": ("num_return_sequences", _count),
    "top_k": ("top_k", _top_k),
    "seed": ("seed", _seed),
    "stop": ("stop_words", _words),
    "stop_token_ids": ("end_id", _ids),
    "bad_words": ("bad_words", _words),
    "logit_bias": ("logit_bias", _object),
}
_CONVERSATION = {
    "messages": ("messages", _json(list, "a list of messages")),
    "tools": ("tools", _json(list, "a list of tools")),
    "tool_choice": ("tool_choice", _json((str, dict), "auto, none, required, or an object that names a function")),
    **_same(_object, "chat_template_kwargs mm_processor_kwargs"),
    **_same(_boolean, "parallel_tool_calls add_generation_prompt continue_final_message add_special_tokens"),
}
# They label a request for OpenAI's billing and logs, and ask nothing of the reply.
_LABELS = frozenset(("model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"))
# What cannot be honoured -> the values that ask for nothing, and what to do.
_LEAVE_OUT = "Leave it out."
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "logprobs": ((False,), "Use return_log_probs on Triton's /generate."),
    "top_logprobs": ((0,), _LEAVE_OUT),
    "prompt_logprobs": ((), _LEAVE_OUT),
    "best_of": ((), "Use n."),
    "echo": ((False,), "It applies to /v1/completions."),
    "suffix": (("",), "Put the model's own fill-in tokens in prompt."),
    "functions": (([],), "Use tools."),
    "function_call": ((), "Use tool_choice."),
    "reasoning_effort": ((), "Set the template's own switch in chat_template_kwargs."),
    "enable_thinking": ((), "Put it in chat_template_kwargs."),
    "chat_template": ((), "Serve with --chat-template."),
    "modalities": ((["text"],), "Replies are text."),
    "truncate_prompt_tokens": ((), "Set truncate to true."),
    "use_beam_search": ((False,), "Use beam_width on Triton's /generate."),
    "min_p": ((0,), "Use top_p or top_k."),
    "typical_p": ((1,), "Use top_p or top_k."),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "max_length"), ((), "Use max_tokens.")),
    **dict.fromkeys(("stop_words", "stop_sequences"), (([],), "Use stop.")),
    **dict.fromkeys(("store", "return_token_strs", "return_token_ids"), ((False,), _LEAVE_OUT)),
    **dict.fromkeys(("audio", "prediction", "verbosity", "web_search_options", "documents"), ((), _LEAVE_OUT)),
    **dict.fromkeys(("allowed_token_ids", "prompt_embeds", "beam_width"), ((), _LEAVE_OUT)),
}
_logged: set[str] = set()


def _response_format(name: str, value: Any) -> tuple[str, str] | None:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind == "json_schema":
        described = value.get("json_schema")
        schema = described.get("schema") if isinstance(described, dict) else None
        return "json_schema", _schema(f"{name}.json_schema.schema", schema)
    if kind not in ("text", "json_object"):
        refuse(name, value, "an object whose type is text, json_object or json_schema")
    return ("json", "") if kind == "json_object" else None


def _choice(name: str, value: Any) -> tuple[str, str]:
    if not (choices := _words(name, value)):
        refuse(name, value, "a list of at least one string")
    return "regex", "(" + "|".join(_REGEX_SIGNS.sub(r"\\\g<0>", choice) for choice in choices) + ")"


def _structured_outputs(name: str, value: Any) -> Any:
    given = [key for key in value if value[key] is not None] if isinstance(value, dict) else []
    if len(given) != 1 or f"guided_{given[0]}" not in _GUIDES:
        refuse(name, value, "an object with one of json, regex, choice and grammar")
    return _GUIDES[f"guided_{given[0]}"](f"{name}.{given[0]}", value[given[0]])


# Each gives a guide's type and text. All but the first are vLLM's.
_GUIDES: dict[str, Read] = {
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
    "guided_json": lambda name, value: ("json_schema", _schema(name, value)),
    "guided_regex": lambda name, value: ("regex", _text(name, value)),
    "guided_grammar": lambda name, value: ("ebnf_grammar", _text(name, value)),
    "guided_choice": _choice,
}


@dataclass
class Order:
    """What to ask of Triton."""

    # Inputs by their names on `ensemble`, one dict for each prompt.
    prompts: list[dict[str, Any]]
    # Tensor -> the field that the client knows it by.
    fields: dict[str, str] = field(default_factory=dict)
    stream: bool = False
    include_usage: bool = False


class _Body:
    """Hands out a request's fields, and knows which were never asked for. Null is "not given"."""

    def __init__(self, source: bytes) -> None:
        try:
            body = checks.JSON_DECODER.decode(source.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            refuse("The body", body, "a JSON object")
        self.left = {key: value for key, value in body.items() if value is not None}
        self._known = set(_LABELS)
        self.inputs: dict[str, Any] = {}
        # A guide that the client did not give comes from a forced call.
        self.fields = {"text_input": "prompt", "prompt_ids": "prompt"} | dict.fromkeys(_GUIDE_TENSORS, "tool_choice")
        self.take("model", _text)

    def take(self, name: str, read: Read, required: bool = False) -> Any:
        self._known.add(name)
        if name not in self.left:
            if required:
                raise ApiError(400, f"{name} is missing.", name, "missing_required_parameter")
            return None
        try:
            return read(name, self.left.pop(name))
        except RequestError as error:
            raise ApiError(400, str(error), name) from None

    def take_all(self, table: dict[str, tuple[str, Read]], required: Collection[str] = ()) -> None:
        for name, (tensor, read) in table.items():
            if (value := self.take(name, read, name in required)) not in (None, []):
                self.inputs[tensor], self.fields[tensor] = value, name

    def take_guide(self) -> None:
        guides = {name: guide for name, read in _GUIDES.items() if (guide := self.take(name, read))}
        if len(guides) > 1:
            raise ApiError(400, f"{' and '.join(guides)} each set a guide. Give only one.", next(iter(guides)))
        for name, guide in guides.items():
            for tensor, value in zip(_GUIDE_TENSORS, guide, strict=True):
                self.inputs[tensor], self.fields[tensor] = value, name

    def order(self, prompts: Iterable[dict[str, Any]] = ({},)) -> Order:
        """Refuses what is left, unless it asks for nothing."""
        unknown = []
        for key, value in self.left.items():
            if key in _UNSUPPORTED:
                neutral, advice = _UNSUPPORTED[key]
                # `logprobs: 0` asks for something, though 0 == False.
                if not any(value == one and (type(value) is bool) == (type(one) is bool) for one in neutral):
                    raise ApiError(400, f"{key} is not supported. {advice}", key, "unsupported_parameter")
            elif key in _CONVERSATION or key in _GENERATION or key in _GUIDES or key == "prompt":
                raise ApiError(400, f"{key} does not apply to this request. Leave it out.", key)
            elif key not in _LABELS:
                unknown.append(key[:80])
        self._check_unknown(unknown)
        return Order([self.inputs | prompt for prompt in prompts], self.fields)

    def _check_unknown(self, keys: list[str]) -> None:
        if len(keys) > _MOST_UNKNOWN_KEYS:
            raise RequestError(f"The body has {len(keys)} unknown fields, over the limit of {_MOST_UNKNOWN_KEYS}.")
        for key in keys:
            if near := difflib.get_close_matches(key.lower(), self._known - _LABELS, 1, 0.8):
                raise ApiError(400, f"Unknown field {show(key)}. Did you mean {near[0]}?", key, "unknown_parameter")
            if key not in _logged and len(_logged) < 1000:
                _logged.add(key)
                log.warning("Requests carry the unknown field %s, which has no effect.", show(key))


def _include_usage(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        refuse(name, value, "an object")
    if value.get("continuous_usage_stats"):
        raise RequestError(f"{name}.continuous_usage_stats is not supported. Usage comes once, at the end.")
    wanted = value.get("include_usage")
    return wanted is not None and _boolean(f"{name}.include_usage", wanted)


def _prompts(name: str, value: Any) -> list[dict[str, Any]]:
    several = isinstance(value, list) and value and isinstance(value[0], (str, list))
    prompts = value if several else [value]
    if len(prompts) > _DEFAULTS.max_batch_rows:
        raise RequestError(f"{name} has {len(prompts)} prompts, over the limit of {_DEFAULTS.max_batch_rows}.")
    if not all(prompt and isinstance(prompt, (str, list)) for prompt in prompts):
        refuse(name, value, "text or token ids, or a list of either, and not empty")
    return [{"text_input": _text(name, p)} if isinstance(p, str) else {"prompt_ids": _ids(name, p)} for p in prompts]


def _generation(body: _Body, prompts: Iterable[dict[str, Any]] = ({},)) -> Order:
    body.take_all(_GENERATION)
    body.take_guide()
    stream, usage = body.take("stream", _boolean), body.take("stream_options", _include_usage)
    if body.left.get("best_of") == body.inputs.get("num_return_sequences", 1):
        del body.left["best_of"]
    order = body.order(prompts)
    order.stream, order.include_usage = bool(stream), bool(usage)
    return order


def read_chat(source: bytes) -> Order:
    body = _Body(source)
    body.take_all(_CONVERSATION, required=["messages"])
    return _generation(body)


def read_completion(source: bytes) -> Order:
    body = _Body(source)
    prompts = body.take("prompt", _prompts, required=True)
    if body.take("echo", _boolean):
        body.inputs["exclude_input_in_output"] = False
    return _generation(body, prompts)


def read_tokenize(source: bytes) -> Order:
    body = _Body(source)
    if "messages" in body.left:
        body.take_all(_CONVERSATION)
    else:
        body.take_all({"prompt": ("text_input", _text), **_same(_boolean, "add_special_tokens")}, required=["prompt"])
    return body.order()


def read_detokenize(source: bytes) -> tuple[list[int], bool]:
    """The ids, and whether to skip special tokens."""
    body = _Body(source)
    ids, skip = body.take("tokens", _ids, required=True), body.take("skip_special_tokens", _boolean)
    body.order()
    return ids, bool(skip)
