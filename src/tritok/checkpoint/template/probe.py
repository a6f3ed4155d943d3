"""Learns what a chat template expects and produces, by rendering small conversations."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from tritok.checkpoint.template.chat_template import ChatTemplate, Message
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.errors import RequestError

_ASKED, _SAID, _NAME, _VALUE = "7304918265", "5861207394", "tool4029183756", "9157360248"
_OPENS_REPLY = re.compile(r"\W*assistant\W*", re.IGNORECASE)
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


@dataclass(frozen=True)
class TemplateForms:
    """The forms that a template renders properly."""

    string_content: bool
    part_content: bool
    object_arguments: bool
    string_arguments: bool
    # What stands for no content beside tool calls: "" or None.
    empty_content: str | None
    # GLM-4's way: tools ride on a message, a call's name is `metadata`, and results are `observation`.
    metadata_calls: bool


def _render(template: ChatTemplate, messages: list[Message], tools: bool = False, prompt: bool = True) -> str:
    try:
        return template.render(messages, [_TOOL] if tools else None, prompt)
    except RequestError:
        return ""


def _say(role: str, text: str, as_string: bool) -> Message:
    return {"role": role, "content": text if as_string else [{"type": "text", "text": text}]}


def probe_forms(template: ChatTemplate, tools: bool) -> TemplateForms:
    as_parts = _render(template, [_say("user", _ASKED, False)], tools)
    parts = _ASKED in as_parts and not any(f"{q}text{q}: {q}{_ASKED}" in as_parts for q in "'\"")
    strings = not parts or _ASKED in _render(template, [_say("user", _ASKED, True)], tools)

    def call(arguments: Any, content: str | None) -> str:
        entry = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        reply = {"role": "assistant", "content": content, "tool_calls": [entry]}
        return _render(template, [_say("user", _ASKED, strings), reply], tools, prompt=False)

    arguments = {"key": _VALUE}
    as_text = json.dumps(arguments, separators=(",", ":"))
    empty = "" if _VALUE in call(arguments, "") + call(as_text, "") else None
    from_object, from_string = call(arguments, empty), call(as_text, empty)
    takes_string = as_text in from_string
    takes_object = _VALUE in from_object and not (takes_string and repr(arguments) in from_object)
    text = template.text(tools)
    return TemplateForms(
        string_content=strings,
        part_content=parts,
        object_arguments=takes_object or not takes_string,
        string_arguments=takes_string,
        empty_content=empty if takes_object or takes_string else "",
        metadata_calls="[gMASK]" in text and "metadata" in text and "tool_calls" not in text,
    )


def find_turn_end(template: ChatTemplate, tokenizer: Tokenizer) -> str | None:
    """The control token that follows an assistant's words: its own closer, or else the next turn's opener."""
    strings = probe_forms(template, tools=False).string_content
    turns = [_say("user", _ASKED, strings), _say("assistant", _SAID, strings), _say("user", _ASKED, strings)]
    for messages in (turns[:2], turns):
        _, found, after = _render(template, messages, prompt=False).rpartition(_SAID)
        match = tokenizer.control.match(after.lstrip()) if found else None
        # Some templates open another assistant turn whether or not they are asked to.
        if match and not _OPENS_REPLY.fullmatch(match[0]):
            return match[0]
    return None
