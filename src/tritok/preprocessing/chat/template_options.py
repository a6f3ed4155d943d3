"""`reasoning_effort` and `documents` -> the variables that this checkpoint's template reads, found by trying them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.contract.values import refuse
from tritok.errors import RequestError
from tritok.preprocessing.chat.messages import Conversation
from tritok.preprocessing.request import Request

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
# A template that takes levels knows those that it names and, unless it refuses them, these three.
_USUAL_LEVELS = ("low", "medium", "high")
_NO_REASONING = ("none", "no_think")
# Variables that turn reasoning on and off, each with its two values.
SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("enable_reasoning", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
)
_QUESTION = [{"role": "user", "content": "Hi"}]
_MARK = "5830174926"


class TemplateOptions:
    def __init__(self, template: ChatTemplate | None, reasons: bool) -> None:
        """`reasons` says whether the model's replies can have reasoning."""
        self._template = template
        self._reasons = reasons

    def apply(self, request: Request, conversation: Conversation) -> Conversation:
        """The request's own `chat_template_kwargs` win."""
        variables: dict[str, Any] = {}
        if request.reasoning_effort:
            variables |= self._for_effort(request.reasoning_effort)
        if request.documents:
            variables["documents"] = self._checked(request.documents, conversation)
        if not variables:
            return conversation
        return replace(conversation, variables=variables | conversation.variables)

    def only_lowers_effort(self, request: Request) -> bool:
        """Whether a request asks for no reasoning, and the template can do no more than choose its lowest level."""
        return (
            request.reasoning_effort == "none" and self._takes_levels and not (self._switches or self._level_for_none)
        )

    def _for_effort(self, effort: str) -> dict[str, Any]:
        if effort not in _EFFORTS:
            refuse("reasoning_effort", effort, f"one of {', '.join(_EFFORTS)}")
        variables = {}
        for name, on, off in self._switches:
            variables[name] = on
            if effort == "none":
                variables[name] = off
        if self._takes_levels and (level := self._level_for(effort)):
            variables["reasoning_effort"] = level
        if effort == "none" and self._reasons and not variables:
            raise RequestError(
                "reasoning_effort asks for no reasoning, and this model's template cannot turn that off. Leave it out.",
                "unsupported",
                fields=["reasoning_effort"],
            )
        return variables

    def _level_for(self, effort: str) -> str:
        """Returns the template's nearest level, or the higher of two. Empty where a switch says all."""
        if effort == "none" and (self._level_for_none or self._switches):
            return self._level_for_none
        wanted = _EFFORTS.index(effort)
        return min(reversed(self._levels), key=lambda level: abs(_EFFORTS.index(level) - wanted), default="")

    def _checked(self, documents: list[Any], conversation: Conversation) -> list[Any]:
        for number, document in enumerate(documents):
            if not isinstance(document, dict):
                refuse(f"documents[{number}]", document, 'an object, such as {"title": "...", "text": "..."}')
        # The keys matter, since a template may show only those that it knows.
        by_keys: dict[tuple[str, ...], list[Any]] = {}
        for document in documents:
            by_keys.setdefault(tuple(document), []).append(document)
        for keys, alike in by_keys.items():
            marked = {key: f"{_MARK}-{number}-" for number, key in enumerate(keys)}
            text = self._render(conversation.variables | {"documents": [marked]})
            longest = max(keys, default="", key=lambda key: max(len(str(one[key])) for one in alike))
            if not longest or marked[longest] not in text:
                raise RequestError(
                    f"This model's chat template would drop documents, or their {longest or 'text'}. "
                    "Put their text in a message.",
                    "template",
                    fields=["documents"],
                )
        return documents

    @cached_property
    def _switches(self) -> list[tuple[str, Any, Any]]:
        return [(name, on, off) for name, on, off in SWITCHES if self._render({name: on}) != self._render({name: off})]

    @cached_property
    def _takes_levels(self) -> bool:
        turned_on = {name: on for name, on, _ in self._switches}
        return len({self._render(turned_on | {"reasoning_effort": level}) for level in _EFFORTS}) > 1

    @cached_property
    def _levels(self) -> list[str]:
        return [level for level in _EFFORTS[1:] if self._knows(level)]

    @cached_property
    def _level_for_none(self) -> str:
        turned_off = {name: off for name, _, off in self._switches}
        named = filter(self._names, _NO_REASONING)
        return next((level for level in named if self._render(turned_off | {"reasoning_effort": level})), "")

    def _knows(self, level: str) -> bool:
        variables = {name: on for name, on, _ in self._switches} | {"reasoning_effort": level}
        return (level in _USUAL_LEVELS or self._names(level)) and bool(self._render(variables))

    def _names(self, effort: str) -> bool:
        assert self._template
        return any(f"{quote}{effort}{quote}" in self._template.text() for quote in "'\"")

    def _render(self, variables: dict[str, Any]) -> str:
        """Empty where the template refuses."""
        if self._template is None:
            return ""
        try:
            return self._template.render(_QUESTION, variables=variables)
        except RequestError:
            return ""
