"""The steps for the tool calls in a conversation, and for their results. `steps.py` lists them in order."""

import contextlib
import hashlib
import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.contract.values import parse_json
from tritok.errors import RequestError
from tritok.formats.spec import ID_WITH_NAME, CallForm, filled
from tritok.preprocessing.chat.messages import POSITION, REASONING_KEYS, join_contents
from tritok.settings import Settings

_NO_RESULT = "No result was returned."
_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")


@dataclass
class _Call:
    call: Message
    results: list[Message] = field(default_factory=list)


@dataclass
class _Round:
    """A message with calls, and all that follows it until the next such message."""

    messages: list[Message] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    # The results that name no call by its id.
    unpaired: list[Message] = field(default_factory=list)


def pair_results(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts tool results in the order of their calls, and gives each its call's id, and its name if that is needed.

    A result belongs to the call that has its id. Failing that, it belongs to the first unanswered call of the tool
    that it names, and then to the first unanswered call.
    """
    paired: list[Message] = []
    used_ids: set[str] = set()
    for round_ in _split_into_rounds(messages):
        if round_.calls:
            _pair_without_ids(round_)
            _complete_ids(round_, forms, used_ids)
            paired += _in_order(round_, forms)
        else:
            paired += round_.messages
    return paired


def _split_into_rounds(messages: list[Message]) -> list[_Round]:
    """Splits the messages, and hands each result with a known id to its call, even if that is in an earlier round."""
    rounds = [_Round()]
    # Ids may repeat. Each stands for the calls that have it in the latest round to use it.
    by_id: dict[str, tuple[_Round, deque[_Call]]] = {}
    for message in messages:
        if "tool_calls" in message:
            rounds.append(_Round(calls=[_Call(call) for call in message["tool_calls"]]))
            same_id: dict[str, list[_Call]] = {}
            for one in rounds[-1].calls:
                if one.call.get("id"):
                    same_id.setdefault(one.call["id"], []).append(one)
            for call_id, listed in same_id.items():
                by_id[call_id] = rounds[-1], deque(listed)
        elif message["role"] == "tool":
            owner, calls = by_id.get(message.get("tool_call_id", "")) or (None, deque())
            if owner is None or (owner is not rounds[-1] and calls[0].results):
                rounds[-1].unpaired.append(message)
            else:
                calls[0].results.append(message)
                if len(calls) > 1:
                    calls.popleft()
                if owner is not rounds[-1]:
                    continue
        rounds[-1].messages.append(message)
    return rounds


def _pair_without_ids(round_: _Round) -> None:
    if not round_.unpaired:
        return
    by_name = defaultdict[str, deque[_Call]](deque)
    for one in round_.calls:
        if not one.results:
            by_name[one.call["function"]["name"]].append(one)
    left: deque[Message] = deque()
    for result in round_.unpaired:
        if calls := by_name.get(result.get("name", "")):
            calls.popleft().results.append(result)
        else:
            left.append(result)
    for one in round_.calls:
        if left and not one.results:
            one.results.append(left.popleft())
    round_.unpaired = list(left)


def _complete_ids(round_: _Round, forms: TemplateForms, used_ids: set[str]) -> None:
    """Replaces the ids that are missing or repeated, where the template looks calls up by id or requires one."""
    requires_ids = forms.refuses_short_ids or forms.refuses_long_ids
    needs_distinct_ids = forms.name_in_id or not forms.shows_ids
    for n, one in enumerate(round_.calls):
        given = one.call.get("id")
        if (not given and requires_ids) or (needs_distinct_ids and (not given or given in used_ids)):
            one.call = one.call | {"id": f"{round_.messages[0][POSITION]}:{n}"}
        used_ids.add(one.call.get("id", ""))


def _in_order(round_: _Round, forms: TemplateForms) -> list[Message]:
    """Returns a round's messages, with its results in order in the places that results had."""
    opener, *rest = round_.messages
    to_last_answered = round_.calls.copy()
    while to_last_answered and not to_last_answered[-1].results:
        to_last_answered.pop()
    results: deque[Message] = deque()
    for one in to_last_answered:
        name = one.call["function"]["name"]
        if not one.results and not forms.keeps_result_order:
            # Without a stand-in, the next call's result would be read as this one's.
            one.results.append({"role": "tool", "name": name, "content": _NO_RESULT, POSITION: opener[POSITION]})
        for result in one.results:
            if one.call.get("id") and result.get("tool_call_id") != one.call["id"]:
                result = result | {"tool_call_id": one.call["id"]}
            if forms.needs_result_name and not result.get("name"):
                result = result | {"name": name}
            results.append(result)
    results += round_.unpaired
    if forms.keeps_result_order:
        results = deque(sorted(results, key=lambda result: result[POSITION]))

    places = sum(message["role"] == "tool" for message in rest)
    ordered = [opener | {"tool_calls": [one.call for one in round_.calls]}]
    ordered += [results.popleft() for _ in range(len(results) - places)]
    return ordered + [results.popleft() if message["role"] == "tool" else message for message in rest]


def convert_arguments(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Gives each call its arguments as an object or as a string, whichever the template takes."""

    def convert(where: str, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            if not forms.string_arguments:
                arguments = _parse_arguments(f"{where}.function.arguments", arguments, settings)
        elif not forms.object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    converted = []
    for message in messages:
        if "tool_calls" in message:
            where = f"messages[{message[POSITION]}].tool_calls"
            calls = [convert(f"{where}[{n}]", call) for n, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": calls}
        converted.append(message)
    return converted


def replace_refused_ids(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Swaps each id that the template would refuse for one of nine characters, in the call and in its result."""
    if not (forms.refuses_short_ids or forms.refuses_long_ids):
        return messages

    def usable(given: str) -> str:
        is_cut_by_template = len(given) > 9 and not forms.refuses_long_ids
        if is_cut_by_template or _NINE_CHARACTERS.fullmatch(given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    replaced = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [call | {"id": usable(call["id"])} for call in message["tool_calls"]]}
        elif isinstance(message.get("tool_call_id"), str):
            message = message | {"tool_call_id": usable(message["tool_call_id"])}
        replaced.append(message)
    return replaced


def put_names_in_ids(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Gives each call an id such as `functions.tide:0`, where that is how the template shows the tool's name."""
    if not forms.name_in_id:
        return messages
    numbers = count()
    new_ids: dict[str, str] = {}

    def rename(call: Message) -> Message:
        number, written = str(next(numbers)), call["id"].rpartition(":")[2]
        name = call["function"]["name"]
        if written.isdecimal() and call["id"] == filled(ID_WITH_NAME, name=name, id=written):
            number = written
        new_ids[call["id"]] = filled(ID_WITH_NAME, name=name, id=number)
        return call | {"id": new_ids[call["id"]]}

    renamed = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [rename(call) for call in message["tool_calls"]]}
        elif message["role"] == "tool" and message.get("tool_call_id") in new_ids:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        renamed.append(message)
    return renamed


def split_parallel_calls(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Gives each call a turn of its own, followed by its result, where the template takes one call in a turn."""
    if forms.takes_parallel_calls:
        return messages
    split: list[Message] = []
    for round_ in _split_into_rounds(messages):
        if len(round_.calls) < 2:
            split += round_.messages
            continue
        _pair_without_ids(round_)
        turn, *rest = round_.messages
        silent = {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": ""}
        for one in round_.calls:
            split += [turn | {"tool_calls": [one.call]}, *one.results]
            turn = silent
        split += round_.unpaired + [message for message in rest if message["role"] != "tool"]
    return split


def write_calls_in_content(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Writes calls after the words beside them, as the model did, where the template has no place for `tool_calls`."""
    form = forms.calls_in_content
    if form is None:
        return messages
    written = []
    for message in messages:
        if "tool_calls" in message:
            calls = filled(form.separator).join(_as_written(call["function"], form) for call in message["tool_calls"])
            calls = filled(form.section_open) + calls + filled(form.section_close)
            content = join_contents([message["content"], calls], "\n" if form.syntax == "json" else "")
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        written.append(message)
    return written


def _as_written(function: Message, form: CallForm) -> str:
    name, arguments = function["name"], function["arguments"]
    if form.syntax == "python":
        text = "(" + ", ".join(f"{key}={_as_python(value)}" for key, value in arguments.items()) + ")"
    elif form.name_in_json:
        text = json.dumps({form.name_key: name, form.arguments_key: arguments}, ensure_ascii=False)
    else:
        text = json.dumps(arguments, ensure_ascii=False)
    return filled(form.open, name=name, id=form.first_id) + text + filled(form.close, name=name)


def _as_python(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


def _parse_arguments(where: str, text: str, settings: Settings) -> dict[str, Any]:
    """Reads broken arguments as none. The client sends them again on every turn, so a refusal would be for good."""
    arguments = _object_in(where, text, settings)
    if arguments is None:
        with contextlib.suppress(ValueError, RecursionError):
            # Models put real line breaks inside strings.
            arguments = _object_in(where, json.dumps(json.loads(text, strict=False)), settings)
    return arguments or {}


def _object_in(where: str, text: str, settings: Settings) -> dict[str, Any] | None:
    try:
        value = parse_json(where, text, settings)
    except RequestError as error:
        if error.cause == "limit":
            raise
        return None
    return value if isinstance(value, dict) else None
