"""What `tool_choice` and `strict` ask of a reply's calls."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checks import refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.grammar.schemas import Schema
from tritok.preprocessing.guides import check_schema

# Keywords by which an object may have properties that its `properties` does not list.
_OPEN_ENDED = frozenset(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if", "minProperties"))


def forces_a_call(choice: Any) -> bool:
    return choice not in (None, "auto", "none")


def allowed_tools(choice: Any, tools: list[Message]) -> list[Message]:
    """The tools among which a forced call may choose."""
    function = None
    if isinstance(choice, dict):
        function = choice.get("function", choice)
    if choice != "required" and not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        refuse("tool_choice", choice, 'auto, none, required, or {"type": "function", "function": {"name": ...}}')
    if not tools:
        raise RequestError("tool_choice asks for a call, but the request has no tools.", fields=["tool_choice"])
    if function is None:
        return tools
    named = [tool for tool in tools if tool["function"]["name"] == function["name"]]
    if not named:
        names = ", ".join(tool["function"]["name"] for tool in tools)
        refuse("The name in tool_choice", function["name"], f"one of the tools: {names}", "tool_choice")
    return named


def strict_tools(tools: list[Message]) -> list[Message]:
    for n, tool in enumerate(tools):
        strict = tool["function"].get("strict")
        if strict is not None and not isinstance(strict, bool):
            refuse(f"tools[{n}].function.strict", strict, "true or false", "tools")
    return [tool for tool in tools if tool["function"].get("strict")]


def schemas_of(tools: Iterable[Message]) -> dict[str, Schema]:
    """The checked schema of each tool's arguments."""
    with blaming("tools"):
        return {tool["function"]["name"]: _arguments_schema(tool["function"]) for tool in tools}


def _arguments_schema(function: Message) -> Schema:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    where = f"The schema of {show(function['name'])} in tools"
    check_schema(where, schema)
    if schema["type"] != "object":
        refuse(where, schema, "of the type object")
    # A function takes no argument that it does not name.
    listed = schema.get("properties")
    if listed is not None and _OPEN_ENDED.isdisjoint(schema) and set(schema.get("required") or ()) <= set(listed):
        schema.setdefault("additionalProperties", False)
    return schema
