"""What `tool_choice` and `strict` ask of a reply's calls."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.contract.values import refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.chat.tools import BARRED, hosted_kind, name_of
from tritok.preprocessing.guides.requested import check_schema, check_strict_cost, with_known_draft
from tritok.preprocessing.guides.shapes import Schema
from tritok.preprocessing.request import Request
from tritok.support.passed import Passed

_STRICT_SCHEMAS = Passed()
# Keywords by which an object may have properties that its `properties` does not list.
_OPEN_ENDED = frozenset(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if", "minProperties"))


def forces_a_call(choice: Any) -> bool:
    return choice not in (None, "auto", "none")


def allowed_tools(choice: Any, tools: list[Message]) -> list[Message]:
    """The tools among which a forced call may choose."""
    name = name_of(choice)
    if choice != "required" and name is None:
        refuse("tool_choice", choice, 'auto, none, required, or {"type": "function", "function": {"name": ...}}')
    if not tools:
        raise RequestError(
            "tool_choice asks for a call, but the request has no tools that the client runs.", fields=["tool_choice"]
        )
    if name is None:
        return tools
    named = [tool for tool in tools if tool["function"]["name"] == name]
    if not named:
        names = ", ".join(tool["function"]["name"] for tool in tools)
        refuse("The name in tool_choice", name, f"one of the tools: {names}", "tool_choice")
    return named


def strict_schemas(tools: list[Message]) -> dict[str, Schema]:
    """The schema of each `strict` tool, as its client wrote it, which every call must fit."""
    schemas = {}
    for tool in tools:
        function = tool["function"]
        if function.get("strict"):
            schema = schemas[function["name"]] = with_known_draft(_given_schema(function))
            if json.dumps(schema) not in _STRICT_SCHEMAS:
                with blaming("tools"):
                    _check_tool_schema(function, schema)
                    check_strict_cost(_schema_name(function), schema)
                remember_strict(schema)
    return schemas


def remember_strict(schema: Schema) -> None:
    """Notes that a schema from `strict_schemas` has passed its checks."""
    _STRICT_SCHEMAS.add(json.dumps(schema))


def schemas_of(tools: Iterable[Message]) -> dict[str, Schema]:
    """The checked schema of each tool's arguments, for a guide."""
    with blaming("tools"):
        return {tool["function"]["name"]: _arguments_schema(tool["function"]) for tool in tools}


def _schema_name(function: Message) -> str:
    return f"The schema of {show(function['name'])} in tools"


def _given_schema(function: Message) -> Schema:
    return {"type": "object", **(function.get("parameters") or {"properties": {}, "additionalProperties": False})}


def _check_tool_schema(function: Message, schema: Schema) -> None:
    check_schema(_schema_name(function), schema)
    if schema["type"] != "object":
        refuse(_schema_name(function), schema, "of the type object")


def _arguments_schema(function: Message) -> Schema:
    schema = _given_schema(function)
    if json.dumps(schema) not in _STRICT_SCHEMAS:
        _check_tool_schema(function, schema)
    # A function takes no argument that it does not name.
    listed = schema.get("properties")
    if listed is not None and _OPEN_ENDED.isdisjoint(schema) and set(schema.get("required") or ()) <= set(listed):
        schema.setdefault("additionalProperties", False)
    return schema


def with_allowed_tools(request: Request) -> Request:
    """Marks the tools that `allowed_tools` leaves out, which stay in the prompt. Refuses to force a hosted tool."""
    choice = request.tool_choice
    if not isinstance(choice, dict):
        return request
    if choice.get("type") != "allowed_tools":
        _refuse_hosted(choice, request.tools or [])
        return request
    # OpenAI's chat API nests these, and its responses API does not.
    allowed = choice.get("allowed_tools", choice)
    is_valid = isinstance(allowed, dict) and isinstance(allowed.get("tools"), list)
    if not is_valid or allowed.get("mode", "auto") not in ("auto", "required"):
        refuse("tool_choice", choice, "allowed_tools with a mode, auto or required, and a list of tools")
    offered = {name_of(tool) for tool in request.tools or []}
    names = [name_of(tool) for tool in allowed["tools"] if not hosted_kind(tool)]
    for name in names:
        if name is None or name not in offered:
            refuse("A name in tool_choice", name, "that of one of the tools", "tool_choice")
    # A tool without a name stays, to be refused as such.
    kept = {*names, None}
    tools = [tool if name_of(tool) in kept else tool | {BARRED: True} for tool in request.tools or []]
    return replace(request, tools=tools, tool_choice=allowed.get("mode", "auto"))


def _refuse_hosted(choice: dict[str, Any], tools: list[Any]) -> None:
    name = name_of(choice)
    chosen = [tool for tool in tools if name and name_of(tool) == name] or [choice]
    if all(map(hosted_kind, chosen)):
        raise RequestError(
            f"tool_choice forces the hosted tool {hosted_kind(chosen[0])}, and this server hosts no tools. "
            "Offer a function that the client runs.",
            "unsupported",
            fields=["tool_choice"],
        )


def names_only_these(choice: Any, tools: list[Any]) -> bool:
    """Whether every tool that a `tool_choice` names is among `tools`."""
    if not isinstance(choice, dict):
        return True
    named = [choice]
    allowed = choice.get("allowed_tools", choice)
    if isinstance(allowed, dict) and isinstance(allowed.get("tools"), list):
        named = allowed["tools"]
    return {name_of(tool) for tool in named} <= {None, *map(name_of, tools)}
