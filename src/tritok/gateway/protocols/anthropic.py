"""Anthropic's messages API: its requests as the fields of `/generate`, and events as its replies."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from tritok.contract.values import integer, refuse
from tritok.errors import RequestError, show
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import (
    ApiRequest,
    Body,
    from_check,
    read_boolean,
    read_object,
    read_objects,
    read_text,
    read_words,
)
from tritok.gateway.protocols.openai_requests import SHARED_OPTIONS, keys_for, set_guide
from tritok.gateway.protocols.packed_reasoning import pack_reasoning, unpack_reasoning
from tritok.gateway.protocols.writer import Block, BlockWriter, Json, Kind
from tritok.postprocessing.tokens import ScoredToken
from tritok.preprocessing.chat.messages import OPENS_MESSAGE
from tritok.preprocessing.chat.tools import hosted_kind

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
# A function's keys, and Anthropic's names for them.
_TOOL_KEYS = {key: key for key in ("name", "description", "parameters", "strict", "defer_loading")}
_TOOL_KEYS["parameters"] = "input_schema"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and their key.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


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
    history = _History(body)
    body.take("system", history.add_system)
    body.take("messages", history.add_messages)
    if kept_turns := body.take("context_management", _kept_thinking):
        history.clear_thinking(kept_turns)
    body.set_json("messages", history.messages, "messages")
    tools = _take_tools(body)
    body.take_fields([*SHARED_OPTIONS, *keys_for("max_tokens"), ("stop_sequences", "stop_words", read_words)])
    if choice := body.take("tool_choice", read_object):
        body.set_json("tool_choice", _tool_choice(choice), "tool_choice")
        if choice.get("disable_parallel_tool_use") and "tools" in body.fields:
            body.set_field("parallel_tool_calls", False, "tool_choice")
    output = body.take("output_config", read_object) or {}
    if output.get("task_budget"):
        message = "output_config.task_budget is not supported. Use max_tokens, or thinking.budget_tokens."
        raise ApiError(400, message, "output_config.task_budget", "unsupported_parameter")
    thinking = body.take("thinking", read_object) or {}
    _set_effort(body, thinking, history.effort or output.get("effort"))
    if given := body.take("output_format", read_object) or output.get("format"):
        given = read_object("output_config.format", given)
        set_guide(body, {"type": given.get("type"), "json_schema": given}, "output_config.format")
    stream = body.take("stream", read_boolean)
    body.refuse_misspelt(_LABELS)
    request = ApiRequest([body.fields], body.client_names, bool(stream), model=body.model)
    request.left_out_tools = frozenset(filter(None, map(hosted_kind, tools)))
    request.omits_reasoning = thinking.get("display") == "omitted"
    return request


def _no_threads() -> ApiError:
    """In a thread, a client sends only its new messages. With these details, the SDK's tool runner sends them all."""
    message = "thread is not supported. This server keeps no state, so send the whole conversation in messages."
    error = ApiError(400, message, "thread", "unsupported_parameter")
    error.details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return error


class _History:
    """Collects the messages, and tells `client_names` where in the request each came from."""

    def __init__(self, body: Body) -> None:
        self.messages: list[Json] = []
        # A system message may change the effort for the turns after it.
        self.effort: Any = None
        self._names = body.client_names

    def add_system(self, key: str, value: Any) -> None:
        if value:
            self._add(key, {"role": "system", "content": _content(key, value)}, content=key)

    def add_messages(self, key: str, value: Any) -> None:
        start = len(self.messages)
        for number, message in enumerate(read_objects(key, value)):
            where, role, content = f"{key}[{number}]", message.get("role"), message.get("content")
            if role not in ("user", "assistant", "system"):
                refuse(f"{where}.role", role, "user, assistant or system")
            output = read_object(f"{where}.output_config", message.get("output_config") or {})
            self.effort = output.get("effort") or self.effort
            if isinstance(content, str):
                content = [{"type": "text", "text": content}]
            for place, block in enumerate(read_objects(f"{where}.content", content)):
                # Messages of one role that follow each other are one, but for the results of tools.
                if block.get("type") == "tool_result":
                    self._add_result(f"{where}.content[{place}]", block)
                    continue
                if len(self.messages) == start or self.messages[-1]["role"] != role or (role, place) == ("system", 0):
                    self._add(where, {"role": role, "content": []})
                self._add_to_turn(f"{where}.content[{place}]", block, opens_message=place == 0)
        if len(self.messages) == start:
            refuse(key, value, "a list of at least one message with content")

    def clear_thinking(self, kept_turns: int) -> None:
        """Drops the reasoning of all but the assistant's last turns. One turn spans its calls and their results."""
        turns, is_in_turn = 0, False
        for message in reversed(self.messages):
            if message["role"] == "user":
                is_in_turn = False
            elif message["role"] == "assistant":
                turns += not is_in_turn
                is_in_turn = True
                for part in message["content"]:
                    if turns > kept_turns and part["type"] == "thinking":
                        part["thinking"] = ""

    def _add(self, where: str, message: Json, **places: str) -> None:
        """`places` has the client's names for the message's keys."""
        ours = f"messages[{len(self.messages)}]"
        self._names[ours] = where
        self._names.update({f"{ours}.{key}": place for key, place in places.items()})
        self.messages.append(message)

    def _add_result(self, where: str, block: Json) -> None:
        content = _content(f"{where}.content", block.get("content") or "", in_result=True)
        result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        if read_boolean(f"{where}.is_error", block.get("is_error") or False):
            result["is_error"] = True
        self._add(where, result, tool_call_id=f"{where}.tool_use_id")

    def _add_to_turn(self, where: str, block: Json, opens_message: bool) -> None:
        turn, ours = self.messages[-1], f"messages[{len(self.messages) - 1}]"
        if block.get("type") == "tool_use":
            calls = turn.setdefault("tool_calls", [])
            ours += f".tool_calls[{len(calls)}]"
            self._names.update({ours: where, f"{ours}.function.arguments": f"{where}.input"})
            function = {"name": block.get("name"), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
            return
        part = _part(where, block)
        if opens_message and turn["content"]:
            part = part | {OPENS_MESSAGE: True}
        self._names[f"{ours}.content[{len(turn['content'])}]"] = where
        turn["content"].append(part)


def _content(where: str, value: Any, in_result: bool = False) -> Any:
    if isinstance(value, str):
        return value
    return [_part(f"{where}[{place}]", block, in_result) for place, block in enumerate(read_objects(where, value))]


def _part(where: str, block: Json, in_result: bool = False) -> Json:
    kind = block.get("type")
    if kind == "thinking":
        thinking = block.get("thinking") or unpack_reasoning(f"{where}.signature", block.get("signature"))
        return {"type": kind, "thinking": thinking}
    if kind in ("text", "redacted_thinking", "tool_reference", "search_result"):
        return block
    if kind not in ("image", "document"):
        raise RequestError(f"{where} has the type {show(kind)}, which is not supported. Leave it out.", "unsupported")
    source = read_object(f"{where}.source", block.get("source"))
    heading: Json = {key: block[key] for key in ("title", "context") if key in block}
    match kind, source.get("type"):
        case "document", "text":
            return {"type": "document", "text": source.get("data"), **heading}
        case "document", "content":
            return {"type": "document", "content": source.get("content"), **heading}
        case "image", "url":
            return {"type": "image_url", "image_url": {"url": source.get("url")}}
        case "image", "base64":
            return {"type": "image", "base64": source.get("data")}
    if in_result:
        # Preprocessing writes a note in its place.
        return {"type": "file"}
    raise RequestError(
        f"{where} has a source of the type {show(source.get('type'))}, which is not supported. "
        "Send an image as base64 or a url, and a document as text.",
        "unsupported",
    )


def _tool(where: str, tool: Json) -> Json:
    if hosted_kind(tool):
        return tool
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            f"{where} has the type {show(tool['type'])}, which only Anthropic's models know. "
            "Leave the type out, and give it an input_schema.",
            "unsupported",
        )
    function = {ours: tool[theirs] for ours, theirs in _TOOL_KEYS.items() if tool.get(theirs) is not None}
    if (examples := tool.get("input_examples")) and isinstance(function.get("description", ""), str):
        listed = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{function.get('description', '')}\n\n{listed}".lstrip()
    return {"type": "function", "function": function}


def _take_tools(body: Body) -> list[Json]:
    def read(key: str, value: Any) -> list[Json]:
        return [_tool(f"{key}[{number}]", tool) for number, tool in enumerate(read_objects(key, value))]

    tools: list[Json] = body.take("tools", read) or []
    body.set_json("tools", tools, "tools")
    for where in (f"tools[{number}]" for number in range(len(tools))):
        body.client_names.update({f"{where}.function": where, f"{where}.function.parameters": f"{where}.input_schema"})
    return tools


def _kept_thinking(key: str, value: Any) -> int | None:
    """Returns how many of the assistant's turns keep their reasoning. None stands for all."""
    kept = None
    for number, edit in enumerate(read_objects(f"{key}.edits", read_object(key, value).get("edits") or [])):
        where = f"{key}.edits[{number}]"
        if not str(edit.get("type")).startswith("clear_thinking_"):
            message = f"{where} has the type {show(edit.get('type'))}, which is not supported."
            raise RequestError(f"{message} Shorten the conversation in the client.", "unsupported")
        keep = edit.get("keep") or {"value": 1}
        if keep not in ("all", {"type": "all"}):
            kept = from_check(integer(1))(f"{where}.keep.value", read_object(f"{where}.keep", keep).get("value"))
    return kept


def _tool_choice(choice: Json) -> Any:
    kind = str(choice.get("type"))
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if kind not in _TOOL_CHOICES:
        refuse("tool_choice.type", kind, "auto, any, tool or none")
    return _TOOL_CHOICES[kind]


def _set_effort(body: Body, thinking: Json, effort: Any) -> None:
    kind = thinking.get("type")
    if kind not in (None, "enabled", "adaptive", "disabled"):
        refuse("thinking.type", kind, "enabled, adaptive or disabled")
    if kind == "enabled" and thinking.get("budget_tokens") is not None:
        budget = from_check(integer(0))("thinking.budget_tokens", thinking["budget_tokens"])
        body.set_field("thinking_token_budget", budget, "thinking.budget_tokens")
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
        return head | {"content": list(map(self._written, self.blocks)), **self._ending(), "usage": self._usage()}

    def started(self) -> list[Json]:
        message = self.reply()
        message["usage"].update(output_tokens=0, output_tokens_details={"thinking_tokens": 0})
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._written(block)}]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        if block.kind is Kind.REASONING and self.request.omits_reasoning:
            return []
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.REASONING:
            return [_delta(block, {"type": "signature_delta", "signature": pack_reasoning(block.text)}), stop]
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
        usage: Json = {"input_tokens": self.tally.input_tokens - (cached or 0)}
        usage["output_tokens"] = self.tally.output_tokens
        usage["output_tokens_details"] = {"thinking_tokens": self.tally.reasoning_tokens}
        if cached is not None:
            usage["cache_read_input_tokens"] = cached
        return usage

    def _written(self, block: Block) -> Json:
        if block.kind is Kind.TEXT:
            return {"type": "text", "text": block.text}
        if block.kind is Kind.CALL:
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        content = {"type": "thinking", "thinking": "", "signature": ""}
        if block.pieces:
            content["signature"] = pack_reasoning(block.text)
        if not self.request.omits_reasoning:
            content["thinking"] = block.text
        return content


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
