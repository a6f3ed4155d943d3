"""Decides what structure a reply has: tool calls, reasoning, or text held to a guide."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from typing import Any

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.checks import parse_json, refuse
from tritok.errors import RequestError, show
from tritok.preprocessing.guides import argument_types, check_regex, check_schema
from tritok.preprocessing.messages import Conversation, text_of
from tritok.preprocessing.request import GUIDE_TYPES, Request
from tritok.prompt import ReplyPlan
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Each format, and what its templates contain. The first two put XML inside Hermes's tags.
_XML_FORMATS = {"glm45": ("<tool_call>", "<arg_key>"), "qwen3_xml": ("<tool_call>", "<function=")}
_TOOL_FORMATS = {
    **_XML_FORMATS,
    "hermes": ("<tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "llama3_json": ("<|start_header_id|>", '"parameters"'),
}
# Keywords by which an object may have properties that its `properties` does not list.
_OPEN_ENDED = frozenset(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if", "minProperties"))
_PROMPT_TAIL = 16


def tool_format(checkpoint: Checkpoint, settings: Settings, metadata_calls: bool) -> str:
    """The name of the parser for this model's tool calls, or "" if there is none."""
    if settings.tool_parser != "auto":
        return "" if settings.tool_parser == "none" else settings.tool_parser
    if metadata_calls:
        return "glm4"
    text = checkpoint.template.text(tools=True) if checkpoint.template else ""
    return next((name for name, signs in _TOOL_FORMATS.items() if all(sign in text for sign in signs)), "")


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
        elif guide and tools:
            raise RequestError(
                "guided_decoding_guide holds the whole reply, so none of the tools could be called. "
                "Leave one of the two out, or set tool_choice to none."
            )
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
            if reply.tool_parser in _XML_FORMATS:
                reply.argument_types = {
                    tool["function"]["name"]: argument_types(tool["function"].get("parameters") or {}) for tool in tools
                }
            if tools and not (self._tool_format or reply.forced_call or self._warned):
                self._warned = True
                log.warning("No parser knows this template's tool calls, so they stay text. See --tool-parser.")
        if self._reasons and not guide and (conversation or self._settings.reasoning_parser == "think"):
            reply.reasoning = self._reasoning_state(conversation, ids)

    def _reasoning_state(self, conversation: Conversation | None, ids: Ids) -> str:
        if conversation and conversation.continue_final:
            _, opened, thought = text_of(conversation.messages[-1]["content"]).rpartition("<think>")
            if opened and "</think>" not in thought:
                return "midway" if thought.strip() else "open"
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
            check_regex("guided_decoding_guide", guide)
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
        where = f"The schema of {show(tool)} in tools"
        check_schema(where, schema)
        if schema["type"] != "object":
            refuse(where, schema, "of the type object")
        # A function takes no argument that it does not name.
        listed = schema.get("properties")
        if listed is not None and _OPEN_ENDED.isdisjoint(schema) and set(schema.get("required") or ()) <= set(listed):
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
    # An `$id` would make a schema the root of its own references again.
    definitions = {
        f"tool{n}": _rebase({k: v for k, v in schema.items() if k not in ("$id", "$schema")}, f"#/$defs/tool{n}")
        for n, schema in enumerate(schemas.values())
    }
    most = {} if request.parallel_tool_calls else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _rebase(schema: Any, root: str) -> Any:
    """A schema's references to its own parts, after it has moved to `root`."""
    if isinstance(schema, list):
        return [_rebase(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebase(value, root) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target[:2] in ("#", "#/"):
        moved["$ref"] = root + target[1:]
    return moved
