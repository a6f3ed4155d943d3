"""Learns from small renderings which forms of message a chat template takes."""

import contextlib
import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from tritok.checkpoint.template.chat_template import ChatTemplate, Message
from tritok.errors import RequestError
from tritok.formats.samples import ANSWER, IDS, NAMES, SIMPLE, THOUGHT, TOOLS
from tritok.formats.spec import CallForm

ASKED, RESULT = "7304918265", "5861207394"
_VALUE, _FIRST, _NEXT = "9157360248", "3920571846", "6482019375"
_FILLER = "Neaptide"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


class Place(Enum):
    """Where a system or developer message may stand, other than first."""

    SECOND = auto()
    BEFORE_QUESTION = auto()
    AFTER_QUESTION = auto()
    AFTER_RESULT = auto()


@dataclass(frozen=True)
class TemplateForms:
    """The forms that a template renders properly."""

    string_content: bool
    part_content: bool
    # Though it takes parts from the user, it would drop or misprint them in messages of these roles.
    string_roles: frozenset[str] = frozenset()
    object_arguments: bool = True
    # Arguments in a string come out as the model writes them.
    string_arguments: bool = False
    # What stands for no content beside tool calls: "" or None.
    empty_content: str | None = ""
    # GLM-4's way: a call's name is `metadata`, and results are `observation`.
    metadata_calls: bool = False
    shows_tools: bool = False
    # It writes a call's id in place of the tool's name.
    name_in_id: bool = False
    # Whether a call's id changes the prompt. A template that shows none may still look a call up by its id.
    shows_ids: bool = True
    # It fails, or leaves a blank, where a result does not name its tool.
    needs_result_name: bool = False
    # As `ChatTemplate.keeps_result_order`.
    keeps_result_order: bool = False
    # Mistral's templates want ids of nine characters. Some cut a longer one down themselves.
    refuses_short_ids: bool = False
    refuses_long_ids: bool = False
    # Reasoning is a part of the content, and not a key of the message.
    thinking_parts: bool = False
    # A message with calls may have either words or reasoning.
    refuses_words_beside_reasoning: bool = False
    # The key under which it reads a message's reasoning.
    reasoning_key: str = "reasoning_content"
    # Whether it writes `tool_calls` at all, and whether several in one turn.
    shows_calls: bool = False
    takes_parallel_calls: bool = True
    # The model's own form of calls, where the template leaves those to a message's content.
    calls_in_content: CallForm | None = None
    # The white space that it writes before an answer, and that the model therefore writes too.
    answer_padding: str = ""
    # It shows the system message only in a last message from the user, and so not after a result.
    drops_system_after_result: bool = False
    # The role of a developer's message.
    developer_role: str = "system"
    # The roles and places in which it refuses an instruction, or drops or moves it.
    refused_places: frozenset[tuple[str, Place]] = frozenset()
    # A user's turn after a result leaves the prompt before it as it was, with its reasoning.
    takes_user_after_result: bool = True
    # It leaves out tools that have `defer_loading`, and shows one where a result has a `tool_reference` to it.
    knows_references: bool = False
    # The keys of a function, and of each of its parameters, that it fails without, with a value for each.
    tool_defaults: tuple[tuple[str, Any], ...] = ()
    property_defaults: tuple[tuple[str, Any], ...] = ()
    # It fails where the default of an `enum` is no string.
    needs_text_defaults: bool = False


class TemplateProbe:
    """Renders conversations in a template's forms. The text is empty where the template refuses."""

    def __init__(self, template: ChatTemplate, tools: bool, forms: TemplateForms) -> None:
        self._template = template
        self.tools = TOOLS if tools else None
        self.variables: Mapping[str, Any] = {}
        self.forms = forms

    def render(self, *messages: Message, prompt: bool = False, variables: Mapping[str, Any] | None = None) -> str:
        """The user's question comes before `messages`."""
        return self.render_all([self.say("user", ASKED), *messages], prompt, variables)

    def render_all(
        self, messages: list[Message], prompt: bool = True, variables: Mapping[str, Any] | None = None
    ) -> str:
        variables = variables or self.variables
        with contextlib.suppress(RequestError):
            return self._template.render(messages, self.tools, prompt, variables)
        # Some templates refuse an assistant's turn that has no reasoning.
        filled = [_reasoning(_FILLER) | m if m["role"] == "assistant" else m for m in messages]
        if filled != messages:
            with contextlib.suppress(RequestError):
                return self._template.render(filled, self.tools, prompt, variables).replace(_FILLER, "")
        return ""

    def say(self, role: str, text: str) -> Message:
        if self.forms.string_content:
            return {"role": role, "content": text}
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def reply(self, answer: str = "", thought: str = "", calls: Any = (), ids: Any = IDS) -> Message:
        """`calls` has the arguments of each call."""
        message = self.say("assistant", answer)
        if not answer and self.forms.empty_content is None:
            message["content"] = None
        if thought and self.forms.thinking_parts:
            message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": answer}]
        elif thought:
            message |= _reasoning(thought)
        for n, arguments in enumerate(calls):
            if not self.forms.object_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            call = {"id": ids[n], "type": "function", "function": {"name": NAMES[n], "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call)
        return message

    def result(self, call_id: str = IDS[0]) -> Message:
        return self.say("tool", RESULT) | {"tool_call_id": call_id, "name": NAMES[0]}


def _reasoning(thought: str) -> Message:
    return dict.fromkeys(_REASONING_KEYS, thought)


@lru_cache(maxsize=8)
def probe_forms(template: ChatTemplate, tools: bool) -> TemplateForms:
    as_parts = TemplateProbe(template, tools, TemplateForms(string_content=False, part_content=True)).render(
        prompt=True
    )
    parts = _shows_as_text(as_parts, ASKED)
    probe = TemplateProbe(template, tools, TemplateForms(string_content=True, part_content=parts))
    if parts and ASKED not in probe.render(prompt=True):
        probe.forms = replace(probe.forms, string_content=False)
    text = template.text(tools)
    probe.forms = replace(
        probe.forms,
        metadata_calls="[gMASK]" in text and "metadata" in text and "tool_calls" not in text,
        keeps_result_order=template.keeps_result_order,
        shows_tools=NAMES[0] in probe.render(prompt=True),
    )
    if "tool_calls" in text:
        _learn_arguments(probe)
        _learn_calls(probe)
    if parts:
        _learn_string_roles(probe)
    _learn_reasoning(probe, text)
    padding = probe.render(probe.reply(ANSWER)).removeprefix(probe.render(prompt=True)).partition(ANSWER)[0]
    if padding.isspace():
        probe.forms = replace(probe.forms, answer_padding=padding)
    _learn_instructions(probe, "developer" in text)
    if probe.forms.shows_tools:
        _learn_tools(probe, parts and "tool_reference" in text)
    return probe.forms


def _learn_reasoning(probe: TemplateProbe, text: str) -> None:
    def shows(keys: Message) -> bool:
        turns = ([probe.reply(ANSWER) | keys], [probe.reply(calls=[SIMPLE]) | keys, probe.result()])
        return any(_shows_unquoted(probe.render(*messages), THOUGHT) for messages in turns)

    for key in _REASONING_KEYS:
        if key in text and shows({key: THOUGHT}):
            probe.forms = replace(probe.forms, reasoning_key=key)
            return
    if probe.forms.part_content and "thinking" in text and THOUGHT not in probe.render(probe.reply(ANSWER, THOUGHT)):
        content = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
        probe.forms = replace(probe.forms, thinking_parts=shows({"content": content}))


def _shows_unquoted(prompt: str, text: str) -> bool:
    return text in prompt and f"'{text}'" not in prompt and f'"{text}"' not in prompt


def _learn_tools(probe: TemplateProbe, names_references: bool) -> None:
    trial = copy.copy(probe)

    def render(function: Message, *messages: Message) -> str:
        trial.tools = [TOOLS[0], {"type": "function", "function": {"name": _VALUE, **function}}]
        return trial.render(*messages, prompt=True)

    def taking(schema: Message) -> Message:
        return {"description": "A.", "parameters": {"type": "object", "properties": {"a": schema}, "required": []}}

    def needed(whole: Message, defaults: Message, as_function: Callable[[Message], Message]) -> Any:
        without = {key: {other: value for other, value in whole.items() if other != key} for key in defaults}
        return tuple((key, value) for key, value in defaults.items() if not render(as_function(without[key])))

    schema = {"type": "string", "description": "A."}
    function = taking(schema)
    if not render(function):
        return
    probe.forms = replace(
        probe.forms,
        tool_defaults=needed(function, {"description": "", "parameters": {"type": "object", "properties": {}}}, dict),
        property_defaults=needed(schema, {"description": ""}, taking),
        needs_text_defaults=not render(taking(schema | {"enum": [1], "default": 1}))
        and bool(render(taking(schema | {"enum": [1], "default": "1"}))),
    )
    if names_references:
        reference = trial.result() | {"content": [{"type": "tool_reference", "name": _VALUE}]}
        text = render(function | {"description": RESULT, "defer_loading": True}, trial.reply(calls=[SIMPLE]), reference)
        probe.forms = replace(probe.forms, knows_references=text.find(RESULT) > text.find(ASKED) >= 0)


def _shows_as_text(prompt: str, text: str) -> bool:
    """Whether a prompt has a part's text, and not the part itself as JSON or Python."""
    return text in prompt and not any(f"{quote}text{quote}: {quote}{text}" in prompt for quote in "'\"")


def _learn_string_roles(probe: TemplateProbe) -> None:
    question, call = probe.say("user", ASKED), probe.reply(calls=[{"haven": "Oslo"}])
    texts = ("2648015937", "8093746152")
    # Each conversation, and the index of the message to try with two parts.
    trials = [
        *(([probe.say(role, ""), question], 0) for role in ("system", "developer")),
        ([question], 0),
        ([question, probe.reply(), question], 1),
        ([question, call, probe.result()], 1),
        ([question, call, probe.result()], 2),
    ]
    roles = set()
    for messages, n in trials:
        as_string, as_parts = (
            probe.render_all([*messages[:n], messages[n] | {"content": content}, *messages[n + 1 :]])
            for content in (probe.say("user", texts[0])["content"], [{"type": "text", "text": text} for text in texts])
        )
        if texts[0] in as_string and not all(_shows_as_text(as_parts, text) for text in texts):
            roles.add(messages[n]["role"])
    probe.forms = replace(probe.forms, string_roles=frozenset(roles))


def _learn_instructions(probe: TemplateProbe, names_developer: bool) -> None:
    question, first = probe.say("user", ASKED), probe.say("system", _FIRST)
    developer = "system"
    if names_developer and _VALUE in probe.render_all([probe.say("developer", _VALUE), question]):
        developer = "developer"
    exchange = [question, probe.reply("", THOUGHT, [SIMPLE]), probe.result()]
    # The messages before each place, the last text in them, and the messages after it.
    trials = {
        Place.BEFORE_QUESTION: ([question, probe.reply(ANSWER)], ANSWER, [probe.say("user", _NEXT)]),
        Place.AFTER_QUESTION: ([question], ASKED, []),
        Place.AFTER_RESULT: (exchange, RESULT, []),
    }
    refused = set()
    for role in {"system", developer}:
        beside = probe.render_all([first, probe.say(role, _VALUE), question])
        if _FIRST not in beside or _VALUE not in beside:
            refused.add((role, Place.SECOND))
        for place, (before, last, after) in trials.items():
            if not all(_stays(probe, role, [*start, *before], last, after) for start in ([], [first])):
                refused.add((role, place))
    after_result = probe.render_all([first, *exchange])
    thinking = copy.copy(probe)
    thinking.variables = {"thinking": True, "enable_thinking": True}
    probe.forms = replace(
        probe.forms,
        developer_role=developer,
        refused_places=frozenset(refused),
        takes_user_after_result=all(_stays(one, "user", exchange, RESULT, []) for one in (probe, thinking)),
        drops_system_after_result=_FIRST in probe.render_all([first, question])
        and RESULT in after_result
        and _FIRST not in after_result,
    )


def _stays(probe: TemplateProbe, role: str, before: list[Message], last: str, after: list[Message]) -> bool:
    """Whether a message of this role is written in its place, changes nothing before it, and still gets a reply."""
    plain = probe.render_all([*before, *after])
    head, found, tail = plain.partition(last)
    text = probe.render_all([*before, probe.say(role, _VALUE), *after])
    between, shown, end = text.removeprefix(head + found).partition(_VALUE)
    if not (found and shown and text.startswith(head + found)):
        return False
    if after or end == tail or role == "user":
        return True
    # Some templates open the reply right after a question, whatever follows it.
    opener = tail.removeprefix(probe.render_all(before, prompt=False).partition(last)[2])
    return end.endswith(opener) and not (tail.strip() and between.startswith(tail))


def _learn_arguments(probe: TemplateProbe) -> None:
    arguments = {"haven": f"{_VALUE}ø"}
    as_text = json.dumps(arguments, ensure_ascii=False)
    for empty in ("", None):
        probe.forms = replace(probe.forms, empty_content=empty)
        from_object = probe.render(probe.reply(calls=[arguments]))
        from_string = probe.render(probe.reply(calls=[as_text]))
        if _VALUE in from_object + from_string:
            break
    else:
        probe.forms = replace(probe.forms, empty_content="")
        return
    shows_string = as_text in from_string
    takes_object = _VALUE in from_object and not (shows_string and repr(arguments) in from_object)
    probe.forms = replace(
        probe.forms,
        object_arguments=takes_object or not shows_string,
        # A template may pass a string through, where from an object it makes its model's own syntax.
        string_arguments=shows_string and (from_string == from_object or not takes_object),
    )


def _learn_calls(probe: TemplateProbe) -> None:
    calls = [{"haven": _VALUE}]

    def exchange(call_id: str) -> str:
        return probe.render(probe.reply(calls=calls, ids=[call_id]), probe.result(call_id))

    turn = probe.render(probe.reply(calls=calls)).rpartition(ASKED)[2]
    if _VALUE not in turn:
        return
    named = exchange(IDS[0])
    nameless = probe.render(probe.reply(calls=calls), probe.say("tool", RESULT) | {"tool_call_id": IDS[0]})
    takes_nine = bool(named)
    two = [*calls, {"haven": _NEXT}]
    probe.forms = replace(
        probe.forms,
        shows_calls=True,
        shows_ids=not named or named != exchange(IDS[1]),
        needs_result_name=named != nameless and (not nameless or len(named) - len(nameless) <= len(NAMES[0])),
        takes_parallel_calls=all(text in probe.render(probe.reply(calls=two)) for text in (_VALUE, _NEXT)),
        name_in_id=NAMES[0] not in turn and IDS[0] in turn,
        refuses_short_ids=takes_nine and not exchange("call_1"),
        refuses_long_ids=takes_nine and not exchange("call_" + IDS[0]),
        refuses_words_beside_reasoning=bool(probe.render(probe.reply("", THOUGHT, calls)))
        and not probe.render(probe.reply(ANSWER, THOUGHT, calls)),
    )
