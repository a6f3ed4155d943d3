"""Events -> the replies of the responses API, which fit both OpenAI's schema and that of Open Responses."""

import itertools
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.openai_replies import chat_logprobs
from tritok.gateway.protocols.packed_reasoning import pack_reasoning
from tritok.gateway.protocols.response_tools import Callee
from tritok.gateway.protocols.responses import ResponseRequest, Section, entry_name
from tritok.gateway.protocols.writer import Block, BlockWriter, Json, Kind, encoded
from tritok.postprocessing.tokens import ScoredToken
from tritok.preprocessing.chat.tools import custom_input
from tritok.serving.events import Event

# Stores a response's entries, and says whether it could.
Save = Callable[[Mapping[str, bytes]], Awaitable[bool]]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}


class ResponseWriter(BlockWriter):
    request: ResponseRequest
    writes_empty_text = keeps_words_after_calls = True
    stream_end = b"data: [DONE]\n\n"

    def __init__(self, model: str, request: ResponseRequest, save: Save, is_open_responses: bool = False) -> None:
        """The two schemas differ in the names of the events about reasoning, which `is_open_responses` chooses."""
        super().__init__(model, request)
        self._save = save
        self._event_names = {
            Kind.REASONING: "reasoning" if is_open_responses else "reasoning_text",
            Kind.TEXT: "output_text",
            Kind.CALL: "function_call_arguments",
        }
        self._key, self._created = secrets.token_hex(16), int(time.time())
        self._numbers = itertools.count()
        self._done_items: list[Json] = []

    async def answer(self, events: Sequence[Event]) -> Json:
        return await self._stored(self.whole(events))

    async def closing_chunks(self) -> list[Json]:
        """The response is stored first, so that the client's next request finds it."""
        chunks = self.last_chunks()
        return [chunk | {"response": await self._stored(chunk["response"])} for chunk in chunks]

    def reply(self) -> Json:
        response = {"id": f"resp_{self._key}", "object": "response", "created_at": self._created, "model": self.model}
        response |= self.request.repeated
        response.update(status="in_progress", completed_at=None, error=None, incomplete_details=None)
        if self.last.finish_reason == "length":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif self.last.finish_reason:
            response.update(status="completed", completed_at=int(time.time()))
        # Clients run every call that they find here.
        output = [item for item in self._done_items if item["type"] != "function_call" or item["status"] == "completed"]
        return response | {"store": self.request.history is not None, "output": output, "usage": self._usage()}

    def started(self) -> list[Json]:
        return [self._event(name, response=self.reply()) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        if self._is_held(block):
            return []
        item = self._item(block, "in_progress")
        if block.kind is Kind.CALL:
            return [self._added(item)]
        return [
            self._added(item | {"content": []}),
            self._event("content_part.added", **self._place(block), part=_part(block)),
        ]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        if self._is_held(block):
            return []
        event = self._event(f"{self._event_names[block.kind]}.delta", **self._place(block), delta=text)
        if block.kind is Kind.TEXT:
            event["logprobs"] = chat_logprobs(logprobs)
        return [event]

    def closed(self, block: Block) -> list[Json]:
        if self._is_held(block):
            return self._whole_call(block) if block.is_whole else []
        status = "completed"
        if not block.is_whole and (block.kind is Kind.CALL or self.last.finish_reason == "length"):
            status = "incomplete"
        item = self._item(block, status)
        done = self._event(f"{self._event_names[block.kind]}.done", **self._place(block))
        events = [done]
        if block.kind is Kind.CALL:
            done.update(name=item["name"], arguments=block.text)
        else:
            done["text"] = block.text
            events.append(self._event("content_part.done", **self._place(block), part=_part(block)))
        if block.kind is Kind.TEXT:
            done["logprobs"] = chat_logprobs(block.logprobs)
        if block.kind is Kind.REASONING and self.request.packs_reasoning:
            item["encrypted_content"] = pack_reasoning(block.text)
        return [*events, self._done(item)]

    def last_chunks(self) -> list[Json]:
        response = self.reply()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: ApiError) -> list[Json]:
        """The `openai` package raises for an event with the key `error`, and other clients for `response.failed`."""
        failed = self.reply() | {"status": "failed", "completed_at": None, "store": False}
        failed["error"] = {"code": "server_error", "message": str(error)}
        details = error.body()
        event = {**details["error"], **details, "type": "error", "sequence_number": next(self._numbers)}
        return [event, self._event("failed", response=failed)]

    async def _stored(self, response: Json) -> Json:
        """Stores a finished response, if its request allows that. Its `store` then says whether that worked."""
        if self.request.history is None:
            return response
        sections = {
            Section.INPUT: self.request.history,
            Section.BODY: encoded(response),
            Section.OUTPUT: encoded(response["output"]),
        }
        entries = {entry_name(self._key, section): value for section, value in sections.items()}
        return response | {"store": await self._save(entries)}

    def _callee(self, block: Block) -> Callee:
        return self.request.callees.get(block.call.name) or Callee(block.call.name)

    def _is_held(self, block: Block) -> bool:
        """Only a function's call streams. Half of a custom tool's text would look whole, and be run."""
        return block.kind is Kind.CALL and self._callee(block).kind != "function"

    def _whole_call(self, block: Block) -> list[Json]:
        item = self._item(block, "completed")
        if item["type"] == "tool_search_call":
            return [self._added(item | {"status": "in_progress"}), self._done(item)]
        return [
            self._added(item | {"status": "in_progress", "input": ""}),
            self._event("custom_tool_call_input.delta", **self._place(block), delta=item["input"]),
            self._event("custom_tool_call_input.done", **self._place(block), input=item["input"]),
            self._done(item),
        ]

    def _event(self, name: str, **values: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **values}

    def _added(self, item: Json) -> Json:
        return self._event("output_item.added", output_index=len(self._done_items), item=item)

    def _done(self, item: Json) -> Json:
        self._done_items.append(item)
        return self._event("output_item.done", output_index=len(self._done_items) - 1, item=item)

    def _item_id(self, block: Block) -> str:
        kind = "reasoning" if block.kind is Kind.REASONING else "message"
        if block.kind is Kind.CALL:
            kind = self._callee(block).kind
        return f"{_ID_PREFIXES[kind]}_{self._key}{block.index:04}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": len(self._done_items)}
        if block.kind is not Kind.CALL:
            place["content_index"] = 0
        return place

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        callee = self._callee(block)
        item["call_id"] = block.call.id
        if callee.kind == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": json.loads(block.text)}
        item["name"] = callee.name
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.kind == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _usage(self) -> Json:
        """The counts so far. One schema requires them in every response, and the other allows no null."""
        tally = self.tally
        return {
            "input_tokens": tally.input_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": tally.output_tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": tally.input_tokens + tally.output_tokens,
        }


def _part(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": chat_logprobs(block.logprobs)}
