"""`tool_choice` that demands a call -> the guide that holds the reply to one."""

from __future__ import annotations

import json
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checks import refuse
from tritok.errors import RequestError, blaming, show
from tritok.preprocessing.guides import Guide, check_schema
from tritok.preprocessing.request import Request

# Keywords by which an object may have properties that its `properties` does not list.
_OPEN_ENDED = frozenset(("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if", "minProperties"))


def forced_call_guide(request: Request, tools: list[Message]) -> Guide:
    """The reply is one named tool's arguments or, for `required`, a list of calls."""
    name = _chosen_name(request.tool_choice)
    if not tools:
        raise RequestError("tool_choice asks for a call, but the request has no tools.", fields=["tool_choice"])
    with blaming("tools"):
        schemas = {tool["function"]["name"]: _arguments_schema(tool["function"]) for tool in tools}
    if name is None:
        schema = _list_of_calls(schemas, request.parallel_tool_calls)
    elif name in schemas:
        schema = schemas[name]
    else:
        refuse("The name in tool_choice", name, f"one of the tools: {', '.join(schemas)}", "tool_choice")
    return Guide("json_schema", json.dumps(schema, ensure_ascii=False), forces_call=True, forced_tool=name or "")


def _chosen_name(choice: Any) -> str | None:
    """None for `required`, which leaves the choice to the model."""
    if choice == "required":
        return None
    function = None
    if isinstance(choice, dict):
        function = choice.get("function", choice)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        refuse("tool_choice", choice, 'auto, none, required, or {"type": "function", "function": {"name": ...}}')
    return str(function["name"])


def _arguments_schema(function: Message) -> dict[str, Any]:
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


def _list_of_calls(schemas: dict[str, Any], parallel: bool) -> dict[str, Any]:
    calls, definitions = [], {}
    for number, (tool, schema) in enumerate(schemas.items()):
        address = f"#/$defs/tool{number}"
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": tool}, "arguments": {"$ref": address}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
        # An `$id` would make a schema the root of its own references again.
        without_id = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
        definitions[f"tool{number}"] = _rebase(without_id, address)
    whole = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if not parallel:
        whole["maxItems"] = 1
    return whole | {"$defs": definitions}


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
