"""Pairs tool results with their calls. Most templates show no id, so the model knows a result only by its place."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.preprocessing.chat.messages import POSITION
from tritok.settings import Settings

_NO_RESULT = "No result was returned."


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
