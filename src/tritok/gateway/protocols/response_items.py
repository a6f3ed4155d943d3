"""The items of a responses API request -> chat messages."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tritok.contract.values import refuse
from tritok.errors import RequestError, show
from tritok.gateway.protocols.body import read_objects
from tritok.gateway.protocols.packed_reasoning import unpack_reasoning
from tritok.gateway.protocols.response_tools import ToolList, read_namespace
from tritok.gateway.protocols.writer import Json
from tritok.preprocessing.chat.messages import OPENS_MESSAGE, parts_of

NO_COMPACTION = "This server has no compaction. Summarise the conversation in the client, or set truncation to auto."


class Transcript:
    """One turn of the assistant is several items: its reasoning, its words and each of its calls."""

    def __init__(self, tools: ToolList, client_names: dict[str, str]) -> None:
        """Adds the tools that items bring to `tools`, and each message's place in the request to `client_names`."""
        self.messages: list[Json] = []
        self._tools, self._client_names = tools, client_names
        self._has_turn = False
        # By the numbers of a message and of its part: the words that carry that part on.
        self._later_words = defaultdict[tuple[int, int], list[str]](list)

    def add(self, where: str, item: Json) -> None:
        kind = item.get("type") or "message"
        if kind in ("compaction", "compaction_trigger"):
            raise RequestError(f"{where} has the type {show(kind)}. {NO_COMPACTION}", "unsupported")
        if not isinstance(kind, str) or kind not in _READERS:
            message = f"{where} has the type {show(kind)}, which is not supported. Use messages and tool calls."
            raise RequestError(message, "unsupported")
        _READERS[kind](self, where, item)

    def append(self, where: str, message: Json, content_key: str = ".content") -> None:
        place = f"messages[{len(self.messages)}]"
        self._client_names[place], self._client_names[f"{place}.content"] = where, where + content_key
        self.messages.append(message)

    def drop_earlier_reasoning(self) -> None:
        """Keeps only the reasoning that follows the user's last message."""
        last = max((n for n, message in enumerate(self.messages) if message["role"] == "user"), default=0)
        for message in self.messages[:last]:
            message.pop("reasoning_content", None)

    def _message(self, where: str, item: Json) -> None:
        content = _content(f"{where}.content", item.get("content"))
        if item.get("role") != "assistant":
            self.append(where, {"role": item.get("role"), "content": content})
            return
        turn, parts = self._turn(where), [dict(part) for part in parts_of(content)]
        if "tool_calls" in turn and turn["content"] and _carries_on(turn["content"][-1], parts):
            self._later_words[len(self.messages) - 1, len(turn["content"]) - 1].append(parts[0]["text"])
            return
        place = f"messages[{len(self.messages) - 1}].content"
        for number in range(len(parts)):
            self._client_names[f"{place}[{len(turn['content']) + number}]"] = f"{where}.content[{number}]"
        if parts and turn["content"]:
            parts[0][OPENS_MESSAGE] = True
        turn["content"] += parts

    def _reasoning(self, where: str, item: Json) -> None:
        texts = _texts(f"{where}.content", item.get("content"))
        if not any(texts):
            texts = [unpack_reasoning(f"{where}.encrypted_content", item.get("encrypted_content"))]
        if not any(texts):
            texts = _texts(f"{where}.summary", item.get("summary"))
        turn = self._turn(where)
        if any(texts):
            turn.setdefault("reasoning_content", []).extend(texts)

    def _function_call(self, where: str, item: Json) -> None:
        self._add_call(where, item, "function", {"name": self._name(where, item), "arguments": item.get("arguments")})

    def _custom_call(self, where: str, item: Json) -> None:
        self._add_call(where, item, "custom", {"name": self._name(where, item), "input": item.get("input")})

    def _search_call(self, where: str, item: Json) -> None:
        arguments = item.get("arguments")
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._add_call(where, item, "function", {"name": self._tools.shown_name("tool_search"), "arguments": arguments})

    def _result(self, where: str, item: Json) -> None:
        output = item.get("output")
        if not isinstance(output, str):
            output = read_objects(f"{where}.output", output)
        self._add_result(where, item, output)

    def _search_result(self, where: str, item: Json) -> None:
        names = self._tools.add(f"{where}.tools", item.get("tools"), deferred=True)
        self._add_result(where, item, _references(names) or "No tool was found.")

    def _additional_tools(self, where: str, item: Json) -> None:
        """Once the model has replied, new tools are shown in their place, so that the prompt's start stays the same."""
        names = self._tools.add(f"{where}.tools", item.get("tools"), deferred=self._has_turn)
        if names and self._has_turn:
            self.append(where, {"role": "developer", "content": _references(names)}, ".tools")

    def _turn(self, where: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.append(where, {"role": "assistant", "content": []})
        self._has_turn = True
        return self.messages[-1]

    def _name(self, where: str, item: Json) -> str:
        name = item.get("name")
        if not isinstance(name, str) or not name:
            refuse(f"{where}.name", name, "the name of a tool")
        return self._tools.shown_name(name, read_namespace(f"{where}.namespace", item.get("namespace")))

    def _add_call(self, where: str, item: Json, kind: str, call: Json) -> None:
        calls = self._turn(where).setdefault("tool_calls", [])
        place = f"messages[{len(self.messages) - 1}].tool_calls[{len(calls)}]"
        self._client_names.update({place: where, f"{place}.{kind}": where, f"{place}.id": f"{where}.call_id"})
        calls.append({"id": item.get("call_id"), "type": kind, kind: call})

    def _add_result(self, where: str, item: Json, content: Any) -> None:
        self._client_names[f"messages[{len(self.messages)}].tool_call_id"] = f"{where}.call_id"
        self.append(where, {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}, ".output")

    def finished(self) -> list[Json]:
        """The messages, with the texts that came in pieces joined."""
        for (number, part), words in self._later_words.items():
            self.messages[number]["content"][part]["text"] += "".join(words)
        for message in self.messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        return self.messages


_READERS: dict[str, Callable[[Transcript, str, Json], None]] = {
    "message": Transcript._message,
    "reasoning": Transcript._reasoning,
    "function_call": Transcript._function_call,
    "custom_tool_call": Transcript._custom_call,
    "tool_search_call": Transcript._search_call,
    "function_call_output": Transcript._result,
    "custom_tool_call_output": Transcript._result,
    "tool_search_output": Transcript._search_result,
    "additional_tools": Transcript._additional_tools,
}


def _carries_on(last: Json, parts: list[Json]) -> bool:
    """Words on both sides of a call are one text. The later ones then start with the space that separates the two."""
    if len(parts) != 1 or not all(isinstance(part.get("text"), str) for part in (last, *parts)):
        return False
    return bool(parts[0]["text"][:1].isspace())


def _references(names: list[str]) -> list[Json]:
    return [{"type": "tool_reference", "name": name} for name in dict.fromkeys(names)]


def _texts(where: str, parts: Any) -> list[str]:
    texts = [part.get("text") or "" for part in read_objects(where, parts or [])]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            refuse(f"{where}[{number}].text", text, "a string")
    return texts


def _content(where: str, value: Any) -> Any:
    """Preprocessing reads this API's parts as they are."""
    if isinstance(value, str):
        return value
    for number, part in enumerate(read_objects(where, value)):
        if part.get("file_id") or part.get("type") == "input_file":
            message = f"{where}[{number}] is an input_file or has a file_id. Send text, or an image_url."
            raise RequestError(message, "unsupported")
    return value
