"""How each family writes a tool call. A format reads one stretch of text that starts at its opener."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from tritok.prompt import ReplyPlan


class ToolCall(NamedTuple):
    name: str
    # A JSON object, as text.
    arguments: str


class Reading(NamedTuple):
    """The calls found, if any, and where their text ends."""

    calls: Sequence[ToolCall] = ()
    end: int = 0
    # The text ran out where the model may have had more of a call to write.
    unfinished: bool = False


# Takes the text, the position after the opener, and the plan.
ReadCalls = Callable[[str, int, "ReplyPlan"], Reading]


@dataclass(frozen=True)
class CallFormat:
    read: ReadCalls
    opener: str = ""
    # Other markers that may be special tokens.
    inner: tuple[str, ...] = ()
    # What a reply starts with when it is a call that has no opener.
    starts: Callable[[ReplyPlan], tuple[str, ...]] = lambda plan: ()
    # The opener is a control token, which is no part of any text.
    control: bool = False
    # What its chat templates contain.
    signs: tuple[str, ...] = ()
    # It writes strings without quotes, so it needs the types in the tools' schemas.
    needs_types: bool = False
    # Every reply opens with a line for a tool's name, which is empty in an answer.
    name_line: bool = False


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# Models put real line breaks inside strings.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_no_constant)
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;]*")
# What is left of a number, a literal or an escape at the end of JSON that was cut.
_STUB = re.compile(r"[\w.+\\-]{0,12}\Z")
_MISTRAL_NAME = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\s*\w*\s*)?(?:\[ARGS\])?")
_LLAMA_FIRST_VALUE = re.compile(r'\s*\{\s*"(?:name|type)"\s*:\s*"([^"]*)"')
_FIRST_LINE = re.compile(r"\s*([^\n]{0,256})\n?")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def after_space(text: str, position: int) -> int:
    return _skip(_SPACE, text, position)


def ends_within(marker: str, text: str, position: int = 0) -> bool:
    """Whether all the text from `position` on is a beginning of `marker`."""
    return len(text) - position <= len(marker) and marker.startswith(text[position:])


def _json_at(text: str, position: int) -> tuple[Any, int]:
    """An object or a list, and its end. Without one: None, and the text's end if more text could make one."""
    start = after_space(text, position)
    if not text.startswith(("{", "["), start):
        return None, start
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        ran_out = error.msg.startswith("Unterminated string") or _STUB.match(text, error.pos)
        return None, len(text) if ran_out else start
    except (ValueError, RecursionError):
        return None, start


def _call(name: Any, arguments: Any) -> list[ToolCall]:
    if isinstance(arguments, str):
        arguments = _json_at(arguments or "{}", 0)[0]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        return []
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()
    except (ValueError, RecursionError):  # An overflowed number, or a lone surrogate.
        return []
    return [ToolCall(name, text)]


def _objects(text: str, position: int) -> Reading:
    """`{"name", "arguments"}`, or a list of them. Unless every one is a call, none is."""
    value, end = _json_at(text, position)
    calls = []
    for item in value if isinstance(value, list) else [value]:
        fields = item if isinstance(item, dict) else {}
        arguments = fields.get("arguments", fields.get("parameters"))
        if not (call := _call(fields.get("name"), {} if arguments is None else arguments)):
            return Reading(unfinished=value is None and end == len(text))
        calls += call
    return Reading(calls, end)


def _named(name: str, text: str, position: int) -> Reading:
    arguments, end = _json_at(text, position)
    return Reading(_call(name, arguments), end, arguments is None and end == len(text))


def _closed(calls: Sequence[ToolCall], text: str, end: int) -> Reading:
    """Models leave the last tag out before the next call, and at the end of their turn."""
    end = after_space(text, end)
    if text.startswith(_CLOSE, end):
        return Reading(calls, end + len(_CLOSE))
    if end == len(text) or text.startswith(_OPEN, end):
        return Reading(calls, end, end == len(text))
    return Reading(unfinished=text.find(_CLOSE, end) < 0)


def _hermes(text: str, position: int, _: ReplyPlan) -> Reading:
    reading = _objects(text, position)
    if reading.calls:
        return _closed(reading.calls, text, reading.end)
    attempted = text.startswith("{", after_space(text, position))
    return Reading(unfinished=reading.unfinished or (attempted and text.find(_CLOSE, position) < 0))


def _mistral(text: str, position: int, _: ReplyPlan) -> Reading:
    if not (match := _MISTRAL_NAME.match(text, position)):
        return _objects(text, position)
    if any(ends_within(marker, text, match.end()) for marker in ("[CALL_ID]", "[ARGS]")):
        return Reading(unfinished=True)
    return _named(match[1], text, match.end())


def _llama3(text: str, position: int, plan: ReplyPlan) -> Reading:
    """A call has no markup here, so only an offered tool's name tells it from an answer in JSON."""
    first = _LLAMA_FIRST_VALUE.match(text, position)
    if first and first[1] != "function" and first[1] not in plan.tool_names:
        return Reading()
    reading = _objects(text, position)
    if any(call.name not in plan.tool_names for call in reading.calls):
        return Reading()
    return reading._replace(end=_skip(_SEPARATOR, text, reading.end))


def _glm4(text: str, position: int, plan: ReplyPlan) -> Reading:
    line = _FIRST_LINE.match(text, position)
    assert line
    if (name := line[1].rstrip()) in plan.tool_names:
        return _named(name, text, line.end())
    return Reading(unfinished=any(ends_within(tool, text, line.start(1)) for tool in plan.tool_names))


def _forced(text: str, position: int, plan: ReplyPlan) -> Reading:
    return _named(plan.forced_tool, text, position) if plan.forced_tool else _objects(text, position)


_JSON_TYPES = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
# Qwen's template prints values as Python does, and so its models do.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _typed(raw: str, allowed: Sequence[str]) -> Any:
    """A string is written without quotes, so only the tool's schema tells "7" from 7."""
    try:
        value = _DECODER.decode(_PYTHON_WORDS.get(raw.strip(), raw))
    except (ValueError, RecursionError):
        return raw
    kinds = _JSON_TYPES.get(type(value), ())
    return value if any(not allowed or kind in allowed for kind in kinds) else raw


@dataclass(frozen=True)
class _Tags:
    """A reader of calls that put each argument in tags of its own."""

    # How a call starts, as far as that is fixed.
    lead: str
    name: re.Pattern[str]
    key: re.Pattern[str]
    # It looks ahead, so that a value may hold the same text.
    value_end: re.Pattern[str]
    tail: re.Pattern[str] = _SPACE

    def __call__(self, text: str, position: int, plan: ReplyPlan) -> Reading:
        position = after_space(text, position)
        if not (name := self.name.match(text, position)):
            begun = self.lead and text.startswith(self.lead, position) and text.find(_CLOSE, position) < 0
            return Reading(unfinished=bool(begun) or ends_within(self.lead, text, position))
        types = plan.argument_types.get(name[1], {})
        arguments, position = {}, name.end()
        while key := self.key.match(text, position):
            if not (end := self.value_end.search(text, key.end())):
                return Reading(unfinished=True)
            arguments[key[1].strip()] = _typed(text[key.end() : end.start()], types.get(key[1].strip(), ()))
            position = end.end()
        if after_space(text, name.end()) == len(text):
            # A name alone may be a word of prose, or have lost its arguments to a stop string.
            return Reading(unfinished=True)
        return _closed(_call(name[1], arguments), text, _skip(self.tail, text, position))


_qwen3_xml = _Tags(
    "<function=",
    re.compile(r"<function=([^<>\s]+)>"),
    re.compile(r"\s*<parameter=([^<>\n]+)>\n?"),
    re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))"),
    re.compile(r"\s*</function>"),
)
_glm45 = _Tags(
    "",
    re.compile(r"([^<>\s]+)(?=\s*(?:<|\Z))"),
    re.compile(r"\s*<arg_key>([^<>]+)</arg_key>\s*<arg_value>"),
    re.compile(r"</arg_value>(?=\s*(?:<arg_key>|</?tool_call>|\Z))"),
)
_LLAMA_STARTS = tuple("{" + gap + key for gap in ("", " ", "\n", "\n  ", "\n    ") for key in ('"name"', '"type"'))

# A template has the first format whose signs it shows. The first two put XML inside Hermes's tags.
CALL_FORMATS = {
    "glm45": CallFormat(
        _glm45,
        _OPEN,
        (_CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        signs=(_OPEN, "<arg_key>"),
        needs_types=True,
    ),
    "qwen3_xml": CallFormat(_qwen3_xml, _OPEN, (_CLOSE,), signs=(_OPEN, "<function="), needs_types=True),
    "hermes": CallFormat(_hermes, _OPEN, (_CLOSE,), signs=(_OPEN,)),
    "mistral": CallFormat(_mistral, "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]"), control=True, signs=("[TOOL_CALLS]",)),
    "llama3_json": CallFormat(
        _llama3,
        "<|python_tag|>",
        starts=lambda plan: _LLAMA_STARTS,
        control=True,
        signs=("<|start_header_id|>", '"parameters"'),
    ),
    "glm4": CallFormat(
        _glm4,
        "<|assistant|>",
        starts=lambda plan: tuple(f"{name}\n" for name in plan.tool_names),
        control=True,
        name_line=True,
    ),
}
# The JSON that a guide holds a forced call to.
FORCED = CallFormat(_forced, starts=lambda plan: ("{", "["))


def find_call_format(template: str, metadata_calls: bool) -> str:
    """The name of a chat template's format, or "" if it has none that is known.

    With `metadata_calls`, the template or layout writes a call's name as a turn's first line.
    """
    for name, known in CALL_FORMATS.items():
        if metadata_calls:
            fits = known.name_line
        else:
            fits = bool(known.signs) and all(sign in template for sign in known.signs)
        if fits:
            return name
    return ""
