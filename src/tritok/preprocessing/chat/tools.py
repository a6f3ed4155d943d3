"""Normalisation: tools and calls as clients send them -> functions, and calls of functions."""

import json
import logging
import re
from functools import cache
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.contract.values import refuse

log = logging.getLogger(__name__)

# This key is true on a tool that the prompt shows, but that `allowed_tools` leaves out.
BARRED = "barred by tool_choice"

# The types of the tools that OpenAI and Anthropic run themselves, without a version or a variant.
_HOSTED = re.compile(
    r"(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp|advisor|tool_search)"
    r"(_\w*)?"
)


def hosted_kind(tool: Any) -> str:
    """Returns the kind of a tool that the server would have to run, such as `web_search`. Otherwise ""."""
    if not isinstance(tool, dict) or not isinstance(tool.get("type"), str) or tool.get("execution") == "client":
        return ""
    found = _HOSTED.fullmatch(tool["type"])
    return found[1] if found else ""


def name_of(tool: Any) -> str | None:
    """Returns the name in a tool or a `tool_choice`, whether it is nested, as in chat, or flat."""
    if isinstance(tool, dict):
        tool = tool.get("function", tool.get("custom", tool))
    if isinstance(tool, dict) and isinstance(tool.get("name"), str):
        return str(tool["name"])
    return None


def read_tools(items: list[Any], choice: Any) -> list[Message]:
    """Returns the tools as functions, without the hosted ones. `defer_loading` stays only where it can be honoured."""
    tools, hosted = [], set()
    for n, item in enumerate(items):
        if kind := hosted_kind(item):
            hosted.add(kind)
            log_left_out(kind)
        else:
            tools.append(_tool(f"tools[{n}]", item))
    # A deferred tool has to be found, through a search that the client runs.
    can_search = "tool_search" not in hosted and not all(map(is_deferred, tools))
    for tool in tools:
        if not (can_search and is_deferred(tool)) or name_of(tool) == name_of(choice):
            tool["function"].pop("defer_loading", None)
    return tools


def is_deferred(tool: Message) -> bool:
    return bool(tool["function"].get("defer_loading"))


@cache
def log_left_out(kind: str) -> None:
    """Logs once for each kind that `hosted_kind` returns."""
    log.warning("Requests offer the hosted tool %s. This server hosts no tools, so the model is not shown it.", kind)


def _tool(where: str, item: Any) -> Message:
    given = _named(where, item)
    function = {key: value for key, value in given.items() if value is not None}
    tool: Message = {"type": "function", "function": function}
    if given is item:
        function.pop("type", None)
        if function.pop(BARRED, False):
            tool[BARRED] = True
    else:
        tool = {key: value for key, value in item.items() if key != "custom"} | {"function": function}
        if "defer_loading" in tool:
            function["defer_loading"] = tool.pop("defer_loading")
    if not isinstance(function.get("description", ""), str):
        refuse(f"{where}.function.description", function["description"], "a string")
    if not isinstance(function.get("parameters") or {}, dict):
        refuse(f"{where}.function.parameters", function["parameters"], "a JSON schema object")
    for key in ("strict", "defer_loading"):
        if not isinstance(function.get(key) or False, bool):
            refuse(f"{where}.function.{key}", function[key], "true or false", "tools")
    if item.get("type") == "custom":
        return tool | {"type": "function", "function": _function_of_one_string(where, function)}
    return tool


def _function_of_one_string(where: str, custom: Message) -> Message:
    """A custom tool takes free text. The model is told its grammar, but is not held to it."""
    described = "The tool's whole input, as plain text."
    match custom.get("format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"grammar": {"syntax": str(syntax), "definition": str(rules)}} | {
            "syntax": str(syntax),
            "definition": str(rules),
        }:
            described += f" It must match this {syntax} grammar:\n{rules}"
        case other:
            refuse(f"{where}.format", other, "of the type text, or a grammar with a syntax and a definition")
    properties = {"input": {"type": "string", "description": described}}
    function = {key: custom[key] for key in ("name", "description", "defer_loading") if key in custom}
    return function | {"parameters": {"type": "object", "properties": properties, "required": ["input"]}}


def custom_input(arguments: str) -> str:
    """Returns the text of a custom tool's call. If the model wrote anything but one string, that is all its JSON."""
    try:
        values = list(json.loads(arguments).values())
    except (ValueError, AttributeError, RecursionError):
        return arguments
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return arguments


def read_call(where: str, item: Any) -> Message:
    given = _named(where, item)
    arguments = given.get("arguments")
    if item.get("type") == "custom":
        if not isinstance(given.get("input"), str):
            refuse(f"{where}.custom.input", given.get("input"), "a string")
        arguments = {"input": given["input"]}
    if arguments is not None and not isinstance(arguments, (str, dict)):
        refuse(f"{where}.function.arguments", arguments, "a JSON object, or one in a string")
    call = {} if item.get("id") is None else {"id": read_call_id(f"{where}.id", item["id"])}
    return call | {"type": "function", "function": {"name": given["name"], "arguments": arguments or {}}}


def read_call_id(where: str, value: Any) -> str:
    """Reads a call's id. Some clients number their calls."""
    if type(value) not in (str, int):
        refuse(where, value, "a string")
    return str(value)


def _named(where: str, item: Any) -> Message:
    """Returns the object that has a tool's or a call's name, which is the item itself where that is flat."""
    if not isinstance(item, dict):
        refuse(where, item, "an object with function.name")
    kind = item.get("type", "function")
    if kind not in ("function", "custom"):
        refuse(f"{where}.type", kind, '"function" or "custom"')
    named = item.get(kind, item)
    if not isinstance(named, dict) or not isinstance(named.get("name"), str) or not named["name"]:
        refuse(where, item, f"an object with {kind}.name")
    return named
