"""Events -> Anthropic's message, whole or in events."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.blocks import Block, BlockWriter, Kind
from tritok.gateway.protocols.body import ApiRequest
from tritok.gateway.protocols.writer import Json
from tritok.postprocessing.scored_tokens import ScoredToken

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and their key.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
# Clients drop reasoning that has no signature, in place of sending it back. Nothing checks this one.
_SIGNATURE = "dHJpdG9r"


class MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._id = f"msg_{uuid.uuid4().hex}"

    def reply(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def started(self) -> list[Json]:
        message = self.reply()
        message["usage"]["output_tokens"] = 0
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def grew(self, block: Block, text: str, logprobs: Sequence[ScoredToken]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.REASONING:
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def last_chunks(self) -> list[Json]:
        if self.last.finish_reason != "length" and any(b.kind is Kind.CALL and not b.is_whole for b in self.blocks):
            # Anthropic's SDKs complete broken JSON, and would run half a call.
            message = "The model began a call and did not complete it. Send the request again, or force the call."
            raise ApiError(500, message)
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _ending(self) -> Json:
        if self.last.stop_string and self.last.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_string}
        return {"stop_reason": _STOP_REASONS.get(self.last.finish_reason), "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, the tokens from the cache are not among the input tokens."""
        cached = self.tally.cached_tokens
        usage = {"input_tokens": self.tally.input_tokens - (cached or 0), "output_tokens": self.tally.output_tokens}
        if cached is not None:
            usage["cache_read_input_tokens"] = cached
        return usage


def _content(block: Block) -> Json:
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is Kind.CALL:
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    content = {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.pieces:
        content["signature"] = _SIGNATURE
    return content


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
