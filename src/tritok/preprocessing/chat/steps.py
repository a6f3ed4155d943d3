"""The steps that turn the messages that a client sent into those that the chat template needs.

Every protocol, `Processor` and the collator go through `STEPS`, once for each conversation. A step returns new
messages and changes none that it was given. Control strings are masked after the last step, so a step may join text.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import TemplateForms
from tritok.preprocessing.chat.calls import (
    convert_arguments,
    pair_results,
    put_names_in_ids,
    replace_refused_ids,
    split_parallel_calls,
    write_calls_in_content,
)
from tritok.preprocessing.chat.instructions import keep_system_message, place_instructions
from tritok.preprocessing.chat.messages import (
    HEADINGS,
    INSTRUCTING_ROLES,
    OPENS_MESSAGE,
    POSITION,
    REASONING_KEYS,
    Conversation,
    join_contents,
    parts_of,
)
from tritok.preprocessing.chat.tools import is_deferred
from tritok.settings import Settings

Step = Callable[[Conversation, TemplateForms, Settings], Conversation]

# What the layouts that are written in code take.
PLAIN_FORMS = TemplateForms(string_content=True, part_content=False, string_arguments=True)

_FAILED = "Error: the tool call failed."
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;| *[\w-]+=\S*$)*\s*", re.MULTILINE)


def apply_steps(conversation: Conversation, forms: TemplateForms, settings: Settings) -> Conversation:
    """Returns the conversation after every step. Steps may move messages, so each first gets its `POSITION`."""
    messages = [message | {POSITION: n} for n, message in enumerate(conversation.messages)]
    conversation = replace(conversation, messages=messages, tools=conversation.shown_tools or conversation.tools)
    for step in STEPS:
        conversation = step(conversation, forms, settings)
    return conversation


def _on_messages(step: Callable[[list[Message], TemplateForms, Settings], list[Message]]) -> Step:
    def apply(conversation: Conversation, forms: TemplateForms, settings: Settings) -> Conversation:
        # This is the copy that `apply_steps` made. One more for each step would cost more than most steps do.
        conversation.messages = step(conversation.messages, forms, settings)
        return conversation

    return apply


def drop_billing_line(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Removes the line with which Claude Code opens its system prompt. It changes, so no prefix could be cached."""
    first, *rest = messages
    parts = parts_of(first["content"])
    if first["role"] not in INSTRUCTING_ROLES or not parts or not _BILLING_LINE.match(parts[0].get("text", "")):
        return messages
    if text := _BILLING_LINE.sub("", parts[0]["text"]):
        return [first | {"content": [parts[0] | {"text": text}, *parts[1:]]}, *rest]
    if len(parts) == 1 and rest:
        return rest
    return [first | {"content": parts[1:] or ""}, *rest]


def write_documents(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Turns each document part into text, under its title and context, and on lines of its own."""

    def as_text(part: Message) -> Message:
        if part["type"] != "document":
            return part
        heading = [f"{label}: {part[key]}\n" for key, label in HEADINGS.items() if part.get(key)]
        return {"type": "text", "text": "".join(heading) + part["text"], OPENS_MESSAGE: part.get(OPENS_MESSAGE)}

    written = []
    for message in messages:
        parts = message["content"]
        if isinstance(parts, list) and any(part["type"] == "document" for part in parts):
            message = message | {"content": join_contents(_split_merged([as_text(part) for part in parts]), "\n\n")}
        written.append(message)
    return written


def separate_merged_messages(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts an empty line between the messages of which a protocol has made one turn."""
    separated = []
    for message in messages:
        parts = message["content"]
        if isinstance(parts, list) and any(OPENS_MESSAGE in part for part in parts):
            message = message | {"content": join_contents(_split_merged(parts), "\n\n")}
        separated.append(message)
    return separated


def report_failed_results(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Starts each result that has `is_error` with a line that says so. Templates have no place for the flag."""
    reported = []
    for message in messages:
        if message["role"] == "tool" and message.get("is_error"):
            message = message | {"content": join_contents([_FAILED, message["content"]], "\n")}
        reported.append(message)
    return reported


def load_deferred_tools(conversation: Conversation, forms: TemplateForms, settings: Settings) -> Conversation:
    """Shows each deferred tool where it is first referred to, and not among the tools, so that the prompt only grows.

    A template that knows references does that itself. For any other, a reference becomes text.
    """
    unloaded = {tool["function"]["name"]: tool["function"] for tool in conversation.tools if is_deferred(tool)}

    def as_text(part: Message) -> Message:
        if part["type"] != "tool_reference":
            return part
        text = f"The tool {part['name']} is available."
        if function := unloaded.pop(part["name"], None):
            definition = {key: value for key, value in function.items() if key != "defer_loading"}
            text += f" Its definition: {json.dumps(definition, ensure_ascii=False)}"
        return {"type": "text", "text": text}

    messages = []
    for message in conversation.messages:
        parts = message["content"]
        if isinstance(parts, list) and (names := {part["name"] for part in parts if part["type"] == "tool_reference"}):
            only_loads = len(names) == len(parts) and all(name in unloaded for name in names)
            if forms.knows_references and message["role"] == "tool" and only_loads:
                for name in names:
                    del unloaded[name]
            else:
                message = message | {"content": join_contents([[as_text(part) for part in parts]], "\n")}
        messages.append(message)
    tools = [tool for tool in conversation.tools if forms.knows_references or not is_deferred(tool)]
    return replace(conversation, messages=messages, tools=tools)


def complete_tools(conversation: Conversation, forms: TemplateForms, settings: Settings) -> Conversation:
    """Fills in the optional keys of a tool that the template fails without."""

    def described(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = dict(forms.property_defaults) | schema
        if (
            forms.needs_text_defaults
            and schema.keys() & {"enum", "oneOf"}
            and not isinstance(schema.get("default", ""), str)
        ):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
        return schema

    def complete(function: Message) -> Message:
        function = function | {key: value for key, value in forms.tool_defaults if key not in function}
        match function:
            case {"parameters": {"properties": dict(properties)} as parameters}:
                properties = {name: described(schema) for name, schema in properties.items()}
                return function | {"parameters": parameters | {"properties": properties}}
        return function

    if not (forms.tool_defaults or forms.property_defaults or forms.needs_text_defaults):
        return conversation
    return replace(conversation, tools=[tool | {"function": complete(tool["function"])} for tool in conversation.tools])


def join_text_parts(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Joins text parts with a line break, where the template takes strings. One that takes parts joins them itself.

    A single text part always becomes a string, since that is how some protocols spell one.
    """
    joined = []
    for message in messages:
        content = message["content"]
        takes_parts = forms.part_content and message["role"] not in forms.string_roles
        if isinstance(content, list) and (len(content) == 1 or not takes_parts):
            message = message | {"content": join_contents([content], "\n")}
        joined.append(message)
    return joined


def drop_answer_padding(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Removes the white space with which a reply began, where the template writes that itself."""
    if not forms.answer_padding:
        return messages
    trimmed = []
    for message in messages:
        if message["role"] == "assistant" and isinstance(message["content"], str):
            message = message | {"content": message["content"].removeprefix(forms.answer_padding)}
        trimmed.append(message)
    return trimmed


def place_reasoning(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts each message's reasoning where the template looks for it."""

    def place(message: Message) -> Message:
        thought, content = message["reasoning_content"], message["content"]
        if forms.thinking_parts:
            return message | {"content": [{"type": "thinking", "thinking": thought}, *parts_of(content)]}
        if forms.refuses_words_beside_reasoning and content and "tool_calls" in message:
            # Such a template shows the words beside a call as reasoning.
            rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            return rest | {"content": join_contents([thought, content], "\n\n")}
        return {forms.reasoning_key: thought} | message

    return [place(message) if message.get("reasoning_content") else message for message in messages]


STEPS: tuple[Step, ...] = (
    _on_messages(drop_billing_line),
    _on_messages(write_documents),
    _on_messages(separate_merged_messages),
    _on_messages(report_failed_results),
    _on_messages(convert_arguments),
    _on_messages(pair_results),
    _on_messages(replace_refused_ids),
    _on_messages(put_names_in_ids),
    _on_messages(split_parallel_calls),
    _on_messages(write_calls_in_content),
    _on_messages(place_instructions),
    _on_messages(keep_system_message),
    load_deferred_tools,
    complete_tools,
    _on_messages(join_text_parts),
    _on_messages(drop_answer_padding),
    _on_messages(place_reasoning),
)


def _split_merged(parts: list[Message]) -> list[list[Message]]:
    """Returns the parts of each message of which a protocol has made one turn."""
    contents: list[list[Message]] = [[]]
    for part in parts:
        if part.get(OPENS_MESSAGE):
            contents.append([])
        contents[-1].append(part)
    return contents
