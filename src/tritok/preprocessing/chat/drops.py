"""Refuses a conversation of which the chat template would drop a message, a call or the tools.

The full check renders the conversation again, with a mark in each text and name. It is spared in two cases:

- A conversation of the very same shape has passed.
- The conversation has only grown, as an agent's does. Each run of three messages has then passed in this shape, which
  shows that the template has a place for it. And the prompt has every text and name in order, which shows that the
  template has dropped none for its position or for the conversation's length.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.errors import RequestError
from tritok.preprocessing.chat.messages import Conversation, append_text, text_of
from tritok.preprocessing.chat.tools import is_deferred

_MARK = "81726354091827"
_MARKS = re.compile(_MARK + r"(\d{6})")
_MOST_REMEMBERED = 4096
# A template may write a text of up to this length by itself.
_SHORT_TEXT = 64


class DropCheck:
    def __init__(self, own_words: str, render: Callable[[Conversation, TemplateForms], str]) -> None:
        """`own_words` has all that a template may write by itself: its source, and the names of the roles."""
        self._own_words = own_words.lower()
        self._render = render
        # The hashes of the shapes that have passed, of whole conversations and of runs.
        self._passed: set[int] = set()

    def check(self, conversation: Conversation, forms: TemplateForms, prompt: str, positions: list[int]) -> None:
        """`prompt` is the conversation as rendered, and `positions` are its messages' indexes in the request."""
        setting = (len(conversation.tools), conversation.add_generation_prompt, repr(conversation.variables))
        shapes = ["start", *map(_shape_of, conversation.messages), "end"]
        whole = hash((setting, *shapes))
        if whole in self._passed:
            return
        runs = {hash((setting, *run)) for run in set(zip(shapes, shapes[1:], shapes[2:], strict=False))}
        if runs <= self._passed and self._shows_everything(conversation, forms, prompt):
            return
        self._check_with_marks(conversation, forms, positions)
        if len(self._passed) + len(runs) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed |= runs | {whole}

    def _shows_everything(self, conversation: Conversation, forms: TemplateForms, prompt: str) -> bool:
        names = [tool["function"]["name"] for tool in conversation.tools if not is_deferred(tool)]
        if not _has_in_order(prompt, names):
            return False
        for quotes_results in (False, True):
            texts = list(_texts_of(conversation.messages, forms, quotes_results))
            if _has_in_order(prompt, texts):
                short = {text for text in texts if len(text) <= _SHORT_TEXT}
                return not any(text.lower() in self._own_words for text in short)
        return False

    def _check_with_marks(self, conversation: Conversation, forms: TemplateForms, positions: list[int]) -> None:
        # Each mark's number, what it stands for, and the field that holds that.
        expected: dict[str, tuple[str, str]] = {}

        def mark(what: str, field: str = "messages") -> str:
            number = f"{len(expected):06}"
            expected[number] = (what, field)
            return _MARK + number

        def named(item: Message, name: str) -> Message:
            return {**item, "function": {**item["function"], "name": name}}

        def marked_call(call: Message, name: str) -> Message:
            if forms.name_in_id:
                return {**call, "id": name}
            return named(call, name)

        tools = [tool if is_deferred(tool) else named(tool, mark("the tools", "tools")) for tool in conversation.tools]
        messages = []
        for n, message in zip(positions, conversation.messages, strict=True):
            where = f"messages[{n}] (role {message['role']})"
            if "tool_calls" in message:
                # Many templates show the calls in place of the words beside them, as their models were trained.
                calls = [marked_call(call, mark(f"the tool calls of {where}")) for call in message["tool_calls"]]
                message = {**message, "tool_calls": calls}
            elif text_of(message["content"]):
                message = {**message, "content": append_text(message["content"], mark(where))}
            messages.append(message)
        text = self._render(replace(conversation, messages=messages, tools=tools), forms)
        dropped = expected.keys() - set(_MARKS.findall(text))
        if dropped:
            what, field = expected[min(dropped)]
            raise RequestError(
                f"The chat template would drop {what}, which this model has no place for. "
                "Leave that out, or serve with a --chat-template that renders it.",
                "template",
                fields=[field],
            )


def _shape_of(message: Message) -> object:
    """All that decides whether a template has a place for a message, which its text does not."""
    content = message["content"]
    if isinstance(content, str):
        parts: object = bool(content)
    else:
        parts = tuple((part["type"], bool(part.get("text"))) for part in content)
    return (message["role"], parts, len(message.get("tool_calls", ())), *message)


def _texts_of(messages: list[Message], forms: TemplateForms, quotes_results: bool) -> Iterator[str]:
    """What would get a mark. With `quotes_results`, tool results are spelt as in JSON, as some templates write them."""
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                yield call["id"] if forms.name_in_id else call["function"]["name"]
            continue
        content = message["content"]
        for text in [content] if isinstance(content, str) else [part.get("text", "") for part in content]:
            if text and quotes_results and message["role"] == "tool":
                yield json.dumps(text.strip(), ensure_ascii=False)[1:-1]
            elif text:
                yield text.strip()


def _has_in_order(prompt: str, texts: Iterable[str]) -> bool:
    position = 0
    for text in texts:
        position = prompt.find(text[:_SHORT_TEXT], position)
        if position < 0 or not prompt.startswith(text, position):
            return False
        position += len(text)
    return True
