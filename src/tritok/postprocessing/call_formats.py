"""How each family writes a tool call. A format reads one stretch of text that starts at its opener."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tritok.plan import ReplyPlan


class Call(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


class Reading(NamedTuple):
    """The calls found, and where their text ends. `closed` is false while the model may have had more to write."""

    calls: list[Call]
    end: int
    closed: bool = True


# Takes the text, the position after the opener, and the plan. None means "not a call".
Reader = Callable[[str, int, ReplyPlan], Reading | None]


@dataclass(frozen=True)
class CallFormat:
    read: Reader
    openers: tuple[str, ...] = ()
    closer: str = ""
    # Markers that may be special tokens, besides the two above.
    inner: tuple[str, ...] = ()
    # What a reply starts with when it is a call that has no opener.
    starts: Callable[[ReplyPlan], tuple[str, ...]] = lambda plan: ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.openers, *self.inner, *filter(None, [self.closer]))


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


# Models put real line breaks inside strings.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_no_constant)
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;]*")
_MISTRAL_NAME = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\s*\w+\s*)?(?:\[ARGS\])?")
_GLM_NAME = re.compile(r"\s*([^\n]{1,256}?)[ \t]*\n")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _json_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, _skip(_SPACE, text, position))
    except (ValueError, RecursionError):
        return None, position


def _call(name: Any, arguments: Any) -> Call | None:
    if isinstance(arguments, str):
        arguments = _json_at(arguments or "{}", 0)[0]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        return None
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()
    except (ValueError, RecursionError):  # An overflowed number, or a lone surrogate.
        return None
    return Call(name, text)


def _calls(value: Any) -> list[Call]:
    """`{"name", "arguments"}`, or a list of them. Empty unless every one is a call."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        arguments = item.get("arguments", item.get("parameters")) if isinstance(item, dict) else None
        call = _call(item.get("name"), {} if arguments is None else arguments) if isinstance(item, dict) else None
        if not call:
            return []
        calls.append(call)
    return calls


def _named(name: str, text: str, position: int) -> Reading | None:
    arguments, end = _json_at(text, position)
    call = _call(name, arguments) if isinstance(arguments, dict) else None
    return Reading([call], end) if call else None


def _hermes(text: str, position: int, _: ReplyPlan) -> Reading | None:
    value, end = _json_at(text, position)
    calls, end = _calls(value), _skip(_SPACE, text, end)
    if calls and text.startswith("</tool_call>", end):
        return Reading(calls, end + len("</tool_call>"))
    unclosed = end == len(text) or text.startswith("<tool_call>", end)
    return Reading(calls, end, closed=end < len(text)) if calls and unclosed else None


def _mistral(text: str, position: int, _: ReplyPlan) -> Reading | None:
    if match := _MISTRAL_NAME.match(text, position):
        return _named(match[1], text, match.end())
    value, end = _json_at(text, position)
    return Reading(calls, end) if (calls := _calls(value)) else None


def _llama3(text: str, position: int, plan: ReplyPlan) -> Reading | None:
    """A call has no markup here, so only an offered tool's name tells it from an answer in JSON."""
    calls: list[Call] = []
    while True:
        value, end = _json_at(text, position)
        found = _calls(value)
        if not found or any(call.name not in plan.tool_names for call in found):
            break
        calls, position = calls + found, _skip(_SEPARATOR, text, end)
    return Reading(calls, position) if calls else None


def _glm4(text: str, position: int, plan: ReplyPlan) -> Reading | None:
    match = _GLM_NAME.match(text, position)
    return _named(match[1], text, match.end()) if match and match[1] in plan.tool_names else None


def _forced(text: str, position: int, plan: ReplyPlan) -> Reading | None:
    if plan.forced_tool:
        return _named(plan.forced_tool, text, position)
    value, end = _json_at(text, position)
    return Reading(calls, end) if (calls := _calls(value)) else None


def _llama3_starts(_: ReplyPlan) -> tuple[str, ...]:
    return tuple("{" + gap + key for gap in ("", " ", "\n", "\n  ", "\n    ") for key in ('"name"', '"type"'))


FORMATS = {
    "hermes": CallFormat(_hermes, ("<tool_call>",), "</tool_call>"),
    "mistral": CallFormat(_mistral, ("[TOOL_CALLS]",), inner=("[ARGS]", "[CALL_ID]")),
    "llama3_json": CallFormat(_llama3, ("<|python_tag|>",), starts=_llama3_starts),
    "glm4": CallFormat(_glm4, ("<|assistant|>",), starts=lambda plan: tuple(f"{name}\n" for name in plan.tool_names)),
}
FORCED = CallFormat(_forced, starts=lambda plan: ("{", "["))
