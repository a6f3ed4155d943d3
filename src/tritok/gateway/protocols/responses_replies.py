"""Events -> a response of OpenAI's responses API, whole or in events."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.blocks import Block, BlockWriter, Kind
from tritok.gateway.protocols.body import ApiRequest
from tritok.gateway.protocols.openai_replies import chat_logprobs
from tritok.gateway.protocols.writer import Json
from tritok.postprocessing.scored_tokens import ScoredToken

# What an item's id starts with, and what the events about its text do.
_NAMES = {
    Kind.REASONING: ("rs", "reasoning_text"),
    Kind.TEXT: ("msg", "output_text"),
    Kind.CALL: ("fc", "function_call_arguments"),
}


class ResponseWriter(BlockWriter):
    writes_empty_text = True

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._key, self._created = uuid.uuid4().hex, int(time.time())
        self._numbers = itertools.count()
        self._done_items: list[Json] = []

    def reply(self) -> Json:
        response = {"id": f"resp_{self._key}", "object": "response", "created_at": self._created, "model": self.model}
        response |= self.request.repeated
        response.update(status="in_progress", error=None, incomplete_details=None, usage=None, store=False)
        if self.last.finish_reason:
            response.update(status="completed", usage=self._usage())
        if self.last.finish_reason == "length":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        # Clients run every call that they find here.
        output = [item for item in self._done_items if item["type"] != "function_call" or item["status"] == "completed"]
        return response | {"output": output}

    def started(self) -> list[Json]:
        return [self._event(name, response=self.reply()) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind is Kind.CALL:
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._event("content_part.added", **self._place(block), part=_part(block)),
        ]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        event = self._event(f"{_NAMES[block.kind][1]}.delta", **self._place(block), delta=text)
        if block.kind is Kind.TEXT:
            event["logprobs"] = chat_logprobs(logprobs)
        return [event]

    def closed(self, block: Block) -> list[Json]:
        status = "completed"
        if not block.is_whole and (block.kind is Kind.CALL or self.last.finish_reason == "length"):
            status = "incomplete"
        self._done_items.append(self._item(block, status))
        done = self._event(f"{_NAMES[block.kind][1]}.done", **self._place(block))
        events = [done]
        if block.kind is Kind.CALL:
            done.update(name=block.call.name, arguments=block.text)
        else:
            done["text"] = block.text
            events.append(self._event("content_part.done", **self._place(block), part=_part(block)))
        if block.kind is Kind.TEXT:
            done["logprobs"] = chat_logprobs(block.logprobs)
        return [*events, self._event("output_item.done", output_index=block.index, item=self._done_items[-1])]

    def last_chunks(self) -> list[Json]:
        response = self.reply()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: ApiError) -> list[Json]:
        """The `openai` package raises for an event with the key `error`, and other clients for `response.failed`."""
        failed = self.reply() | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        details = error.body()
        event = {**details["error"], **details, "type": "error", "sequence_number": next(self._numbers)}
        return [event, self._event("failed", response=failed)]

    def _event(self, name: str, **values: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **values}

    def _item_id(self, block: Block) -> str:
        return f"{_NAMES[block.kind][0]}_{self._key}{block.index:04}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind is not Kind.CALL:
            place["content_index"] = 0
        return place

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _usage(self) -> Json:
        """The two details are required. Reasoning counts among the output tokens, but not by itself."""
        tally = self.tally
        return {
            "input_tokens": tally.input_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": tally.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tally.input_tokens + tally.output_tokens,
        }


def _part(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": chat_logprobs(block.logprobs)}
