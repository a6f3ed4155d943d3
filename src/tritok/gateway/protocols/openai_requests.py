"""OpenAI's and vLLM's requests -> the fields of `/generate`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tritok.contract.fields import FIELDS, Field
from tritok.contract.values import UINT64_MAX, integer, refuse
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import (
    GUIDE_FIELDS,
    ApiRequest,
    Body,
    Read,
    from_check,
    read_boolean,
    read_ids,
    read_json,
    read_object,
    read_text,
    read_words,
    reader_for,
)
from tritok.preprocessing.chat.tools import hosted_kind, name_of

_REGEX_SIGNS = re.compile(rb"[\\.^$*+?()\[\]{}|]")
_read_schema = read_json((dict, str), "a JSON schema object")


def _read_seed(key: str, value: Any) -> int:
    """OpenAI's seeds are signed, and the engine's are not."""
    return int(from_check(integer(-(2**63), UINT64_MAX))(key, value)) % 2**64


def _read_top_k(key: str, value: Any) -> int:
    """vLLM's clients send -1 for "all"."""
    return max(0, int(from_check(integer(-1))(key, value)))


def _keys_of(rows: Iterable[Field]) -> list[tuple[str, str, Read]]:
    own_readers = {"seed": _read_seed, "top_k": _read_top_k}
    return [(key, row.name, own_readers.get(row.name) or reader_for(row)) for row in rows for key in row.openai_names]


def keys_for(*names: str) -> list[tuple[str, str, Read]]:
    return _keys_of(FIELDS[name] for name in names)


# Each key, its field, and how it is read.
_GENERATION = _keys_of(row for row in FIELDS.values() if not row.needs)
_CONVERSATION = _keys_of(row for row in FIELDS.values() if row.needs)
_SPECIAL_TOKENS = keys_for("add_special_tokens")
# The other protocols take these too, under the same keys.
_NOT_SHARED = ("max_tokens", "num_return_sequences", "messages", "tools", "tool_choice", "parallel_tool_calls")
SHARED_OPTIONS = [entry for entry in _GENERATION + _CONVERSATION if entry[1] not in _NOT_SHARED]


def _response_format(key: str, value: Any) -> tuple[bytes, bytes] | None:
    if not isinstance(value, dict) or value.get("type") not in ("text", "json_object", "json_schema"):
        refuse(key, value, "an object whose type is text, json_object or json_schema")
    if value["type"] == "text":
        return None
    if value["type"] == "json_object":
        return b"json", b""
    schema = None
    if isinstance(value.get("json_schema"), dict):
        schema = value["json_schema"].get("schema")
    return b"json_schema", _read_schema(f"{key}.json_schema.schema", schema)


def _guided_choice(key: str, value: Any) -> tuple[bytes, bytes]:
    choices = read_words(key, value)
    if not choices:
        refuse(key, value, "a list of at least one string")
    return b"regex", b"(" + b"|".join(_REGEX_SIGNS.sub(rb"\\\g<0>", choice) for choice in choices) + b")"


def _structured_outputs(key: str, value: Any) -> Any:
    given = []
    if isinstance(value, dict):
        given = [kind for kind in value if value[kind] is not None and value[kind] is not False]
        if not given:
            return None
    if len(given) != 1 or f"guided_{given[0]}" not in _GUIDES:
        refuse(key, value, "an object with one of json, regex, choice and grammar")
    [kind] = given
    return _GUIDES[f"guided_{kind}"](f"{key}.{kind}", value[kind])


# Each gives a guide's type and text. All but the first are vLLM's.
_GUIDES: dict[str, Read] = {
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
    "guided_json": lambda key, value: (b"json_schema", _read_schema(key, value)),
    "guided_regex": lambda key, value: (b"regex", read_text(key, value)),
    "guided_grammar": lambda key, value: (b"ebnf_grammar", read_text(key, value)),
    "guided_choice": _guided_choice,
}
# SGLang's names.
_GUIDES |= {"json_schema": _GUIDES["guided_json"], "regex": _GUIDES["guided_regex"], "ebnf": _GUIDES["guided_grammar"]}


def read_chat(source: bytes) -> ApiRequest:
    body = _open(source)
    body.require("messages")
    tools = body.left.get("tools")
    _take_conversation(body)
    if body.take("logprobs", read_boolean):
        body.set_field("logprobs", True, "logprobs")
    take_logprobs_count(body)
    request = _generation(body, [{}])
    if isinstance(tools, list):
        custom = [tool for tool in tools if isinstance(tool, dict) and tool.get("type") == "custom"]
        request.custom_tools = frozenset(filter(None, map(name_of, custom)))
        request.left_out_tools = frozenset(filter(None, map(hosted_kind, tools)))
    return request


def read_completion(source: bytes) -> ApiRequest:
    body = _open(source)
    body.require("prompt")
    prompts = body.take("prompt", _read_prompts)
    if body.take("echo", read_boolean):
        body.set_field("exclude_input_in_output", False, "echo")
    if body.left.get("logprobs") is not False and "logprobs" in body.left:
        body.set_field("logprobs", True, "logprobs")
        take_logprobs_count(body, "logprobs")
    scores_prompt = body.fields.keys() >= {"logprobs", "exclude_input_in_output"} and not body.left.get("stream")
    is_prompt_only = scores_prompt and type(body.left.get("max_tokens")) is int and body.left["max_tokens"] == 0
    if is_prompt_only:
        # No engine takes a request for no token.
        body.left["max_tokens"] = 1
    return replace(_generation(body, prompts), is_prompt_only=is_prompt_only)


def read_tokenize(source: bytes) -> ApiRequest:
    body = _open(source)
    if "messages" in body.left:
        _take_conversation(body)
    else:
        body.require("prompt")
        body.take_fields([("prompt", "text_input", read_text)])
    body.take_fields(_SPECIAL_TOKENS)
    body.refuse_misspelt()
    return ApiRequest([body.fields], body.client_names, model=body.model)


def read_detokenize(source: bytes) -> tuple[str, list[int], bool]:
    """The model, the ids, and whether to skip special tokens."""
    body = _open(source)
    body.require("tokens")
    ids, skip = body.take("tokens", read_ids), body.take("skip_special_tokens", read_boolean)
    body.refuse_misspelt()
    return body.model, ids, bool(skip)


def _open(source: bytes) -> Body:
    body = Body(source)
    body.client_names.update(text_input="prompt", prompt_ids="prompt")
    return body


def _take_conversation(body: Body) -> None:
    """Takes a chat's fields. A last message from the assistant is a finished turn here, unless it is a `prefix`.

    The message itself says so, because `add_generation_prompt` would displace a server's default to continue it.
    """
    match body.left["messages"]:
        case [*_, {"role": "assistant"} as last] if last.get("prefix") is None:
            last["prefix"] = False
    body.take_fields(_CONVERSATION)


def _generation(body: Body, prompts: Sequence[dict[str, Any]]) -> ApiRequest:
    body.take_fields(_GENERATION)
    if body.take("return_token_ids", read_boolean):
        body.set_field("return_token_ids", True, "return_token_ids")
    _take_guide(body)
    stream, switches = body.take("stream", read_boolean), body.take("stream_options", _read_switches) or ()
    if body.left.get("best_of") == body.fields.get("num_return_sequences", 1):
        del body.left["best_of"]
    body.refuse_misspelt()
    rows = [body.fields | prompt for prompt in prompts]
    is_continuous = "continuous_usage_stats" in switches
    includes_usage = is_continuous or "include_usage" in switches
    return ApiRequest(rows, body.client_names, bool(stream), includes_usage, body.model, is_continuous)


def take_logprobs_count(body: Body, key: str = "top_logprobs") -> None:
    if count := body.take(key, reader_for(FIELDS["top_logprobs"])):
        body.set_field("top_logprobs", count, key)


def set_guide(body: Body, response_format: Any, key: str) -> None:
    """For another protocol's `key`, given in the shape of `response_format`, or as None."""
    if response_format is not None:
        body.left[key] = response_format
        _set_guide_fields(body, body.take(key, _response_format), key)


def _take_guide(body: Body) -> None:
    guides = {key: guide for key, read in _GUIDES.items() if (guide := body.take(key, read))}
    if len(guides) > 1:
        raise ApiError(400, f"{' and '.join(guides)} each set a guide. Give only one.", next(iter(guides)))
    for key, guide in guides.items():
        _set_guide_fields(body, guide, key)


def _set_guide_fields(body: Body, guide: tuple[bytes, bytes] | None, key: str) -> None:
    if guide:
        for field, value in zip(GUIDE_FIELDS, guide, strict=True):
            body.set_field(field, value, key)


def _read_switches(key: str, value: Any) -> list[str]:
    """Those that are on."""
    options = read_object(key, value)
    given = [name for name in ("include_usage", "continuous_usage_stats") if options.get(name) is not None]
    return [name for name in given if read_boolean(f"{key}.{name}", options[name])]


def _read_prompts(key: str, value: Any) -> list[dict[str, Any]]:
    prompts = [value]
    if isinstance(value, list) and value and isinstance(value[0], (str, list)):
        prompts = value
    rows: list[dict[str, Any]] = []
    for prompt in prompts:
        if not prompt or not isinstance(prompt, (str, list)):
            refuse(key, value, "text or token ids, or a list of either, and not empty")
        if isinstance(prompt, str):
            rows.append({"text_input": read_text(key, prompt)})
        else:
            rows.append({"prompt_ids": read_ids(key, prompt)})
    return rows
