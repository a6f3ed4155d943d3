"""Decides what structure a reply has: tool calls, reasoning, or text held to a guide."""

from __future__ import annotations

import logging
from dataclasses import replace

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.errors import RequestError
from tritok.formats.calls import CALL_FORMATS, find_call_format
from tritok.formats.reasoning import REASONING_FORMATS, find_reasoning_format
from tritok.preprocessing.encode import Chat
from tritok.preprocessing.forced_calls import forced_call_guide
from tritok.preprocessing.guides import Guide, argument_types, requested_guide
from tritok.preprocessing.messages import Conversation, text_of
from tritok.preprocessing.request import Request
from tritok.prompt import ReplyPlan
from tritok.settings import Settings

log = logging.getLogger(__name__)

# How many of a prompt's last ids can hold a marker of reasoning and the white space after it.
_PROMPT_TAIL = 16


class ReplyPlanner:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, chat: Chat | None) -> None:
        self._settings = settings
        self._tokenizer = checkpoint.tokenizer
        with_tools = without_tools = ""
        if checkpoint.template:
            with_tools, without_tools = checkpoint.template.text(tools=True), checkpoint.template.text()
        metadata_calls = chat is not None and chat.metadata_calls
        # The names of the model's formats; empty where it has none.
        self.call_format = _chosen(settings.tool_parser, find_call_format(with_tools, metadata_calls))
        self._reasoning_format = _chosen(settings.reasoning_parser, find_reasoning_format(without_tools))
        self._warned = settings.tool_parser == "none"

    def guide(self, request: Request, conversation: Conversation | None) -> Guide:
        """The client's own guide, or one that forces a call."""
        tools = []
        if conversation:
            tools = conversation.tools
        guide = requested_guide(request, self._settings)
        if request.tool_choice not in (None, "auto", "none"):
            if guide:
                raise RequestError(
                    "tool_choice forces a call, so it cannot be used with another guide. Choose one.",
                    fields=["tool_choice"],
                )
            return forced_call_guide(request, tools)
        if guide and tools:
            raise RequestError(
                "guided_decoding_guide holds the whole reply, so none of the tools could be called. "
                "Leave one of the two out, or set tool_choice to none.",
                fields=["guided_decoding_guide"],
            )
        return guide

    def with_parsers(
        self, reply: ReplyPlan, request: Request, conversation: Conversation | None, ids: Ids, guide: Guide
    ) -> ReplyPlan:
        """A guide holds from the first token, so with one there is no reasoning and no markup to look for."""
        if conversation and (guide.forces_call or not guide):
            reply = self._with_calls(reply, request, conversation, guide)
        # A `text_input` may be anything, so its reply is searched for reasoning only where the operator says so.
        may_reason = conversation is not None or self._settings.reasoning_parser != "auto"
        if self._reasoning_format and may_reason and not guide:
            start = self._reasoning_start(conversation, ids)
            if start:
                reply = replace(reply, reasoning_parser=self._reasoning_format, reasoning_start=start)
        return reply

    def _with_calls(self, reply: ReplyPlan, request: Request, conversation: Conversation, guide: Guide) -> ReplyPlan:
        functions = [tool["function"] for tool in conversation.tools]
        reply = replace(
            reply,
            tool_names=[function["name"] for function in functions],
            parallel_tool_calls=request.parallel_tool_calls,
            forced_call=guide.forces_call,
            forced_tool=guide.forced_tool,
        )
        known = CALL_FORMATS.get(self.call_format)
        if known is None:
            if functions and not guide.forces_call and not self._warned:
                self._warned = True
                log.warning("No parser knows this template's tool calls, so they stay text. See --tool-parser.")
            return reply
        if functions or (known.name_line and conversation.add_generation_prompt):
            reply.tool_parser = self.call_format
        if known.needs_types:
            reply.argument_types = {
                function["name"]: argument_types(function.get("parameters") or {}) for function in functions
            }
        return reply

    def _reasoning_start(self, conversation: Conversation | None, ids: Ids) -> str:
        """As `ReplyPlan.reasoning_start`. Empty where the prompt has closed the block."""
        markers = REASONING_FORMATS[self._reasoning_format]
        if conversation and conversation.continue_final:
            _, opened, thought = text_of(conversation.messages[-1]["content"]).rpartition(markers.opener)
            if opened and markers.closer not in thought:
                if thought.strip():
                    return "midway"
                return "open"
        tail = self._tokenizer.decode(ids[-_PROMPT_TAIL:].tolist()).rstrip()
        if tail.endswith(markers.opener):
            return "open"
        if tail.endswith(markers.closer):
            return ""
        return "possible"


def _chosen(flag: str, found: str) -> str:
    """The format that a parser's flag stands for, given the one that was found in the template."""
    if flag == "auto":
        return found
    if flag == "none":
        return ""
    return flag
