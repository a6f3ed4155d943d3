"""Gives out tool calls while the model writes them: the name, and then pieces of the arguments."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

from tritok.contract.prompt import ReplyPlan
from tritok.formats.calls import CallPiece, ToolCall
from tritok.formats.literals import as_json
from tritok.formats.spec import filled
from tritok.plugins import Plugin, ReplyFilter

# Mistral's templates insist on ids of nine letters and digits.
_CALL_ID_LENGTH = 9
# What all three APIs allow in an id.
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_CLOSING = "} \t\r\n"


class CallPart(NamedTuple):
    """What is new in a call. The first part of each has its id and name."""

    # Counts the calls that have begun.
    number: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    # The call is whole. One that turns out to be none never has such a part.
    is_last: bool = False


class ArgumentFilter:
    """Filters one call's arguments. The filters see text without JSON's escapes, and the result is JSON again."""

    def __init__(self, strings: ReplyFilter) -> None:
        self._strings = strings
        self._brackets: list[str] = []
        self._expects_key = False
        self._in_string = False
        self._key: list[str] = []

    def feed(self, text: str) -> str:
        """Takes the next piece, which must not end inside an escape, and returns what the client may see now."""
        if not self._strings.plugins:
            return text
        output = []
        position = 0
        while position < len(text):
            if self._in_string:
                run = _INSIDE_STRING.match(text, position)
                assert run
                position = run.end()
                self._in_string = position == len(text)
                output.append(as_json(self._filtered(json.loads(f'"{run[0]}"')))[1:-1])
            else:
                self._follow(text[position])
            output.append(text[position : position + 1])
            position += 1
        return "".join(output)

    def _follow(self, char: str) -> None:
        """Follows the structure of the JSON through a character outside its strings."""
        if char in "{[":
            self._brackets.append(char)
        elif char in "}]":
            self._brackets.pop()
        if char in "{[,:":
            self._expects_key = char != ":" and self._brackets[-1] == "{"
        elif char == '"':
            self._in_string = True
            if not self._expects_key:
                self._strings.begin()

    def _filtered(self, text: str) -> str:
        if not self._expects_key:
            return self._strings.feed(text) if self._in_string else self._strings.finish(text)
        self._key.append(text)
        if self._in_string:
            return ""
        key, self._key = "".join(self._key), []
        return key if _PARAMETER_NAME.fullmatch(key) else self._strings.finish(key)


@dataclass
class _Draft:
    """The call that the parser is reading."""

    name: str
    filter: ArgumentFilter
    # The id that the model wrote, and whether that is still to come, so that the call cannot be given out yet.
    id: str = ""
    id_follows: bool = False
    # Of the arguments as the model wrote them: what the filter has not had yet, and how much it has had.
    unsent: str = ""
    sent_length: int = 0
    # What the filter made of that.
    sent: list[str] = field(default_factory=list)
    # Its first part, once that has been given out.
    opening: CallPart | None = None


class CallStream:
    """What has been given out cannot be taken back. So a call's closing brace waits until the call is known to be
    whole, and one that is cut off or malformed never has arguments that a client could parse and run.
    """

    def __init__(self, plan: ReplyPlan, filters: Sequence[Plugin]) -> None:
        self._plan = plan
        self._filters = filters
        # By the place that each would have among the whole calls.
        self._drafts: dict[int, _Draft] = {}
        self._begun = 0
        self._used_ids = set(plan.used_call_ids)
        # In OpenAI's shape.
        self.whole_calls: list[dict[str, Any]] = []

    def feed(self, pieces: Sequence[CallPiece], calls: Sequence[ToolCall], may_draft: bool) -> list[CallPart]:
        """`pieces` are the parser's new ones, and `calls` all those that it is sure of.

        Without `may_draft`, nothing is given out of a call that is not whole.
        """
        for piece in pieces:
            if piece.withdrawn:
                self._drafts = {place: draft for place, draft in self._drafts.items() if place < piece.number}
            elif piece.name:
                self._drafts[piece.number] = replace(self._draft(piece.name), id=piece.id, id_follows=piece.id_follows)
            elif piece.number in self._drafts:
                self._drafts[piece.number].unsent += piece.arguments
        parts = []
        for call in calls[len(self.whole_calls) :]:
            if self._has_room():
                parts += self._complete(call)
        draft = self._drafts.get(len(self.whole_calls))
        if draft and may_draft and not draft.id_follows and self._has_room() and draft.name in self._plan.tool_names:
            parts += self._advance(draft)
        return parts

    def _draft(self, name: str) -> _Draft:
        return _Draft(name, ArgumentFilter(ReplyFilter(self._filters, "calls")))

    def _has_room(self) -> bool:
        return self._plan.parallel_tool_calls or not self.whole_calls

    def _advance(self, draft: _Draft) -> list[CallPart]:
        parts = []
        if draft.opening is None:
            draft.opening = self._open(draft.name, draft.id)
            parts.append(draft.opening)
        if text := draft.unsent.rstrip(_CLOSING):
            draft.unsent = draft.unsent[len(text) :]
            draft.sent_length += len(text)
            if shown := draft.filter.feed(text):
                draft.sent.append(shown)
                parts.append(CallPart(draft.opening.number, arguments=shown))
        return parts

    def _complete(self, call: ToolCall) -> list[CallPart]:
        draft = self._drafts.pop(len(self.whole_calls), None) or self._draft(call.name)
        parts = []
        opening = draft.opening
        if opening is None:
            opening = self._open(call.name, call.id)
            parts.append(opening)
        rest = draft.filter.feed(call.arguments[draft.sent_length :])
        parts.append(CallPart(opening.number, arguments=rest, is_last=True))
        function = {"name": opening.name, "arguments": "".join(draft.sent) + rest}
        self.whole_calls.append({"id": opening.id, "type": "function", "function": function})
        return parts

    def _open(self, name: str, written_id: str) -> CallPart:
        if name not in self._plan.tool_names:
            # A name that the model made up is its own text.
            name = ReplyFilter(self._filters, "calls").finish(name) or "unknown"
        number = self._begun
        self._begun += 1
        call_id = next(one for one in self._ids_for(name, written_id, number) if one not in self._used_ids)
        self._used_ids.add(call_id)
        return CallPart(number, call_id, name)

    def _ids_for(self, name: str, written: str, number: int) -> Iterator[str]:
        """Yields the ids that a call could have. The model's own comes first, since the engine has cached it."""
        form = self._plan.call_id
        if form:
            if written.isdecimal() and _CALL_ID.fullmatch(written):
                yield filled(form, name=name, id=written)
            yield from (filled(form, name=name, id=str(n)) for n in count(self._plan.first_call + number))
        if _CALL_ID.fullmatch(written) and ReplyFilter(self._filters, "calls").finish(written) == written:
            yield written
        while True:
            yield "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))


def parts_of(whole_calls: Sequence[dict[str, Any]]) -> list[CallPart]:
    """For calls that were not streamed."""
    parts = []
    for number, call in enumerate(whole_calls):
        parts.append(CallPart(number, call["id"], call["function"]["name"]))
        parts.append(CallPart(number, arguments=call["function"]["arguments"], is_last=True))
    return parts


_INSIDE_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*')
# A key like this names a parameter, which a filter must not rename. Any other may be data, such as an address.
_PARAMETER_NAME = re.compile(r"[A-Za-z_-]*")
