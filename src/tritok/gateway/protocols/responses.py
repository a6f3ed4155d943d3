"""OpenAI's responses API: its requests as the fields of `/generate`, and events as its replies. Nothing is stored."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tritok.contract.fields import FIELDS
from tritok.contract.values import refuse
from tritok.errors import RequestError, show
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import ApiRequest, Body, read_boolean, read_object, read_objects, reader_for
from tritok.gateway.protocols.openai_replies import chat_logprobs
from tritok.gateway.protocols.openai_requests import SHARED_OPTIONS, set_guide, take_logprobs_count
from tritok.gateway.protocols.writer import Block, BlockWriter, Json, Kind
from tritok.postprocessing.tokens import ScoredToken
from tritok.preprocessing.chat.messages import OPENS_MESSAGE, parts_of

_SEND_HISTORY = "This server stores nothing, so send the earlier items in input, and set store to false."
# What cannot be honoured -> the values that ask for nothing, and what to do.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "previous_response_id": (("",), _SEND_HISTORY),
    "conversation": ((), _SEND_HISTORY),
    "prompt": ((), "This server stores no prompts. Use instructions."),
    "background": ((False,), "Use stream."),
    "context_management": (([],), "Set truncation to auto."),
    "moderation": ((), "Moderate in a plugin of the server."),
    "messages": ((), "Use input."),
    "n": ((1,), "Send several requests."),
    "response_format": ((), "Use text.format."),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), ((), "Use max_output_tokens.")),
}
# They cannot change the reply. `max_tool_calls` limits only hosted tools.
_LABELS = frozenset(
    (
        *("model", "user", "metadata", "service_tier", "safety_identifier", "store", "stream_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "max_tool_calls"),
    )
)
# A response repeats these, with these values where the request has none.
_REPEATED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
_REPEATED |= dict.fromkeys(("instructions", "temperature", "top_p", "max_output_tokens", "text", "reasoning"))

# What an item's id starts with, and what the events about its text do.
_NAMES = {
    Kind.REASONING: ("rs", "reasoning_text"),
    Kind.TEXT: ("msg", "output_text"),
    Kind.CALL: ("fc", "function_call_arguments"),
}


def read_response(source: bytes) -> ApiRequest:
    body = Body(source)
    repeated = {key: body.left.get(key, default) for key, default in _REPEATED.items()}
    body.refuse_unsupported(_UNSUPPORTED)
    body.require("input")
    body.set_json("messages", (body.take("instructions", _instructions) or []) + body.take("input", _messages), "input")
    # A last message from the assistant is history here, and not the start of the reply.
    if not body.left.get("continue_final_message"):
        body.set_field("add_generation_prompt", True, "input")
    body.set_json("tools", body.take("tools", _tools), "tools")
    body.take_fields(SHARED_OPTIONS)
    body.take_fields((name, name, reader_for(FIELDS[name])) for name in ("tool_choice", "parallel_tool_calls"))
    body.take_fields([("max_output_tokens", "max_tokens", reader_for(FIELDS["max_tokens"]))])
    body.take_fields([("truncation", "truncate", _truncation), ("reasoning", "reasoning_effort", _effort)])
    body.client_names["reasoning_effort"] = "reasoning.effort"
    set_guide(body, body.take("text", _format), "text.format")
    take_logprobs_count(body)
    if body.take("include", _includes_logprobs) or "top_logprobs" in body.fields:
        body.set_field("logprobs", True, "include")
    stream = body.take("stream", read_boolean)
    body.refuse_misspelt(_LABELS)
    return ApiRequest([body.fields], body.client_names, bool(stream), model=body.model, repeated=repeated)


def _instructions(key: str, value: Any) -> list[Json]:
    if not isinstance(value, str):
        refuse(key, value, "a string")
    if not value:
        return []
    return [{"role": "system", "content": value}]


def _messages(key: str, value: Any) -> list[Json]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages: list[Json] = []
    for number, item in enumerate(read_objects(key, value)):
        where, kind = f"{key}[{number}]", item.get("type", "message")
        if kind == "item_reference" or item.keys() == {"id"}:
            raise RequestError(f"{where} is an item_reference, which is not supported. {_SEND_HISTORY}", "unsupported")
        if kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _content(f"{where}.content", item.get("content"))})
        elif kind == "function_call_output":
            output = _content(f"{where}.output", item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        elif kind in ("message", "reasoning", "function_call"):
            _add_to_turn(messages, where, kind, item)
        else:
            message = f"{where} has the type {show(kind)}, which is not supported. Use messages and function calls."
            raise RequestError(message, "unsupported")
    if not messages:
        refuse(key, value, "a string, or a list of at least one item")
    return messages


def _add_to_turn(messages: list[Json], where: str, kind: str, item: Json) -> None:
    """One turn of the assistant is several items here: its reasoning, its words and each of its calls."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        turn.setdefault("tool_calls", []).append({"id": item.get("call_id"), "type": "function", "function": function})
    elif kind == "reasoning":
        parts = read_objects(f"{where}.content", item.get("content") or item.get("summary") or [])
        turn["content"] += [{"type": "reasoning", "text": part.get("text")} for part in parts]
    else:
        parts = parts_of(_content(f"{where}.content", item.get("content")))
        if parts and any(part.get("type") != "reasoning" for part in reversed(turn["content"])):
            parts[0] = parts[0] | {OPENS_MESSAGE: True}
        turn["content"] += parts


def _content(where: str, value: Any) -> Any:
    """Preprocessing reads this API's parts as they are."""
    if isinstance(value, str):
        return value
    for number, part in enumerate(read_objects(where, value)):
        if part.get("file_id") or part.get("type") == "input_file":
            message = f"{where}[{number}] is an input_file or has a file_id. Send text, or an image_url."
            raise RequestError(message, "unsupported")
    return value


def _tools(key: str, value: Any) -> list[Json]:
    tools = []
    for number, tool in enumerate(read_objects(key, value)):
        if tool.get("type") != "function":
            kind = show(tool.get("type"))
            message = f"{key}[{number}] has the type {kind}. This server hosts no tools, and takes only functions."
            raise RequestError(message, "unsupported")
        function = {name: part for name, part in tool.items() if name != "type" and part is not None}
        tools.append({"type": "function", "function": function.get("function", function)})
    return tools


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


def _includes_logprobs(key: str, value: Any) -> bool:
    """Whatever else it can name comes from a hosted tool, or from reasoning that is hidden."""
    if not isinstance(value, list):
        refuse(key, value, "a list")
    return "message.output_text.logprobs" in value


class ResponseWriter(BlockWriter):
    writes_empty_text = True

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._key, self._created = uuid.uuid4().hex, int(time.time())
        self._numbers = itertools.count()
        self._done_items: list[Json] = []

    def reply(self) -> Json:
        response = {"id": f"resp_{self._key}", "object": "response", "created_at": self._created, "model": self.model}
        response |= self.request.repeated
        response.update(status="in_progress", error=None, incomplete_details=None, usage=None, store=False)
        if self.last.finish_reason:
            response.update(status="completed", usage=self._usage())
        if self.last.finish_reason == "length":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        # Clients run every call that they find here.
        output = [item for item in self._done_items if item["type"] != "function_call" or item["status"] == "completed"]
        return response | {"output": output}

    def started(self) -> list[Json]:
        return [self._event(name, response=self.reply()) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind is Kind.CALL:
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._event("content_part.added", **self._place(block), part=_part(block)),
        ]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        event = self._event(f"{_NAMES[block.kind][1]}.delta", **self._place(block), delta=text)
        if block.kind is Kind.TEXT:
            event["logprobs"] = chat_logprobs(logprobs)
        return [event]

    def closed(self, block: Block) -> list[Json]:
        status = "completed"
        if not block.is_whole and (block.kind is Kind.CALL or self.last.finish_reason == "length"):
            status = "incomplete"
        self._done_items.append(self._item(block, status))
        done = self._event(f"{_NAMES[block.kind][1]}.done", **self._place(block))
        events = [done]
        if block.kind is Kind.CALL:
            done.update(name=block.call.name, arguments=block.text)
        else:
            done["text"] = block.text
            events.append(self._event("content_part.done", **self._place(block), part=_part(block)))
        if block.kind is Kind.TEXT:
            done["logprobs"] = chat_logprobs(block.logprobs)
        return [*events, self._event("output_item.done", output_index=block.index, item=self._done_items[-1])]

    def last_chunks(self) -> list[Json]:
        response = self.reply()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: ApiError) -> list[Json]:
        """The `openai` package raises for an event with the key `error`, and other clients for `response.failed`."""
        failed = self.reply() | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        details = error.body()
        event = {**details["error"], **details, "type": "error", "sequence_number": next(self._numbers)}
        return [event, self._event("failed", response=failed)]

    def _event(self, name: str, **values: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **values}

    def _item_id(self, block: Block) -> str:
        return f"{_NAMES[block.kind][0]}_{self._key}{block.index:04}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind is not Kind.CALL:
            place["content_index"] = 0
        return place

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _usage(self) -> Json:
        """The two details are required. Reasoning counts among the output tokens, but not by itself."""
        tally = self.tally
        return {
            "input_tokens": tally.input_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": tally.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tally.input_tokens + tally.output_tokens,
        }


def _part(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": chat_logprobs(block.logprobs)}
