"""The turns that a template is asked to write, and the test that a format must pass on them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tritok.contract.prompt import ReplyPlan
from tritok.formats.cursor import End
from tritok.formats.parser import ReplyParser
from tritok.formats.schemas import argument_types
from tritok.formats.spec import PLACEHOLDER, ReplyFormat

# No template has these words of its own. Keys are in the order of the alphabet, since some templates sort them.
ANSWER, THOUGHT = "Slackwater", "Ebbing"
NAMES = ("find_tide", "find_berth")
IDS = ("a1b2c3d4e", "f5g6h7i8j")
SIMPLE = {"haven": "Oslo", "mooring": "Inner"}
TYPED = {
    "a_text": 'Tromsø, "north"\n  depth < 3 & rising',
    "b_digits": "4071",
    "c_whole": 12,
    "d_part": -2.5,
    "e_flag": False,
    "f_list": ["fuel", "ice, crushed"],
    "g_object": {"code": "77", "size": 3},
}
TYPE_OF_KEY = dict(zip(TYPED, ("string", "string", "integer", "number", "boolean", "array", "object"), strict=True))

_PIECE = r"<[^\s<>{}]+>|\[/?[A-Z_]+\]|\w+|\s|."


def _schema(value: Any) -> dict[str, Any]:
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    schema: dict[str, Any] = {"type": kinds[type(value)], "description": "A value."}
    if isinstance(value, list):
        schema["items"] = {"type": "string"}
    elif isinstance(value, dict):
        schema.update(properties={key: _schema(item) for key, item in value.items()}, required=[])
    return schema


_PARAMETERS = _schema(SIMPLE | TYPED)
# Some templates cannot describe an object without this.
_PARAMETERS["properties"]["g_object"]["additionalProperties"] = {"type": "string"}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_TYPES = dict.fromkeys(NAMES, argument_types(_PARAMETERS, nested=True))


@dataclass(frozen=True)
class Said:
    """What the assistant says in one turn."""

    answer: str = ""
    thought: str = ""
    # The arguments of each call.
    calls: Sequence[Mapping[str, Any]] = ()


SAID = {
    "answer": Said(ANSWER),
    "thought_answer": Said(ANSWER, THOUGHT),
    "call": Said(calls=[SIMPLE]),
    "thought_call": Said(thought=THOUGHT, calls=[SIMPLE]),
    "answer_call": Said(ANSWER, calls=[SIMPLE]),
    "two_calls": Said(calls=[SIMPLE, SIMPLE]),
    "empty_call": Said(calls=[{}]),
    "typed_call": Said(calls=[TYPED]),
}


@dataclass(frozen=True)
class Samples:
    """What a template wrote."""

    # From the end of the user's words to where the turns start.
    header: str = ""
    # By the keys of `SAID`, each up to its stop token. A turn that the template refuses, or leaves out, is absent.
    turns: Mapping[str, str] = field(default_factory=dict)
    # What the generation prompt has after the header.
    prompt_ending: str = ""
    # A turn with a call, even where its arguments do not show.
    any_call: str = ""
    # As `ReplyFormat.turn_end`.
    turn_end: tuple[str, ...] = ()


class Fit(IntEnum):
    WRONG = 0
    # Some unusual calls stay text, as when the template itself garbles them.
    PARTLY = 1
    EXACTLY = 2


def read_turn(written: ReplyFormat, samples: Samples, text: str) -> tuple[str, str, list[tuple[str, Any]]]:
    """The answer, the reasoning and the calls."""
    start = "possible"
    if written.opens_reasoning(samples.header):
        start = "open"
    plan = ReplyPlan(format=written.as_json(), reasoning_start=start, tool_names=NAMES, argument_types=_TYPES)
    parser = ReplyParser(plan)
    reasoning, answer, _ = parser.finish(End.DONE, text)
    return answer.strip(), reasoning.strip(), [(call.name, json.loads(call.arguments)) for call in parser.calls]


def reads_answers(written: ReplyFormat, samples: Samples) -> bool:
    """Whether the turns without calls read back."""
    for turn in ("answer", "thought_answer"):
        if turn in samples.turns and read_turn(written, samples, samples.turns[turn]) != (
            ANSWER,
            SAID[turn].thought,
            [],
        ):
            return False
    return True


def fit_of_calls(written: ReplyFormat, samples: Samples) -> Fit:
    fit = Fit.EXACTLY
    for turn, text in samples.turns.items():
        said = SAID[turn]
        if not said.calls:
            continue
        answer, reasoning, calls = read_turn(written, samples, text)
        # Many templates leave out the words beside a call, and some show them as reasoning.
        words = [word for word in (THOUGHT, ANSWER) if word in text]
        wanted = list(zip(NAMES, said.calls, strict=False))
        same_calls = json.dumps(calls, sort_keys=True) == json.dumps(wanted, sort_keys=True)
        if same_calls and f"{reasoning} {answer}".split() == words:
            continue
        if calls or turn == "call":
            return Fit.WRONG
        fit = Fit.PARTLY
    return fit


class Comparer:
    def __init__(self, control: re.Pattern[str]) -> None:
        """`control` finds a vocabulary's control tokens."""
        self._control = control
        self._ordinary = re.compile(f"{PLACEHOLDER.pattern}|{_PIECE}", re.DOTALL)

    def pieces(self, text: str) -> list[str]:
        found: list[str] = []
        start = 0
        for token in self._control.finditer(text):
            found += [match[0] for match in self._ordinary.finditer(text, start, token.start())]
            found.append(token[0])
            start = token.end()
        return found + [match[0] for match in self._ordinary.finditer(text, start)]

    def is_tag(self, piece: str) -> bool:
        return len(piece) > 2 and (piece[0] in "<[" or bool(self._control.fullmatch(piece)))

    def shared_start(self, one: str, other: str) -> str:
        return "".join(_shared(self.pieces(one), self.pieces(other)))

    def shared_end(self, one: str, other: str) -> str:
        return "".join(reversed(_shared(self.pieces(one)[::-1], self.pieces(other)[::-1])))

    def splits(self, first: str, between: str, last: str) -> list[tuple[str, str, str]]:
        """The ways to see `between` two items as a closer, a separator and an opener, the likeliest first.

        `first` is the text before the first item, and `last` the text after the last one.
        """
        closed = len(self.shared_start(between, last))
        opened = len(between) - len(self.shared_end(between, first))
        if closed <= opened:
            return [(between[:closed], between[closed:opened], between[opened:])]
        places = [opened]
        for piece in self.pieces(between[opened:closed]):
            places.append(places[-1] + len(piece))
        places.sort(key=lambda at: (between[:at].endswith("\n"), between[:at].endswith(">"), at), reverse=True)
        return [(between[:at], "", between[at:]) for at in places]


def _shared(one: list[str], other: list[str]) -> list[str]:
    count = 0
    while count < min(len(one), len(other)) and one[count] == other[count]:
        count += 1
    return one[:count]
