"""The steps that turn the messages that a client sent into those that the chat template needs.

Every protocol, `Processor` and the collator go through `STEPS`, once for each conversation. A step returns new
messages and changes none that it was given. Control strings are masked after the last step, so a step may join text.
"""

import contextlib
import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.contract.values import parse_json
from tritok.errors import RequestError
from tritok.preprocessing.chat.messages import (
    INSTRUCTING_ROLES,
    OPENS_MESSAGE,
    POSITION,
    REASONING_KEYS,
    Conversation,
    parts_of,
)
from tritok.settings import Settings

_NO_RESULT = "No result was returned."

Step = Callable[[list[Message], TemplateForms, Settings], list[Message]]

# What the layouts that are written in code take.
PLAIN_FORMS = TemplateForms(string_content=True, part_content=False, string_arguments=True)

_FAILED = "Error: the tool call failed."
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
            same_id = defaultdict[str, deque[_Call]](deque)
            for one in rounds[-1].calls:
                if one.call.get("id"):
                    same_id[one.call["id"]].append(one)
            by_id.update({call_id: (rounds[-1], calls) for call_id, calls in same_id.items()})
        elif message["role"] == "tool":
            owner, calls = by_id.get(message.get("tool_call_id", ""), (None, deque()))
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
    for n, one in enumerate(round_.calls):
        given = one.call.get("id")
        if (not given and requires_ids) or (not forms.shows_ids and (not given or given in used_ids)):
            one.call = one.call | {"id": f"{round_.messages[0][POSITION]}:{n}"}
        used_ids.add(one.call.get("id", ""))


def _in_order(round_: _Round, forms: TemplateForms) -> list[Message]:
    """Returns a round's messages, with its results in order in the places that results had."""
    opener, *rest = round_.messages
    answered = max((n + 1 for n, one in enumerate(round_.calls) if one.results), default=0)
    results: deque[Message] = deque()
    for one in round_.calls[:answered]:
        name = one.call["function"]["name"]
        if not one.results and not forms.keeps_result_order:
            # Without a stand-in, the next call's result would be read as this one's.
            one.results.append({"role": "tool", "name": name, "content": _NO_RESULT, POSITION: opener[POSITION]})
        for result in one.results:
            if one.call.get("id"):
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


def apply_steps(conversation: Conversation, forms: TemplateForms, settings: Settings) -> Conversation:
    """Returns the conversation after every step. Steps may move messages, so each first gets its `POSITION`."""
    messages = [message | {POSITION: n} for n, message in enumerate(conversation.messages)]
    for step in STEPS:
        messages = step(messages, forms, settings)
    return replace(conversation, messages=messages)


def write_documents(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Turns each document part into text, under its title and context, and on lines of its own."""

    def as_text(part: Message) -> Message:
        if part["type"] != "document":
            return part
        heading = [f"{key.title()}: {part[key]}\n" for key in ("title", "context") if part.get(key)]
        return {"type": "text", "text": "".join(heading) + part["text"], OPENS_MESSAGE: part.get(OPENS_MESSAGE)}

    written = []
    for message in messages:
        parts = parts_of(message["content"])
        if any(part["type"] == "document" for part in parts):
            message = message | {"content": _join(_split_merged([as_text(part) for part in parts]), "\n\n")}
        written.append(message)
    return written


def separate_merged_messages(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts an empty line between the messages of which a protocol has made one turn."""
    separated = []
    for message in messages:
        if any(OPENS_MESSAGE in part for part in parts_of(message["content"])):
            message = message | {"content": _join(_split_merged(message["content"]), "\n\n")}
        separated.append(message)
    return separated


def report_failed_results(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Starts each result that has `is_error` with a line that says so. Templates have no place for the flag."""
    reported = []
    for message in messages:
        if message["role"] == "tool" and message.get("is_error"):
            message = message | {"content": _join([_FAILED, message["content"]], "\n")}
        reported.append(message)
    return reported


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


def place_developer_messages(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Gives developer messages the template's role for them. Where they have no place, joins all instructions."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    numbers = [n for n, message in enumerate(messages) if message["role"] in INSTRUCTING_ROLES]
    has_place = forms.takes_late_instructions
    if numbers[-1] == len(numbers) - 1:
        has_place = len(numbers) == 1 or forms.takes_two_instructions
    if not has_place:
        content = _join([messages[n]["content"] for n in numbers], "\n\n")
        merged = messages[numbers[0]] | {"role": "system", "content": content}
        return [merged, *(message for message in messages if message["role"] not in INSTRUCTING_ROLES)]
    return [m | {"role": forms.developer_role} if m["role"] == "developer" else m for m in messages]


def join_text_parts(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Joins text parts with a line break, where the template takes strings. One that takes parts joins them itself."""
    joined = []
    for message in messages:
        if isinstance(message["content"], list) and (not forms.part_content or message["role"] in forms.string_roles):
            message = message | {"content": _join([message["content"]], "\n")}
        joined.append(message)
    return joined


def place_reasoning(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts each message's reasoning where the template looks for it."""

    def place(message: Message) -> Message:
        thought, content = message["reasoning_content"], message["content"]
        if forms.thinking_parts and message.get("thinking_in_parts"):
            return message | {"content": [{"type": "thinking", "thinking": thought}, *parts_of(content)]}
        if forms.refuses_words_beside_reasoning and content and "tool_calls" in message:
            # Such a template shows the words beside a call as reasoning.
            rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            return rest | {"content": _join([thought, content], "\n\n")}
        return message

    return [place(message) if message.get("reasoning_content") else message for message in messages]


STEPS: tuple[Step, ...] = (
    write_documents,
    separate_merged_messages,
    report_failed_results,
    convert_arguments,
    pair_results,
    replace_refused_ids,
    place_developer_messages,
    join_text_parts,
    place_reasoning,
)


def _split_merged(parts: list[Message]) -> list[list[Message]]:
    """Returns the parts of each message of which a protocol has made one turn."""
    contents: list[list[Message]] = [[]]
    for part in parts:
        if part.get(OPENS_MESSAGE):
            contents.append([])
        contents[-1].append(part)
    return contents


def _join(contents: Sequence[str | list[Message]], separator: str) -> str | list[Message]:
    """Makes one content of several, with `separator` between them. It is a string unless it has media."""
    parts = _join_texts([part for one in contents for part in _join_texts(parts_of(one), "\n")], separator)
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _join_texts(parts: list[Message], separator: str) -> list[Message]:
    """Makes one part of each run of text parts."""
    joined: list[Message] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        if is_text:
            joined.append({"type": "text", "text": separator.join(part["text"] for part in run if part["text"])})
        else:
            joined += run
    return joined


def _parse_arguments(where: str, text: str, settings: Settings) -> dict[str, Any]:
    """Reads broken arguments as none. The client sends them again on every turn, so a refusal would be for good."""
    with contextlib.suppress(ValueError, RecursionError):
        # Models put real line breaks inside strings.
        text = json.dumps(json.loads(text, strict=False))
    try:
        arguments = parse_json(where, text, settings)
    except RequestError as error:
        if error.cause == "limit":
            raise
        return {}
    if isinstance(arguments, dict):
        return arguments
    return {}
