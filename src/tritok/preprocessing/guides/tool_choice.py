"""What `tool_choice` and `strict` ask of a reply's calls."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.contract.values import refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.guides.requested import check_schema, check_strict_cost, with_known_draft
from tritok.preprocessing.guides.shapes import Schema
from tritok.preprocessing.request import Request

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


def strict_schemas(tools: list[Message]) -> dict[str, Schema]:
    """The schema of each `strict` tool, as its client wrote it, which every call must fit."""
    schemas = {}
    for n, tool in enumerate(tools):
        function = tool["function"]
        strict = function.get("strict")
        if strict is not None and not isinstance(strict, bool):
            refuse(f"tools[{n}].function.strict", strict, "true or false", "tools")
        if strict:
            with blaming("tools"):
                schema = schemas[function["name"]] = with_known_draft(_written_schema(function))
                check_strict_cost(_schema_name(function), schema)
    return schemas


def schemas_of(tools: Iterable[Message]) -> dict[str, Schema]:
    """The checked schema of each tool's arguments, for a guide."""
    with blaming("tools"):
        return {tool["function"]["name"]: _arguments_schema(tool["function"]) for tool in tools}


def _schema_name(function: Message) -> str:
    return f"The schema of {show(function['name'])} in tools"


def _written_schema(function: Message) -> Schema:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}, "additionalProperties": False})}
    check_schema(_schema_name(function), schema)
    if schema["type"] != "object":
        refuse(_schema_name(function), schema, "of the type object")
    return schema


def _arguments_schema(function: Message) -> Schema:
    schema = _written_schema(function)
    # A function takes no argument that it does not name.
    listed = schema.get("properties")
    if listed is not None and _OPEN_ENDED.isdisjoint(schema) and set(schema.get("required") or ()) <= set(listed):
        schema.setdefault("additionalProperties", False)
    return schema


def with_allowed_tools(request: Request) -> Request:
    """The model is shown only the allowed tools, as it is shown none for `none`."""
    choice = request.tool_choice
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return request
    # OpenAI's chat API nests these, and its responses API does not.
    allowed = choice.get("allowed_tools", choice)
    is_valid = isinstance(allowed, dict) and isinstance(allowed.get("tools"), list)
    if not is_valid or allowed.get("mode", "auto") not in ("auto", "required"):
        refuse("tool_choice", choice, "allowed_tools with a mode, auto or required, and a list of tools")
    offered = {_name_of(tool) for tool in request.tools or []}
    names = [_name_of(tool) for tool in allowed["tools"]]
    for name in names:
        if name is None or name not in offered:
            refuse("A name in tool_choice", name, "that of one of the tools", "tool_choice")
    # A tool without a name stays, to be refused as such.
    kept = {*names, None}
    tools = [tool for tool in request.tools or [] if _name_of(tool) in kept]
    return replace(request, tools=tools, tool_choice=allowed.get("mode", "auto"))


def names_only_these(choice: Any, tools: list[Any]) -> bool:
    """Whether every tool that a `tool_choice` names is among `tools`."""
    if not isinstance(choice, dict):
        return True
    named = [choice]
    allowed = choice.get("allowed_tools", choice)
    if isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
        named = allowed["tools"]
    return {_name_of(tool) for tool in named} <= {None, *map(_name_of, tools)}


def _name_of(tool: Any) -> str | None:
    if isinstance(tool, dict):
        tool = tool.get("function", tool)
    if isinstance(tool, dict) and isinstance(tool.get("name"), str):
        return str(tool["name"])
    return None
