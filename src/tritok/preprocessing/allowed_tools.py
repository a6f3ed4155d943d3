"""A `tool_choice` of the type `allowed_tools`, which narrows a request's tools."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tritok.contract.values import refuse
from tritok.preprocessing.request import Request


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
