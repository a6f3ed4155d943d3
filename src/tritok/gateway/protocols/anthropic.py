"""Anthropic's messages API: its requests as the fields of `/generate`, and events as its replies."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from tritok.contract.values import refuse
from tritok.errors import RequestError, show
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import (
    ApiRequest,
    Body,
    read_boolean,
    read_object,
    read_objects,
    read_text,
    read_words,
)
from tritok.gateway.protocols.openai_requests import SHARED_OPTIONS, keys_for, set_guide
from tritok.gateway.protocols.writer import Block, BlockWriter, Json, Kind
from tritok.postprocessing.tokens import ScoredToken
from tritok.preprocessing.chat.messages import OPENS_MESSAGE

# What cannot be honoured -> the values that ask for nothing, and what to do.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "mcp_servers": (([],), "This server hosts no tools. Run them in the client."),
    "container": ((), "This server runs no code."),
    "compaction": ((), "Ask for a summary in a message."),
    "resumption": (({"type": "disabled"},), "To go on, send the reply back as the last message."),
    "response_format": ((), "Use output_config.format."),
    "n": ((1,), "Send several requests."),
}
# They cannot change the reply.
_LABELS = frozenset(("model", "metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"))
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and their key.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
# Clients drop reasoning that has no signature, in place of sending it back. Nothing checks this one.
_SIGNATURE = "dHJpdG9r"


def read_message(source: bytes) -> ApiRequest:
    body = Body(source)
    body.require("max_tokens")
    return _read(body)


def read_count_tokens(source: bytes) -> ApiRequest:
    return _read(Body(source))


def _read(body: Body) -> ApiRequest:
    if "thread" in body.left:
        raise _no_threads()
    body.refuse_unsupported(_UNSUPPORTED)
    body.require("messages")
    body.set_json("messages", (body.take("system", _system) or []) + body.take("messages", _messages), "messages")
    body.set_json("tools", body.take("tools", _tools), "tools")
    body.take_fields([*SHARED_OPTIONS, *keys_for("max_tokens"), ("stop_sequences", "stop_words", read_words)])
    if choice := body.take("tool_choice", read_object):
        body.set_json("tool_choice", _tool_choice(choice), "tool_choice")
        if choice.get("disable_parallel_tool_use") and "tools" in body.fields:
            body.set_field("parallel_tool_calls", False, "tool_choice")
    output = body.take("output_config", read_object) or {}
    _set_effort(body, body.take("thinking", read_object) or {}, output.get("effort"))
    if given := body.take("output_format", read_object) or output.get("format"):
        given = read_object("output_config.format", given)
        set_guide(body, {"type": given.get("type"), "json_schema": given}, "output_config.format")
    stream = body.take("stream", read_boolean)
    body.refuse_misspelt(_LABELS)
    return ApiRequest([body.fields], body.client_names, bool(stream), model=body.model)


def _no_threads() -> ApiError:
    """In a thread, a client sends only its new messages. With these details, the SDK's tool runner sends them all."""
    message = "thread is not supported. This server keeps no state, so send the whole conversation in messages."
    error = ApiError(400, message, "thread", "unsupported_parameter")
    error.details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return error


def _system(key: str, value: Any) -> list[Json]:
    if not value:
        return []
    return [{"role": "system", "content": _content(key, value)}]


def _messages(key: str, value: Any) -> list[Json]:
    messages: list[Json] = []
    for number, message in enumerate(read_objects(key, value)):
        where, role, content = f"{key}[{number}].content", message.get("role"), message.get("content")
        if role not in ("user", "assistant", "system"):
            refuse(f"{key}[{number}].role", role, "user or assistant")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        for place, block in enumerate(read_objects(where, content)):
            _add_block(messages, role, f"{where}[{place}]", block, opens_message=place == 0)
    if not messages:
        refuse(key, value, "a list of at least one message with content")
    return messages


def _add_block(messages: list[Json], role: str, where: str, block: Json, opens_message: bool) -> None:
    """Each result of a tool is a message of its own. Other messages of one role that follow each other are one."""
    if block.get("type") == "tool_result":
        content = _content(f"{where}.content", block.get("content") or "")
        messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
        if read_boolean(f"{where}.is_error", block.get("is_error") or False):
            messages[-1]["is_error"] = True
        return
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    turn = messages[-1]
    if block.get("type") == "tool_use":
        function = {"name": block.get("name"), "arguments": block.get("input")}
        turn.setdefault("tool_calls", []).append({"id": block.get("id"), "type": "function", "function": function})
        return
    part = _part(where, block)
    if opens_message and turn["content"]:
        part = part | {OPENS_MESSAGE: True}
    turn["content"].append(part)


def _content(where: str, value: Any) -> Any:
    if isinstance(value, str):
        return value
    return [_part(f"{where}[{place}]", block) for place, block in enumerate(read_objects(where, value))]


def _part(where: str, block: Json) -> Json:
    kind = block.get("type")
    if kind in ("text", "thinking", "redacted_thinking"):
        return block
    if kind not in ("image", "document"):
        raise RequestError(f"{where} has the type {show(kind)}, which is not supported. Leave it out.", "unsupported")
    source = read_object(f"{where}.source", block.get("source"))
    if (kind, source.get("type")) == ("document", "text"):
        heading: Json = {key: block[key] for key in ("title", "context") if key in block}
        return {"type": "document", "text": source.get("data"), **heading}
    if (kind, source.get("type")) == ("image", "url"):
        return {"type": "image_url", "image_url": {"url": source.get("url")}}
    if (kind, source.get("type")) == ("image", "base64"):
        return {"type": "image", "base64": source.get("data")}
    raise RequestError(
        f"{where} has a source of the type {show(source.get('type'))}, which is not supported. "
        "Send an image as base64 or a url, and a document as text.",
        "unsupported",
    )


def _tools(key: str, value: Any) -> list[Json]:
    tools = []
    for number, tool in enumerate(read_objects(key, value)):
        if tool.get("type") not in (None, "custom"):
            kind = show(tool["type"])
            message = f"{key}[{number}] has the type {kind}. This server hosts no tools; give it an input_schema."
            raise RequestError(message, "unsupported")
        given = {"name": tool.get("name"), "description": tool.get("description")}
        given |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
        tools.append({"type": "function", "function": {name: v for name, v in given.items() if v is not None}})
    return tools


def _tool_choice(choice: Json) -> Any:
    kind = str(choice.get("type"))
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if kind not in _TOOL_CHOICES:
        refuse("tool_choice.type", kind, "auto, any, tool or none")
    return _TOOL_CHOICES[kind]


def _set_effort(body: Body, thinking: Json, effort: Any) -> None:
    """`budget_tokens` is a target for the model, which has no way to be told it. `max_tokens` is the limit."""
    kind = thinking.get("type")
    if kind not in (None, "enabled", "adaptive", "disabled"):
        refuse("thinking.type", kind, "enabled, adaptive or disabled")
    if kind == "disabled":
        body.set_field("reasoning_effort", b"none", "thinking")
    elif effort is not None:
        body.set_field("reasoning_effort", read_text("output_config.effort", effort), "output_config.effort")
    elif kind:
        body.set_field("reasoning_effort", b"medium", "thinking")


class MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._id = f"msg_{uuid.uuid4().hex}"

    def reply(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(map(_written_block, self.blocks)), **self._ending(), "usage": self._usage()}

    def started(self) -> list[Json]:
        message = self.reply()
        message["usage"]["output_tokens"] = 0
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _written_block(block)}]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.REASONING:
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def last_chunks(self) -> list[Json]:
        if self.last.finish_reason != "length" and any(b.kind is Kind.CALL and not b.is_whole for b in self.blocks):
            # Anthropic's SDKs complete broken JSON, and would run half a call.
            message = "The model began a call and did not complete it. Send the request again, or force the call."
            raise ApiError(500, message)
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _ending(self) -> Json:
        if self.last.stop_string and self.last.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_string}
        return {"stop_reason": _STOP_REASONS.get(self.last.finish_reason), "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, the tokens from the cache are not among the input tokens."""
        cached = self.tally.cached_tokens
        usage = {"input_tokens": self.tally.input_tokens - (cached or 0), "output_tokens": self.tally.output_tokens}
        if cached is not None:
            usage["cache_read_input_tokens"] = cached
        return usage


def _written_block(block: Block) -> Json:
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is Kind.CALL:
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    content = {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.pieces:
        content["signature"] = _SIGNATURE
    return content


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
