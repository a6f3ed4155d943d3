"""A tool loop over the corpus: each reply is read, written by each API, and sent back as that API's clients do."""

import json
from functools import partial

import pytest

from tests.support.data import SHARED
from tests.support.formats import ids_of_text, public_processor, public_replies, text_of
from tritok import RequestError
from tritok.gateway.protocols.anthropic import MessageWriter, read_message
from tritok.gateway.protocols.openai_replies import ChatWriter
from tritok.gateway.protocols.openai_requests import read_chat
from tritok.gateway.protocols.response_writer import ResponseWriter
from tritok.gateway.protocols.responses import read_response
from tritok.serving.events import Event

NAMES = sorted(path.stem for path in (SHARED / "corpus/templates").glob("*.jinja")) or ["missing"]
SYSTEM, QUESTION, NOTE = "You pilot small boats.", "We sail at dawn. What should I know?", "900 tokens left"


class Chat:
    read, writer, key = staticmethod(read_chat), ChatWriter, "messages"

    def __init__(self, tools, variables):
        self.history = []
        self.body = {"chat_template_kwargs": variables, self.key: self.history, **self.options(tools)}

    def options(self, tools):
        return {"tools": tools}

    def say(self, role, text):
        self.history.append({"role": role, "content": text})

    def take(self, reply):
        self.history.append(reply["choices"][0]["message"])

    def answer(self, call_id, text):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class Messages(Chat):
    """It gets and sends only the signature of the reasoning, as Claude Code does."""

    read, writer = staticmethod(read_message), MessageWriter

    def options(self, tools):
        functions = [tool["function"] for tool in tools]
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        return {"tools": tools, "max_tokens": 999, "thinking": {"display": "omitted"}}

    def take(self, reply):
        assert not any(block.get("thinking") for block in reply["content"])
        self.say("assistant", reply["content"])

    def answer(self, call_id, text):
        self.say("user", [{"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": text}]}])


class Responses(Chat):
    """It sends only the `encrypted_content` of the reasoning."""

    read, writer, key = staticmethod(read_response), staticmethod(partial(ResponseWriter, save=None)), "input"

    def options(self, tools):
        tools = [{"type": "function", **tool["function"]} for tool in tools]
        return {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}

    def say(self, role, text):
        super().say(role, [{"type": "input_text", "text": text}])

    def take(self, reply):
        for item in reply["output"]:
            if item["type"] == "reasoning":
                item = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
            self.history.append(item)

    def answer(self, call_id, text):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})


class Loop:
    """One conversation, held by a client of each API."""

    def __init__(self, name, tools, variables):
        self.processor = public_processor(name)
        self.clients = [api(tools, variables) for api in (Chat, Messages, Responses)]

    def say(self, role, text):
        for client in self.clients:
            client.say(role, text)

    def prompt(self):
        self.requests = [client.read(json.dumps(client.body).encode()) for client in self.clients]
        prompts = [self.processor.preprocessor.prepare(request.rows)[0] for request in self.requests]
        self.last = prompts[0]
        chat, messages, responses = map(partial(text_of, self.processor), prompts)
        assert chat == messages == responses
        return chat

    def reply(self, output):
        """Every client gets the reply, and runs its calls."""
        reader = self.processor.reader(self.last)
        reader.feed(ids_of_text(self.processor, output))
        reader.finish()
        for client, request in zip(self.clients, self.requests, strict=True):
            client.take(client.writer("m", request).whole([Event(reader.reply)]))
            for number, call in enumerate(reader.reply.tool_calls):
                client.answer(call["id"], f"Result {number}")
        return reader.reply


def by_template_alone(processor, row, ids):
    """Whether the template, given the right reading of a reply, repeats the prompt and the reply."""
    template = processor.preprocessor.checkpoint.template
    start = [{"role": "user", "content": QUESTION}]
    results = [{"role": "tool", "tool_call_id": one, "name": "tide_table", "content": "Low"} for one in ids]
    for arguments in (dict, partial(json.dumps, ensure_ascii=False)):
        turn = {"role": "assistant", "content": row["content"]}
        if row["reasoning"]:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking", "tool_plan"), row["reasoning"])
        if ids:
            made = [{"name": call["name"], "arguments": arguments(call["arguments"])} for call in row["calls"]]
            turn["tool_calls"] = [{"id": i, "type": "function", "function": f} for i, f in zip(ids, made, strict=True)]
        try:
            before, after = (
                template.render(messages, row["tools"] or None, True, row["chat_template_kwargs"])
                for messages in (start, [*start, turn, *(results or start)])
            )
        except RequestError:
            continue
        if after.startswith(before + row["output"]):
            return True
    return False


@pytest.mark.parametrize("name", NAMES)
def test_one_prompt_on_every_api_which_only_grows(name):
    processor = public_processor(name)
    for row in public_replies().get(name, ()):
        if len(row["messages"]) > 1 or not row["end"]:
            continue
        loop = Loop(name, row["tools"], row["chat_template_kwargs"])
        loop.say("user", QUESTION)
        try:
            prompt = loop.prompt()
        except RequestError as error:
            assert "would drop the tools" in str(error)
            continue
        ids = [call["id"] for call in loop.reply(row["output"] + row["end"]).tool_calls]
        if not ids:
            loop.say("user", QUESTION)
        second = loop.prompt()
        loop.say("system", NOTE)
        noted = loop.prompt()
        assert noted.rindex(NOTE) > noted.rindex(QUESTION), row["name"]
        if len(ids) == len(row["calls"]) and by_template_alone(processor, row, ids):
            assert second.startswith(prompt + row["output"]), row["name"]
            assert noted.startswith(prompt + row["output"]), row["name"]
