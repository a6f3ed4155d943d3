"""OpenAI's responses API: its requests as the fields of `/generate`."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from tritok.contract.fields import FIELDS
from tritok.contract.values import as_json_text, refuse
from tritok.errors import RequestError, show
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.protocols.body import (
    ApiRequest,
    Body,
    as_json_bytes,
    read_boolean,
    read_object,
    read_objects,
    read_text,
    reader_for,
)
from tritok.gateway.protocols.openai_requests import SHARED_OPTIONS, set_guide, take_logprobs_count
from tritok.gateway.protocols.response_items import NO_COMPACTION, Transcript
from tritok.gateway.protocols.response_tools import Callee, ToolList, repeated_tools
from tritok.gateway.protocols.writer import Json
from tritok.preprocessing.chat.tools import hosted_kind

# What cannot be honoured -> the values that ask for nothing, and what to do.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "conversation": ((), "Use previous_response_id, or send the earlier items in input."),
    "prompt": ((), "This server stores no prompts. Use instructions."),
    "background": ((False,), "Use stream."),
    "context_management": (([],), NO_COMPACTION),
    "moderation": ((), "Moderate in a plugin of the server."),
    "messages": ((), "Use input."),
    "n": ((1,), "Send several requests."),
    "response_format": ((), "Use text.format."),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), ((), "Use max_output_tokens.")),
}
# They cannot change the reply. `max_tool_calls` limits only hosted tools.
_LABELS = frozenset(
    (
        *("model", "user", "metadata", "service_tier", "safety_identifier", "stream_options", "storage_routing"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls"),
    )
)
# A response repeats these where they have this type, and has this value otherwise.
_REPEATED: dict[str, tuple[Any, Any]] = {
    "metadata": (dict, {}),
    "parallel_tool_calls": (bool, True),
    "top_logprobs": (int, 0),
    "truncation": (str, "disabled"),
    **dict.fromkeys(("temperature", "top_p"), ((int, float), 1.0)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), ((int, float), 0.0)),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls"), (int, None)),
    **dict.fromkeys(("instructions", "previous_response_id", "safety_identifier", "prompt_cache_key"), (str, None)),
}
# The settings of `reasoning` and `text` that a response repeats, with the values that OpenAI's schema allows.
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SUMMARIES = ("auto", "concise", "detailed")
_VERBOSITIES = ("low", "medium", "high")

# An item's id has its response's key, and then its number.
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{32})")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]{4,9}")
_NAMED_BY = {"input": "item", "previous_response_id": "previous response", "response_id": "response"}
# These bound what the loop that streams gets from the worker that read a large body.
_MOST_REFERENCES = _MOST_PLACES = 20_000
_MOST_REPEATED_BYTES = 4 << 20


class Section(Enum):
    """A response is stored as three entries of JSON, so that a request loads, and keeps alive, only what it needs."""

    # The whole conversation that it answered, as items, without the instructions.
    INPUT = "input"
    OUTPUT = "output"
    # What the client got.
    BODY = "body"


def entry_name(key: str, section: Section) -> str:
    return f"{key}:{section.value}"


class Reference(NamedTuple):
    """An id in a request, and where it stands."""

    place: str
    id: str

    @property
    def param(self) -> str:
        return self.place.partition("[")[0]

    @property
    def key(self) -> str:
        """Its response's key. Empty for an id that tritok did not make."""
        match = (_ITEM_ID if self.param == "input" else _RESPONSE_ID).fullmatch(self.id)
        return match[1] if match else ""

    def not_found(self, advice: str) -> ApiError:
        what = _NAMED_BY[self.param]
        message = f"The {what} {show(self.id)} in {self.place} was not found. {advice}"
        return ApiError(404, message, self.param, f"{what}_not_found".replace(" ", "_"))


class NotLoadedError(ApiError):
    """The request builds on stored responses. Its host loads `entries`, and reads it again with them."""

    entries: dict[str, Reference]


@dataclass
class ResponseRequest(ApiRequest):
    # By the name that the model sees.
    callees: dict[str, Callee] = field(default_factory=dict)
    # The conversation to store, as JSON. None if nothing may be stored.
    history: bytes | None = None
    packs_reasoning: bool = False


def read_response(source: bytes, stored: Mapping[str, bytes] | None = None) -> ResponseRequest:
    """`stored` has the entries that an earlier `NotLoadedError` asked for."""
    body = Body(source)
    given = dict(body.left)
    body.refuse_unsupported(_UNSUPPORTED)
    may_store = body.take("store", read_boolean) is not False
    if not given.get("previous_response_id"):
        body.require("input")
    previous = body.take("previous_response_id", read_text)
    items = _with_stored(previous, body.take("input", _items) or [], may_store, stored)

    tools = ToolList(body.client_names)
    body.take("tools", tools.add)
    _take_messages(body, items, tools)
    # A last message from the assistant is history here, and not the start of the reply.
    if not body.left.get("continue_final_message"):
        body.set_field("add_generation_prompt", True, "input")
    body.set_json("tools", tools.tools, "tools")
    if "tool_choice" in body.left:
        body.left["tool_choice"] = body.take("tool_choice", tools.choice)
    body.take_fields(SHARED_OPTIONS)
    body.take_fields((name, name, reader_for(FIELDS[name])) for name in ("tool_choice", "parallel_tool_calls"))
    body.take_fields([("max_output_tokens", "max_tokens", reader_for(FIELDS["max_tokens"]))])
    body.take_fields([("truncation", "truncate", _truncation), ("reasoning", "reasoning_effort", _effort)])
    body.client_names["reasoning_effort"] = "reasoning.effort"
    set_guide(body, body.take("text", _format), "text.format")
    take_logprobs_count(body)
    included = body.take("include", _included) or []
    if "message.output_text.logprobs" in included or "top_logprobs" in body.fields:
        body.set_field("logprobs", True, "include")
    stream = body.take("stream", read_boolean)
    body.refuse_misspelt(_LABELS)

    names = {
        name: own for n, (name, own) in enumerate(body.client_names.items()) if n < _MOST_PLACES or "[" not in name
    }
    request = ResponseRequest([body.fields], names, bool(stream), model=body.model, callees=tools.callees)
    request.left_out_tools = frozenset(filter(None, map(hosted_kind, tools.tools)))
    request.repeated = _repeated(given)
    request.packs_reasoning = "reasoning.encrypted_content" in included or not may_store
    if may_store:
        # The copy leaves behind the encoder's spare room, which the store would not count.
        request.history = bytes(memoryview(as_json_bytes("input", [item for _, item in items])))
    return request


def _items(key: str, value: Any) -> list[Json]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return read_objects(key, value)


def _with_stored(
    previous_id: bytes | None, items: list[Json], may_store: bool, stored: Mapping[str, bytes] | None
) -> list[tuple[str, Json]]:
    """The whole conversation, with each item's place in the request, and stored items in place of references."""
    placed = {f"input[{number}]": item for number, item in enumerate(items)}
    references = _item_references(placed, may_store)
    needed = {entry_name(reference.key, Section.OUTPUT): reference for reference in reversed(references)}
    history = []
    if previous_id:
        previous = Reference("previous_response_id", previous_id.decode())
        history = [entry_name(previous.key, section) for section in (Section.INPUT, Section.OUTPUT)]
        needed |= dict.fromkeys(history, previous)
    if not needed:
        return list(placed.items())
    if stored is None:
        place = next(iter(needed.values())).place
        error = NotLoadedError(400, f"{place} names a stored response, which only a gateway has. Send its items.")
        error.entries = needed
        raise error

    loaded = {name: json.loads(stored[name]) for name in needed}
    earlier = [item for name in history for item in loaded[name]]
    outputs = {entry_name(reference.key, Section.OUTPUT) for reference in references}
    by_id = {item["id"]: item for name in outputs for item in loaded[name]}
    for reference in references:
        if reference.id not in by_id:
            raise reference.not_found("Its response has no such item.")
        placed[reference.place] = by_id[reference.id]
    _restore_arguments(items, by_id.values())
    return [*((f"previous_response_id[{number}]", item) for number, item in enumerate(earlier)), *placed.items()]


def _restore_arguments(items: list[Json], stored_items: Iterable[Json]) -> None:
    """Gives a call the text that the model wrote, where the client has only written the same JSON anew."""
    written = {item["call_id"]: item["arguments"] for item in stored_items if item["type"] == "function_call"}
    for item in items:
        if item.get("type") == "function_call":
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                original = written.pop(item["call_id"])
                # Compared as text, since Python takes true for 1.
                if json.dumps(json.loads(original)) == json.dumps(json.loads(item["arguments"])):
                    item["arguments"] = original


def _item_references(placed: Mapping[str, Json], may_store: bool) -> list[Reference]:
    """An item may be named only once, so the conversation is never larger than the request and what it loads."""
    references: dict[str, Reference] = {}
    for place, item in placed.items():
        kind, item_id = item.get("type"), item.get("id")
        is_reference = kind == "item_reference" or (kind is None and "id" in item and "role" not in item)
        if kind == "reasoning" and may_store and not any(map(item.get, ("content", "summary", "encrypted_content"))):
            # Some clients send back only the id of their reasoning.
            is_reference = isinstance(item_id, str) and bool(_ITEM_ID.fullmatch(item_id))
        if not is_reference:
            continue
        if not isinstance(item_id, str):
            raise ApiError(400, f"{place}.id is {show(item_id)}, but must be the id of an item.", "input")
        if item_id in references:
            raise ApiError(400, f"{place} names the same item as {references[item_id].place}. Leave one out.", "input")
        if len(references) == _MOST_REFERENCES:
            message = f"input has over {_MOST_REFERENCES} item references. Send fewer, or use previous_response_id."
            raise ApiError(400, message, "input", cause="limit")
        references[item_id] = Reference(place, item_id)
    return list(references.values())


def _take_messages(body: Body, items: list[tuple[str, Json]], tools: ToolList) -> None:
    transcript = Transcript(tools, body.client_names)
    if instructions := body.take("instructions", read_text):
        transcript.append("instructions", {"role": "system", "content": instructions.decode()}, "")
    opening = len(transcript.messages)
    try:
        for place, item in items:
            transcript.add(place, item)
    except RequestError as error:
        refusal = as_api_error(error)
        refusal.param = "input"
        raise refusal from None
    if len(transcript.messages) == opening:
        raise ApiError(400, "input must be a string, or a list of at least one message.", "input")
    reasoning = body.left.get("reasoning")
    if isinstance(reasoning, dict) and reasoning.get("context") == "current_turn":
        transcript.drop_earlier_reasoning()
    body.set_json("messages", transcript.finished(), "input")


def _truncation(key: str, value: Any) -> bool:
    if value not in ("auto", "disabled"):
        refuse(key, value, "auto or disabled")
    return bool(value == "auto")


def _effort(key: str, value: Any) -> bytes | None:
    """Whatever summary it asks for, the reasoning comes whole."""
    effort = read_object(key, value).get("effort")
    if effort is None:
        return None
    return bytes(reader_for(FIELDS["reasoning_effort"])(f"{key}.effort", effort))


def _format(key: str, value: Any) -> Json | None:
    """As the chat API's `response_format`. `verbosity` is a hint that only OpenAI's own models take."""
    text = read_object(key, value)
    if text.get("format") is None:
        return None
    given = read_object(f"{key}.format", text["format"])
    return {"type": given.get("type"), "json_schema": given}


def _included(key: str, value: Any) -> list[Any]:
    """Beside log-probabilities and packed reasoning, it can name only what hosted tools make."""
    if not isinstance(value, list):
        refuse(key, value, "a list")
    return value


def _repeated(given: Json) -> Json:
    """What a response says about its request, which has been checked. Both schemas require all of it."""
    repeated: Json = {"background": False, "service_tier": "default", "tools": repeated_tools(given.get("tools", []))}
    for key, (kinds, default) in _REPEATED.items():
        repeated[key] = given[key] if isinstance(given.get(key), kinds) else default

    choice = given.get("tool_choice") or "auto"
    if isinstance(choice, dict):
        # Without the chat API's nesting, which is accepted too.
        kind = choice.get("type", "function")
        inner = choice.get(kind) if isinstance(kind, str) else None
        choice = {"type": kind} | (inner if isinstance(inner, dict) else choice)
        if kind == "allowed_tools":
            choice.setdefault("mode", "auto")
    repeated["tool_choice"] = choice

    reasoning, text = given.get("reasoning", {}), given.get("text", {})
    repeated["reasoning"] = {
        key: reasoning[key] if reasoning.get(key) in allowed else None
        for key, allowed in (("effort", _EFFORTS), ("summary", _SUMMARIES))
    }
    form = {key: value for key, value in (text.get("format") or {"type": "text"}).items() if value is not None}
    if form["type"] == "json_schema":
        form = {"name": "response", "description": "", "strict": False} | form
    repeated["text"] = {"format": form}
    if text.get("verbosity") in _VERBOSITIES:
        repeated["text"]["verbosity"] = text["verbosity"]
    for key, value in repeated.items():
        # The limit on prompts covers the instructions.
        if key != "instructions" and len(as_json_text(key, value)) > _MOST_REPEATED_BYTES:
            raise ApiError(400, f"{key} is over {_MOST_REPEATED_BYTES} bytes of JSON. Send less.", key, cause="limit")
    return repeated
