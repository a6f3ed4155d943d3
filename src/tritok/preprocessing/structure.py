"""Decides what structure a reply has: tool calls, reasoning, or text held to a guide."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Any

from tritok.checkpoint.fast import Ids
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.template import Message
from tritok.errors import RequestError
from tritok.plan import ReplyPlan
from tritok.preprocessing.guides import check_regex, check_schema
from tritok.preprocessing.messages import Conversation
from tritok.preprocessing.request import GUIDE_TYPES, Request
from tritok.preprocessing.values import parse_json, refuse
from tritok.settings import Settings

log = logging.getLogger(__name__)

# A format, what its templates contain, and what they do not: some newer ones put XML inside Hermes's tags.
_TOOL_FORMATS = (
    ("hermes", ("<tool_call>",), ("<arg_key>", "<function=")),
    ("mistral", ("[TOOL_CALLS]",), ()),
    ("llama3_json", ("<|start_header_id|>", '"parameters"'), ()),
)
_PROMPT_TAIL = 16


def tool_format(checkpoint: Checkpoint, settings: Settings, metadata_calls: bool) -> str:
    """The name of the parser for this model's tool calls, or "" if there is none."""
    if settings.tool_parser != "auto":
        return "" if settings.tool_parser == "none" else settings.tool_parser
    if metadata_calls:
        return "glm4"
    text = checkpoint.template.text(tools=True) if checkpoint.template else ""
    for name, needed, barred in _TOOL_FORMATS:
        if all(sign in text for sign in needed) and not any(sign in text for sign in barred):
            return name
    return ""


class Structure:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, metadata_calls: bool) -> None:
        self._settings = settings
        self._tokenizer = checkpoint.tokenizer
        self._tool_format = tool_format(checkpoint, settings, metadata_calls)
        in_template = checkpoint.template is not None and "think>" in checkpoint.template.text()
        self._reasons = settings.reasoning_parser == "think" or (settings.reasoning_parser == "auto" and in_template)
        self._warned = settings.tool_parser == "none"

    def offer_tools(self, request: Request, conversation: Conversation) -> Conversation:
        """With `tool_choice` none, the model is not shown the tools, so it writes no call."""
        return replace(conversation, tools=[]) if request.tool_choice == "none" else conversation

    def plan(
        self,
        request: Request,
        conversation: Conversation | None,
        ids: Ids,
        reply: ReplyPlan,
        options: dict[str, Any],
    ) -> None:
        """Sets the reply's parsers, and the engine's guide."""
        tools = conversation.tools if conversation else []
        guide = self._requested_guide(request)
        if request.tool_choice not in (None, "auto", "none"):
            if guide:
                raise RequestError("tool_choice forces a call, so it cannot be used with another guide. Choose one.")
            guide = ("json_schema", json.dumps(_forced_schema(request, tools, reply), ensure_ascii=False))
        if guide:
            options["guided_decoding_guide_type"] = guide[0]
            if guide[1]:
                options["guided_decoding_guide"] = guide[1]

        # A guide holds from the first token, so there is no reasoning and no markup to look for.
        if conversation and (reply.forced_call or not guide):
            reply.tool_names = [tool["function"]["name"] for tool in tools]
            reply.parallel_tool_calls = request.parallel_tool_calls
            # GLM's replies open with a line for a tool's name, even when it is empty.
            if tools or (self._tool_format == "glm4" and conversation.add_generation_prompt):
                reply.tool_parser = self._tool_format
            if tools and not (self._tool_format or reply.forced_call or self._warned):
                self._warned = True
                log.warning("No parser knows this template's tool calls, so they stay text. See --tool-parser.")
        if self._reasons and not guide and (conversation or self._settings.reasoning_parser == "think"):
            reply.reasoning = self._reasoning_state(conversation, ids)

    def _reasoning_state(self, conversation: Conversation | None, ids: Ids) -> str:
        if conversation and conversation.continue_final:
            said = json.dumps(conversation.messages[-1]["content"])
            if said.rfind("<think>") > said.rfind("</think>"):
                return "open"
        tail = self._tokenizer.decode(ids[-_PROMPT_TAIL:].tolist()).rstrip()
        if tail.endswith("<think>"):
            return "open"
        return "" if tail.endswith("</think>") else "possible"

    def _requested_guide(self, request: Request) -> tuple[str, str] | None:
        kind, guide = request.guided_decoding_guide_type or "", request.guided_decoding_guide or ""
        if not kind and not guide:
            return None
        # The engine ignores a type that it does not know.
        if kind not in GUIDE_TYPES:
            refuse("guided_decoding_guide_type", kind, f"one of {', '.join(GUIDE_TYPES)}")
        if kind == "json" and guide:
            raise RequestError("guided_decoding_guide has no effect with the type json. Use the type json_schema.")
        if kind != "json" and not guide:
            raise RequestError(f"guided_decoding_guide is missing. The type {kind} needs one.")
        if kind == "json_schema":
            check_schema("guided_decoding_guide", parse_json("guided_decoding_guide", guide, self._settings))
        elif kind == "regex":
            check_regex(guide)
        return kind, guide


def _forced_schema(request: Request, tools: list[Message], reply: ReplyPlan) -> Any:
    """The schema of one tool's arguments, or of a list of calls."""
    choice = request.tool_choice
    function = choice.get("function", choice) if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if choice != "required" and not isinstance(name, str):
        refuse("tool_choice", choice, 'auto, none, required, or {"type": "function", "function": {"name": ...}}')
    schemas = {
        tool["function"]["name"]: {
            "type": "object",
            **(tool["function"].get("parameters") or {"properties": {}}),
        }
        for tool in tools
    }
    if not schemas:
        raise RequestError("tool_choice asks for a call, but the request has no tools.")
    reply.forced_call = True
    for tool, schema in schemas.items():
        check_schema(f"The parameters of the tool {tool[:60]}", schema)
        if schema.get("properties") == {}:
            schema.setdefault("additionalProperties", False)
    if isinstance(name, str):
        if name not in schemas:
            refuse("The name in tool_choice", name, f"one of the tools: {', '.join(schemas)}")
        reply.forced_tool = name
        return schemas[name]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool}, "arguments": {"$ref": f"#/$defs/tool{n}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for n, tool in enumerate(schemas)
    ]
    definitions = {f"tool{n}": _rebase(schema, f"#/$defs/tool{n}") for n, schema in enumerate(schemas.values())}
    most = {} if request.parallel_tool_calls else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _rebase(schema: Any, root: str) -> Any:
    """A schema's references to its own parts, after it has moved to `root`."""
    if isinstance(schema, list):
        return [_rebase(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: root + value[1:] if key == "$ref" and isinstance(value, str) and value[:1] == "#" else _rebase(value, root)
        for key, value in schema.items()
    }
