"""Repairs what clients send back of earlier turns, where a template could not take it as it is."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.checks import parse_json
from tritok.errors import RequestError
from tritok.settings import Settings

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INSTRUCTING_ROLES = ("system", "developer")
_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")


def arguments_object(where: str, text: str, settings: Settings) -> dict[str, Any]:
    """Broken arguments count as none. The client sends them again on every turn, so a refusal would be for good."""
    with contextlib.suppress(ValueError, RecursionError):
        # Models put real line breaks inside strings.
        text = json.dumps(json.loads(text, strict=False))
    try:
        arguments = parse_json(where, text, settings)
    except RequestError as error:
        if error.cause == "limit":
            raise
        return {}
    if isinstance(arguments, dict):
        return arguments
    return {}


def with_usable_ids(messages: list[Message], forms: TemplateForms) -> list[Message]:
    """Swaps each id that the template would refuse for one of nine characters, in the call and in its result."""
    if not (forms.refuses_short_ids or forms.refuses_long_ids):
        return messages

    def usable(given: str) -> str:
        is_cut_by_template = len(given) > 9 and not forms.refuses_long_ids
        if is_cut_by_template or _NINE_CHARACTERS.fullmatch(given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    repaired = []
    # Without ids, results answer the calls in order.
    unanswered: list[str] = []
    for n, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [call | {"id": usable(call.get("id", f"{n}:{k}"))} for k, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": calls}
            unanswered = [call["id"] for call in reversed(calls)]
        elif isinstance(message.get("tool_call_id"), str):
            message = message | {"tool_call_id": usable(message["tool_call_id"])}
        elif message["role"] == "tool" and unanswered:
            message = message | {"tool_call_id": unanswered.pop()}
        repaired.append(message)
    return repaired


def with_developer_placed(messages: list[Message], forms: TemplateForms) -> list[Message]:
    """Where the template has no place for a developer message, all instructions become one message, in order."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    numbers = [n for n, message in enumerate(messages) if message["role"] in INSTRUCTING_ROLES]
    has_place = forms.takes_late_instructions
    if numbers[-1] == len(numbers) - 1:
        has_place = len(numbers) == 1 or forms.takes_two_instructions
    if not has_place:
        merged = messages[numbers[0]] | {
            "role": "system",
            "content": _joined([messages[n]["content"] for n in numbers]),
        }
        return [merged, *(message for message in messages if message["role"] not in INSTRUCTING_ROLES)]
    return [m | {"role": forms.developer_role} if m["role"] == "developer" else m for m in messages]


def _joined(contents: list[Any]) -> Any:
    parts: list[Message] = []
    for content in filter(None, contents):
        if parts:
            parts.append({"type": "text", "text": "\n\n"})
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        parts += content
    if not all("text" in part for part in parts):
        return parts
    text = "".join(part["text"] for part in parts)
    if any(isinstance(content, str) for content in contents):
        return text
    return [{"type": "text", "text": text}]


def with_reasoning_placed(message: Message, forms: TemplateForms) -> Message:
    """Puts a message's reasoning where the template looks for it."""
    thought = message.get("reasoning_content")
    if not thought:
        return message
    if forms.thinking_parts and message.get("thinking_in_parts"):
        content = message["content"] or []
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        return message | {"content": [{"type": "thinking", "thinking": thought}, *content]}
    if forms.refuses_words_beside_reasoning and message["content"] and "tool_calls" in message:
        # Such a template shows the words beside a call as reasoning.
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return rest | {"content": _joined([thought, message["content"]])}
    return message
