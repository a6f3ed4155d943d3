"""A reply's format as data, and the formats that have a name. Most need none, since they are derived.

A marker is text as the model writes it, with placeholders: `{name}` for a tool's name, `{key}` for an argument's,
`{type}` for a word that gives a value's type, `{id}` for any one word, and `{any}` for a few characters on one line.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

PLACEHOLDER = re.compile(r"\{(name|key|type|id|any)\}")
SYNTAXES = ("json", "python", "gemma", "tags", "none")
ESCAPINGS = ("", "json", "cdata", "xml")


@dataclass(frozen=True)
class CallForm:
    """One way to write calls: `section_open open ARGUMENTS close separator open ARGUMENTS close section_close`."""

    syntax: str = "json"
    section_open: str = ""
    # Without `{name}`, a call is one JSON object that has `name_key` and `arguments_key`.
    open: str = ""
    close: str = ""
    separator: str = ""
    section_close: str = ""
    # Whether calls may follow words directly. Otherwise they start the reply, or follow another marker.
    after_text: bool = True
    name_key: str = "name"
    arguments_key: str = "arguments"
    # For `tags`: what stands around each value. With `{key}` in both, lists and objects may be tags too.
    argument_open: str = ""
    argument_close: str = ""
    escaping: str = ""
    # JSON type -> what stands for `{type}`.
    type_words: Mapping[str, str] = field(default_factory=dict, hash=False)
    # For `gemma`: what stands on both sides of a string.
    quote: str = ""
    # What stands for `{id}` in a call that tritok begins for the model.
    first_id: str = "0"
    # Whether the call's JSON has an `id` after the name.
    id_follows: bool = False

    @property
    def name_in_json(self) -> bool:
        return "{name}" not in self.open

    @property
    def nests(self) -> bool:
        return self.syntax == "tags" and "{key}" in self.argument_close

    @property
    def opening(self) -> str:
        """The fixed text that starts the first call."""
        return PLACEHOLDER.split(self.section_open + self.open)[0]

    @property
    def trigger(self) -> str:
        """The first tag or word of `opening`."""
        return re.split(r"(?<=\S)\s|(?<=[>\]])(?=[\[{<])", self.opening)[0]

    @property
    def is_bare(self) -> bool:
        """Whether its opening could be prose, so that only an offered tool's name shows a call."""
        return sum(char.isalpha() for char in re.sub("```(json|python)", "", self.opening)) < 3

    @property
    def has_call_id(self) -> bool:
        """Whether `{id}` in `open` is a call's id, or its end. It may also be a counter, or any other word."""
        return not self.first_id.isdecimal() or "{name}:{id}" in self.open

    def markers(self) -> Iterator[str]:
        yield from (self.section_open, self.open, self.close, self.separator, self.section_close)
        yield from (self.argument_open, self.argument_close, self.quote)


@dataclass(frozen=True)
class ReplyFormat:
    # These two count at the start of a reply, and directly after other markup.
    reasoning_open: tuple[str, ...] = ()
    answer_open: tuple[str, ...] = ()
    reasoning_close: tuple[str, ...] = ()
    # These end a stretch of the answer, after which any part may come.
    answer_close: tuple[str, ...] = ()
    calls: tuple[CallForm, ...] = ()
    # The vocabulary's control tokens that the markers hold. The decoder must not skip them.
    tokens: tuple[str, ...] = ()
    # What starts each further block of a turn, before the marker of its kind. It counts only after other markup.
    block_open: tuple[str, ...] = ()
    # An opening and a closing tag that may stand around the answer, directly after reasoning.
    answer_wrapper: tuple[str, ...] = ()
    # Tokens that end the turn, unless a call starts with them.
    turn_end: tuple[str, ...] = ()
    # The special tokens in the markers of reasoning. These are never prose, so they count anywhere in a reply.
    special: tuple[str, ...] = ()
    # Control tokens that the template writes in an assistant's turn, and that no marker has. They stay in the text.
    unexplained: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def markers(self) -> Iterator[str]:
        yield from (*self.reasoning_open, *self.reasoning_close, *self.answer_open, *self.answer_close)
        yield from (*self.block_open, *self.answer_wrapper)
        for form in self.calls:
            yield from form.markers()

    def joined(self, other: ReplyFormat) -> ReplyFormat:
        """A format that reads what either does."""
        both: dict[str, Any] = {}
        for name, own in vars(self).items():
            both[name] = (*own, *(item for item in getattr(other, name) if item not in own))
        return ReplyFormat(**both)

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(tuple(opener.strip() for opener in self.reasoning_open))

    def without_reasoning(self) -> ReplyFormat:
        return replace(self, reasoning_open=(), reasoning_close=(), answer_wrapper=(), special=())

    def with_tokens(self, control: re.Pattern[str]) -> ReplyFormat:
        """`control` finds a vocabulary's control tokens."""
        found = {token for marker in self.markers() for token in control.findall(marker)}
        return replace(self, tokens=tuple(sorted(found.union(self.tokens, self.unexplained))))

    def as_data(self) -> dict[str, Any]:
        """What differs from the defaults, in the shape of a --reply-format file."""
        defaults = asdict(CallForm())
        calls = [{key: value for key, value in asdict(form).items() if value != defaults[key]} for form in self.calls]
        data = vars(self) | {"calls": calls}
        return {key: list(value) for key, value in data.items() if value}

    def as_json(self) -> str:
        if not self:
            return ""
        return json.dumps(self.as_data(), ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=64)
def format_from_json(text: str) -> ReplyFormat:
    """The inverse of `ReplyFormat.as_json`. A file from a user is read by `files.read_format`."""
    data = json.loads(text or "{}")
    data["calls"] = [CallForm(**form) for form in data.get("calls", ())]
    return ReplyFormat(**{key: tuple(value) for key, value in data.items()})


def filled(marker: str, **values: str) -> str:
    """A marker as it is written. A placeholder without a value is left out."""
    return PLACEHOLDER.sub(lambda match: values.get(match[1], ""), marker)


@dataclass(frozen=True)
class Known:
    format: ReplyFormat
    # What shows this format in a template that cannot write a call, or in its vocabulary.
    signs: tuple[str, ...] = ()


def _calls(*forms: CallForm, signs: tuple[str, ...] = ()) -> Known:
    return Known(ReplyFormat(calls=forms), signs)


def _json_list(opener: str, closer: str = "") -> CallForm:
    return CallForm(section_open=opener + "[", separator=", ", section_close="]" + closer)


def _block(opener: str, closer: str) -> ReplyFormat:
    return ReplyFormat(reasoning_open=(opener,), reasoning_close=(closer,))


_HERMES = CallForm(open="<tool_call>\n", close="\n</tool_call>", separator="\n")
_PYTHON = CallForm("python", section_open="[", open="{name}", separator=", ", section_close="]")
_HARMONY_HEADERS = (
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    "<|channel|>{id} to=functions.{name}{any}<|message|>",
    " to=functions.{name}{any}<|message|>",
)

# A row is for what a template cannot show: the other ways in which its models write a call, or a format whose
# templates describe calls to the model but never write one.
# The order matters where signs decide: the first two put their own tags inside Hermes's.
CALL_FORMATS = {
    "glm45": _calls(
        CallForm(
            "tags",
            open="<tool_call>{name}\n",
            close="</tool_call>",
            separator="\n",
            argument_open="<arg_key>{key}</arg_key>\n<arg_value>",
            argument_close="</arg_value>\n",
        ),
        signs=("<tool_call>", "<arg_key>"),
    ),
    "qwen3_xml": _calls(
        CallForm(
            "tags",
            open="<tool_call>\n<function={name}>\n",
            close="</function>\n</tool_call>",
            separator="\n",
            argument_open="<parameter={key}>\n",
            argument_close="\n</parameter>\n",
        ),
        signs=("<tool_call>", "<function="),
    ),
    "hermes": _calls(_HERMES, _json_list("<tool_call>", "</tool_call>"), signs=("<tool_call>",)),
    "mistral": _calls(
        _json_list("[TOOL_CALLS]"),
        CallForm(open="[TOOL_CALLS]{name}[ARGS]"),
        CallForm(open="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", first_id="a1b2c3d4e"),
        CallForm(open="[TOOL_CALLS]{name}"),
        CallForm(open="[TOOL_CALLS]"),
        signs=("[TOOL_CALLS]",),
    ),
    "llama3_json": Known(
        ReplyFormat(
            answer_close=("<|python_tag|>",),
            calls=(CallForm(separator="; ", arguments_key="parameters", after_text=False),),
        ),
        signs=("<|start_header_id|>", '"parameters"'),
    ),
    "glm4": Known(
        ReplyFormat(
            answer_open=("\n",),
            answer_close=("<|assistant|>",),
            calls=(CallForm(open="{name}\n", separator="<|assistant|>", after_text=False),),
        )
    ),
    "harmony": Known(
        ReplyFormat(
            reasoning_open=("<|channel|>analysis<|message|>", "<|channel|>analysis{any}<|message|>"),
            reasoning_close=("<|end|>",),
            answer_open=(
                "<|channel|>final<|message|>",
                "<|channel|>commentary<|message|>",
                "<|channel|>final{any}<|message|>",
                "<|channel|>commentary to=assistant<|message|>",
            ),
            answer_close=("<|end|>", "<|start|>assistant"),
            block_open=("<|channel|>commentary to=assistant",),
            calls=tuple(
                CallForm(open=header, separator="<|end|><|start|>assistant", after_text=False)
                for header in _HARMONY_HEADERS
            ),
        ),
        signs=("<|channel|>", "<|message|>", "commentary"),
    ),
    "kimi_k2": _calls(
        CallForm(
            section_open="<|tool_calls_section_begin|>",
            open="<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
            close="<|tool_call_end|>",
            section_close="<|tool_calls_section_end|>",
        ),
        signs=("<|tool_calls_section_begin|>",),
    ),
    "lfm2": _calls(
        replace(_PYTHON, section_open="<|tool_call_start|>[", section_close="]<|tool_call_end|>"),
        signs=("<|tool_call_start|>",),
    ),
    "granite3": _calls(_json_list("<|tool_call|>"), signs=("<|tool_call|>",)),
    "phi4_mini": _calls(_json_list("functools"), signs=("functools[",)),
    "pythonic": _calls(_PYTHON, signs=("[func_name1(",)),
}

REASONING_FORMATS = {
    "think": _block("<think>", "\n</think>\n\n"),
    "mistral": _block("[THINK]", "[/THINK]"),
}

# What a forced call is written in where the model's own format is unknown, or a grammar cannot hold its schema.
PLAIN_JSON = CallForm(section_open="[", separator=", ", section_close="]", after_text=False)
# A call's id, for templates that write the id and not the tool's name. The model reads the name from it.
ID_WITH_NAME = "functions.{name}:{id}"
