"""Normalisation: messages as clients send them -> a `Conversation`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.contract.values import over_limit, refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.chat.tools import BARRED, read_call, read_call_id, read_tools
from tritok.preprocessing.media.parts import KINDS, read_part
from tritok.preprocessing.request import Request
from tritok.settings import Settings
from tritok.support.work_budget import before_work

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INSTRUCTING_ROLES = ("system", "developer")
# The key under which a message keeps its index in the request, for errors. The template does not see it.
POSITION = "position in the request"
# Where a protocol makes one turn of several messages, this key is true on the first part of each later one.
OPENS_MESSAGE = "opens_message"
# A document's keys, and their labels in the prompt.
HEADINGS = {"title": "Title", "origin": "Source", "context": "Context"}

_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_FILE_PARTS = ("file", "input_file")
_RESERVED_VARIABLES = ("messages", "tools", "chat_template", "tokenize", "raise_exception")


@dataclass
class Conversation:
    """Each message has a `role`, and a `content` that is a string or a list of typed parts.

    A part has a `text`, or the `source` of an image or a clip, or is a `tool_reference` with a `name`. A document may
    also have the keys of `HEADINGS`. Keys that were null are gone, and each tool call has a `type` and a `function`.
    Reasoning is under `reasoning_content` and `thinking`.
    """

    messages: list[Message]
    # The tools that the model may call. After the steps, they are those that the template gets.
    tools: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    # The reply carries on the last message, which is the assistant's.
    continue_final: bool = False
    # Where `allowed_tools` leaves some out: all the tools, and the names of those left out.
    shown_tools: list[Message] = field(default_factory=list)
    barred_tools: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class AcceptedMedia:
    """The kind of media that a model takes, if any, and what to say of every other part."""

    kind: str = ""
    otherwise: str = "this model takes only text"


_ONLY_TEXT = AcceptedMedia()


def read_conversation(request: Request, settings: Settings, accepted: AcceptedMedia = _ONLY_TEXT) -> Conversation:
    assert request.messages is not None
    for name, items in (("messages", request.messages), ("tools", request.tools or [])):
        if len(items) > settings.max_messages:
            raise over_limit(f"The number of {name}", len(items), settings.max_messages, "--max-messages", name)
    before_work(20 * (len(request.messages) + len(request.tools or ())))
    messages = [_message(f"messages[{n}]", item, accepted) for n, item in enumerate(request.messages)]
    tools = read_tools(request.tools or [], request.tool_choice)

    variables = dict(request.chat_template_kwargs or {})
    for key in _RESERVED_VARIABLES:
        if key in variables:
            raise RequestError(f"chat_template_kwargs cannot set {key}. Remove it.", fields=["chat_template_kwargs"])
    add_prompt = _switch("add_generation_prompt", request.add_generation_prompt, variables)
    continues = _switch("continue_final_message", request.continue_final_message, variables)
    # Mistral's and DeepSeek's clients say on the last message itself whether it is the start of the reply.
    is_prefix = messages[-1].pop("prefix", True)
    if not isinstance(is_prefix, bool):
        refuse(f"messages[{len(messages) - 1}].prefix", is_prefix, "true or false")
    can_continue = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    with blaming("continue_final_message"):
        if continues and add_prompt:
            raise RequestError("continue_final_message and add_generation_prompt are both true. Choose one.")
        if continues and not can_continue:
            raise RequestError("continue_final_message needs a last message from the assistant, without tool calls.")
    if continues is None:
        continues = can_continue and is_prefix and add_prompt is None
    if add_prompt is None:
        add_prompt = not continues
    conversation = Conversation(messages, [], variables, add_prompt, continues)
    for tool in tools:
        if tool.pop(BARRED, False):
            conversation.barred_tools.append(tool["function"]["name"])
            conversation.shown_tools = tools
        else:
            conversation.tools.append(tool)
    return conversation


def _switch(name: str, given: bool | None, variables: dict[str, Any]) -> bool | None:
    """A switch that clients send as a field, or among the template's variables."""
    inner = variables.pop(name, None)
    if inner is not None and (type(inner) is not bool or given not in (None, inner)):
        refuse(f"chat_template_kwargs.{name}", inner, f"true or false, and agree with {name}")
    return given if inner is None else inner


def _message(where: str, item: Any, accepted: AcceptedMedia) -> Message:
    if not isinstance(item, dict):
        refuse(where, item, "an object with a role and content")
    message = {key: value for key, value in item.items() if value is not None}
    if not isinstance(message.get("role"), str):
        refuse(f"{where}.role", message.get("role"), "system, developer, user, assistant or tool")
    if message["role"] == "tool":
        _check_result(where, message)
    calls = message.pop("tool_calls", [])
    if "function_call" in message:
        calls = calls or [{"function": message["function_call"]}]
        del message["function_call"]
    if not isinstance(calls, list) or (calls and message["role"] != "assistant"):
        refuse(f"{where}.tool_calls", calls, "a list, on a message from the assistant")
    if calls:
        message["tool_calls"] = [read_call(f"{where}.tool_calls[{n}]", call) for n, call in enumerate(calls)]

    if message["role"] == "assistant" and isinstance(message.get("content"), list):
        _take_thinking_parts(where, message)
    for key in REASONING_KEYS:
        if key in message:
            if not isinstance(message[key], str):
                refuse(f"{where}.{key}", message[key], "a string")
            message.setdefault("reasoning_content", message[key])
            message.setdefault("thinking", message[key])

    may_be_empty = message["role"] == "assistant" or "tools" in message or message.get("is_error")
    content = message.get("content", message.get("refusal", "") if may_be_empty else None)
    if isinstance(content, list):
        read = _result_part if message["role"] == "tool" else _part
        content = [read(f"{where}.content[{n}]", part, accepted) for n, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        refuse(f"{where}.content", content, "a string or a list of parts")
    message["content"] = content
    return message


def _check_result(where: str, message: Message) -> None:
    if "tool_call_id" in message:
        message["tool_call_id"] = read_call_id(f"{where}.tool_call_id", message["tool_call_id"])
    if not isinstance(message.get("name", ""), str):
        refuse(f"{where}.name", message["name"], "a string")
    if not isinstance(message.get("is_error", False), bool):
        refuse(f"{where}.is_error", message["is_error"], "true or false")


def _take_thinking_parts(where: str, message: Message) -> None:
    """Anthropic's and Mistral's clients send reasoning back as a part of the content."""
    thoughts, others = [], []
    for n, part in enumerate(message["content"]):
        if not isinstance(part, dict) or part.get("type") not in _THINKING_PARTS:
            others.append(part)
        elif part["type"] != "redacted_thinking":
            thought = part.get(part["type"]) or part.get("text") or ""
            if isinstance(thought, list):
                inner = f"{where}.content[{n}].{part['type']}"
                thought = _plain_text(inner, thought)
            if not isinstance(thought, str):
                refuse(f"{where}.content[{n}].{part['type']}", thought, "a string or a list of text parts")
            thoughts.append(thought)
    message["content"] = others
    if any(thoughts):
        message.setdefault("reasoning_content", "\n".join(thoughts))


def _plain_text(where: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        refuse(where, content, "a string or a list of text parts")
    texts = []
    for n, part in enumerate(content):
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case _:
                refuse(f"{where}[{n}]", part, "a text part")
    return "\n".join(texts)


def _result_part(where: str, part: Any, accepted: AcceptedMedia) -> Message:
    """Media that the model cannot take becomes a note. A result stays in the history, so a refusal would be final."""
    match part:
        case {"type": str(kind)} if kind in _FILE_PARTS or KINDS.get(kind, accepted.kind) != accepted.kind:
            what = KINDS.get(kind, "file")
            return {"type": "text", "text": f"[The {what} in this result was left out: this model cannot take it.]"}
    return _part(where, part, accepted)


def _part(where: str, part: Any, accepted: AcceptedMedia) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        refuse(where, part, "an object with a type")
    kind = part.get("type", "text" if "text" in part else None)
    if kind == "tool_reference":
        name = part.get("tool_name", part.get("name"))
        if not isinstance(name, str):
            refuse(where, part, "a tool_reference with the name of a tool")
        return {"type": kind, "name": name}
    if kind == "search_result":
        kind = "document"
        part = part | {"text": _plain_text(f"{where}.content", part.get("content")), "origin": part.get("source")}
    if kind not in (*_TEXT_PARTS, "refusal", "document"):
        if isinstance(kind, str) and KINDS.get(kind) == accepted.kind:
            return read_part(where, part, accepted.kind)
        raise RequestError(f"{where} has the type {show(kind)}, but {accepted.otherwise}. Leave that part out.")
    if kind == "document" and "text" not in part and "content" in part:
        part = part | {"text": _plain_text(f"{where}.content", part["content"])}
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(part.get(key), str):
        refuse(f"{where}.{key}", part.get(key), "a string")
    text = {"type": "text", "text": part[key]}
    if part.get(OPENS_MESSAGE):
        text[OPENS_MESSAGE] = True
    if kind != "document":
        return text
    heading = {name: part[name] for name in HEADINGS if part.get(name) is not None}
    for name, value in heading.items():
        if not isinstance(value, str):
            refuse(f"{where}.{name}", value, "a string")
    return text | {"type": "document", **heading}


def parts_of(content: str | list[Message]) -> list[Message]:
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": "text", "text": content}]


def text_of(content: str | list[Message]) -> str:
    """Returns a content's text, with nothing between its parts, as a template that takes parts writes it."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def append_text(content: Any, text: str) -> Any:
    """`content` with `text` after its last words."""
    if isinstance(content, str):
        return content + text
    last = max((n for n, part in enumerate(content) if "text" in part), default=None)
    if last is None:
        return [*content, {"type": "text", "text": text}]
    return [{**part, "text": part["text"] + text} if n == last else part for n, part in enumerate(content)]


def join_contents(contents: Sequence[str | list[Message]], separator: str) -> str | list[Message]:
    """Makes one content of several, with `separator` between them. It is a string if all its parts are text."""
    parts = _join_texts([part for one in contents for part in _join_texts(parts_of(one), "\n")], separator)
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _join_texts(parts: list[Message], separator: str) -> list[Message]:
    """Makes one part of each run of text parts."""
    joined: list[Message] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        if is_text:
            joined.append({"type": "text", "text": separator.join(part["text"] for part in run if part["text"])})
        else:
            joined += run
    return joined
