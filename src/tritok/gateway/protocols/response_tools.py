"""The responses API's tools as one flat list, and the way back from the name in a model's call to its tool."""

from typing import Any, NamedTuple

from tritok.contract.values import refuse
from tritok.errors import RequestError
from tritok.gateway.protocols.body import read_object, read_objects
from tritok.gateway.protocols.writer import Json

_SEARCH = "tool_search"
# These say how a tool is run, which only its client needs to know.
_FOR_CLIENT = ("type", "allowed_callers", "async", "output_schema", "execution")
_LONGEST_NAMESPACE = 256
_MOST_NAMES = 20_000


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    # `function`, `custom` or `tool_search`.
    kind: str = "function"


def is_run_by_client(tool: Json) -> bool:
    if tool.get("type") == _SEARCH:
        return tool.get("execution") == "client"
    return tool.get("type") in ("function", "custom", "namespace")


class ToolList:
    """Chat templates have no namespaces. So a tool keeps its plain name, unless another tool has that already."""

    def __init__(self, client_names: dict[str, str]) -> None:
        """Adds each tool's place in the client's request to `client_names`."""
        self.tools: list[Json] = []
        # By the name that the model sees.
        self.callees: dict[str, Callee] = {}
        self._client_names = client_names
        self._has_search = False
        # By namespace and name: the name that the model sees, and the tool's number.
        self._shown: dict[tuple[str, str], str] = {}
        self._numbers: dict[tuple[str, str], int] = {}

    def add(self, where: str, tools: Any, deferred: bool = False) -> list[str]:
        """Returns the names that the model sees. A tool that is added again keeps its place in the list."""
        tools = read_objects(where, tools)
        for tool in tools:
            self._has_search |= tool.get("type") == _SEARCH
            if tool.get("type") in ("function", "custom") and isinstance(tool.get("name"), str):
                self.shown_name(tool["name"])
        names = []
        for number, tool in enumerate(tools):
            place = f"{where}[{number}]"
            if tool.get("type") == "namespace":
                names += self._add_namespace(place, tool, deferred)
            elif is_run_by_client(tool):
                names.append(self._add_tool(place, tool, "", deferred))
            else:
                self._client_names[f"tools[{len(self.tools)}]"] = place
                self.tools.append(tool)
        return names

    def shown_name(self, name: str, namespace: str = "") -> str:
        """The name by which the model knows a tool. The first to ask for a plain name keeps it."""
        if (namespace, name) not in self._shown:
            if len(self._shown) == _MOST_NAMES:
                raise RequestError(f"The request names over {_MOST_NAMES} tools. Send fewer.", "limit")
            shown = name
            if shown in self.callees:
                shown = f"{namespace or 'functions'}__{name}"
            while shown in self.callees:
                shown += f"_{len(self.callees)}"
            self._shown[namespace, name] = shown
            self.callees[shown] = Callee(name, namespace)
        return self._shown[namespace, name]

    def choice(self, key: str, value: Any) -> Any:
        """A `tool_choice`, with the names that the model sees."""
        if not isinstance(value, dict):
            return value
        if value.get("type") == "allowed_tools" and "tools" in value:
            return value | {"tools": [self._chosen(tool) for tool in read_objects(f"{key}.tools", value["tools"])]}
        return self._chosen(value)

    def _chosen(self, tool: Json) -> Json:
        name = tool.get("name")
        if tool.get("type") == _SEARCH and ("", _SEARCH) in self._numbers:
            return {"type": "function", "name": self.shown_name(_SEARCH)}
        if isinstance(name, str) and (namespace := read_namespace("tool_choice.namespace", tool.get("namespace"))):
            return {"type": tool.get("type"), "name": self.shown_name(name, namespace)}
        return tool

    def _add_namespace(self, where: str, group: Json, deferred: bool) -> list[str]:
        namespace = read_namespace(f"{where}.name", group.get("name"))
        if not namespace:
            refuse(f"{where}.name", group.get("name"), "a name")
        members = read_objects(f"{where}.tools", group.get("tools"))
        names = []
        for number, tool in enumerate(members):
            place = f"{where}.tools[{number}]"
            if tool.get("type") not in ("function", "custom"):
                refuse(f"{place}.type", tool.get("type"), "function or custom")
            names.append(self._add_tool(place, tool, namespace, deferred))
        if names and group.get("description"):
            # The model reads it once, after the description of the namespace's first tool.
            first = self.tools[self._numbers[namespace, self.callees[names[0]].name]]
            definition = first.get("function", first)
            about = f"About {namespace} ({', '.join(names)}): {group['description']}"
            definition["description"] = f"{definition.get('description', '')}\n\n{about}".lstrip()
        return names

    def _add_tool(self, where: str, tool: Json, namespace: str, deferred: bool) -> str:
        kind = tool["type"]
        given = _definition(where, tool)
        definition = {key: value for key, value in given.items() if key not in _FOR_CLIENT and value is not None}
        if kind == _SEARCH:
            definition = {"name": _SEARCH} | definition
        name = definition.get("name")
        if not isinstance(name, str) or not name:
            refuse(f"{where}.name", name, "a name")
        shown = definition["name"] = self.shown_name(name, namespace)
        self.callees[shown] = Callee(name, namespace, kind)

        # Without a search, the model could never find a tool that the client defers.
        deferred |= bool(definition.pop("defer_loading", False)) and self._has_search
        number = self._numbers.setdefault((namespace, name), len(self.tools))
        if number < len(self.tools):
            earlier = self.tools[number]
            deferred = bool(earlier.get("function", earlier).get("defer_loading"))
        if deferred:
            definition["defer_loading"] = True
        flat = {"type": "function", "function": definition}
        if kind == "custom":
            flat = {"type": "custom", **definition}
        self.tools[number : number + 1] = [flat]
        self._client_names[f"tools[{number}]"] = self._client_names[f"tools[{number}].function"] = where
        return shown


def read_namespace(where: str, value: Any) -> str:
    if value is not None and (not isinstance(value, str) or len(value) > _LONGEST_NAMESPACE):
        refuse(where, value, f"a name of at most {_LONGEST_NAMESPACE} characters")
    return value or ""


def repeated_tools(tools: list[Json]) -> list[Json]:
    """The tools that the model could call, with every key that a response must have."""
    repeated = []
    for tool in filter(is_run_by_client, tools):
        required: Json = {}
        if tool["type"] == "function":
            required = {"description": None, "parameters": None, "strict": False}
        elif tool["type"] == "namespace":
            required = {"description": ""}
        given = {key: value for key, value in _definition("tools", tool).items() if value is not None}
        repeated.append({"type": tool["type"]} | required | given)
    return repeated


def _definition(where: str, tool: Json) -> Json:
    """Some clients nest it under the tool's type, as the chat API does."""
    return read_object(f"{where}.{tool['type']}", tool.get(tool["type"], tool))
