"""Normalisation: messages as clients send them -> a `Conversation`."""

from dataclasses import dataclass, field
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.contract.values import over_limit, refuse
from tritok.errors import RequestError, blaming, show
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

_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_RESERVED_VARIABLES = ("messages", "tools", "chat_template", "tokenize", "raise_exception")


@dataclass
class Conversation:
    """Each message has a `role`, and a `content` that is a string or a list of typed parts.

    A part has either a `text`, or the `source` of an image or a clip. A document may also have `title` and `context`.
    Keys that were null are gone, and each tool call has an `id`, a `type` and a `function`. Reasoning is under
    `reasoning_content` and `thinking`, and `thinking_in_parts` is set if the client had it in the content.
    """

    messages: list[Message]
    tools: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    # The reply carries on the last message, which is the assistant's.
    continue_final: bool = False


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
    before_work(30 * (len(request.messages) + len(request.tools or ())))
    messages = [_message(f"messages[{n}]", item, accepted) for n, item in enumerate(request.messages)]
    tools = [_tool(f"tools[{n}]", item) for n, item in enumerate(request.tools or [])]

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
    return Conversation(messages, tools, variables, add_prompt, continues)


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
        message["tool_calls"] = [_call(f"{where}.tool_calls[{n}]", call) for n, call in enumerate(calls)]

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
        content = [_part(f"{where}.content[{n}]", part, accepted) for n, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        refuse(f"{where}.content", content, "a string or a list of parts")
    message["content"] = content
    return message


def _check_result(where: str, message: Message) -> None:
    if "tool_call_id" in message:
        message["tool_call_id"] = _call_id(f"{where}.tool_call_id", message["tool_call_id"])
    if not isinstance(message.get("name", ""), str):
        refuse(f"{where}.name", message["name"], "a string")
    if not isinstance(message.get("is_error", False), bool):
        refuse(f"{where}.is_error", message["is_error"], "true or false")


def _call_id(where: str, value: Any) -> str:
    """Reads a call's id. Some clients number their calls."""
    if type(value) not in (str, int):
        refuse(where, value, "a string")
    return str(value)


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
                thought = "\n".join(_part(inner, item, _ONLY_TEXT)["text"] for item in thought)
            if not isinstance(thought, str):
                refuse(f"{where}.content[{n}].{part['type']}", thought, "a string or a list of text parts")
            thoughts.append(thought)
    message["content"] = others
    if any(thoughts):
        message.setdefault("reasoning_content", "\n".join(thoughts))
        message["thinking_in_parts"] = True


def _part(where: str, part: Any, accepted: AcceptedMedia) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        refuse(where, part, "an object with a type")
    kind = part.get("type", "text" if "text" in part else None)
    if kind not in (*_TEXT_PARTS, "refusal", "document"):
        if isinstance(kind, str) and KINDS.get(kind) == accepted.kind:
            return read_part(where, part, accepted.kind)
        raise RequestError(f"{where} has the type {show(kind)}, but {accepted.otherwise}. Leave that part out.")
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(part.get(key), str):
        refuse(f"{where}.{key}", part.get(key), "a string")
    text = {"type": "text", "text": part[key]}
    if part.get(OPENS_MESSAGE):
        text[OPENS_MESSAGE] = True
    if kind != "document":
        return text
    heading = {name: part[name] for name in ("title", "context") if part.get(name) is not None}
    for name, value in heading.items():
        if not isinstance(value, str):
            refuse(f"{where}.{name}", value, "a string")
    return text | {"type": "document", **heading}


def _function(where: str, item: Any) -> Message:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        refuse(where, item, "an object with function.name")
    if item.get("type", "function") != "function":
        refuse(f"{where}.type", item["type"], '"function"')
    return function


def _call(where: str, item: Any) -> Message:
    function = _function(where, item)
    arguments = function.get("arguments")
    if arguments is not None and not isinstance(arguments, (str, dict)):
        refuse(f"{where}.function.arguments", arguments, "a JSON object, or one in a string")
    call = {} if item.get("id") is None else {"id": _call_id(f"{where}.id", item["id"])}
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def _tool(where: str, item: Any) -> Message:
    function = _function(where, item)
    if not isinstance(function.get("parameters") or {}, dict):
        refuse(f"{where}.function.parameters", function["parameters"], "a JSON schema object")
    if function is item:
        return {"type": "function", "function": {key: value for key, value in item.items() if key != "type"}}
    return dict(item)


def parts_of(content: str | list[Message]) -> list[Message]:
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": "text", "text": content}]


def text_of(content: str | list[Message]) -> str:
    """Returns a content's text, with nothing between its parts, as a template that takes parts writes it."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
