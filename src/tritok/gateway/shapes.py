"""`ensemble`'s replies -> OpenAI's objects, whole or in chunks."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from tritok.gateway.fields import Order
from tritok.gateway.upstream import Piece
from tritok.postprocessing.reader import Delta

Json = dict[str, Any]


class Shape(ABC):
    """One request's answer."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, order: Order) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._order = order
        self._choices_per_prompt = order.prompts[0].get("num_return_sequences", 1)
        self._begun: set[int] = set()
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, pieces: Iterable[Piece]) -> Json:
        """An unstreamed request gets one piece for each choice."""
        choices = []
        for piece in sorted(pieces, key=lambda piece: piece.choice):
            self._count(piece)
            choices.append(_choice(piece.choice, self._content(piece.delta), piece.delta.finish_reason))
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, piece: Piece) -> Iterator[Json]:
        self._count(piece)
        first = piece.choice not in self._begun
        self._begun.add(piece.choice)
        for content, finish_reason in self._steps(piece.delta, first):
            yield self._chunk([_choice(piece.choice, content, finish_reason)], None)

    def last_chunks(self) -> list[Json]:
        return [self._chunk([], self._usage())] if self._order.include_usage else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._order.include_usage else chunk

    def _count(self, piece: Piece) -> None:
        self._completion_tokens += piece.delta.num_output_tokens
        if piece.choice % self._choices_per_prompt == 0:
            self._prompt_tokens += piece.delta.num_input_tokens

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """What a whole choice says."""

    @abstractmethod
    def _steps(self, delta: Delta, first: bool) -> Iterator[tuple[Json, str]]:
        """What each chunk says, and its finish reason."""


def _choice(index: int, content: Json, finish_reason: str) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason or None}


class Completion(Shape):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text} | ({"reasoning_content": delta.reasoning} if delta.reasoning else {})

    def _steps(self, delta: Delta, first: bool) -> Iterator[tuple[Json, str]]:
        yield self._content(delta), delta.finish_reason


class Chat(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message.update(content=delta.text or None, tool_calls=json.loads(delta.tool_calls))
        return {"message": message}

    def _steps(self, delta: Delta, first: bool) -> Iterator[tuple[Json, str]]:
        """One kind of news a chunk, as OpenAI sends it: many clients read only one."""
        if first:
            only_calls = delta.tool_calls and not delta.text
            yield {"delta": {"role": "assistant", "content": None if only_calls else ""}}, ""
        if delta.reasoning:
            yield {"delta": {"reasoning_content": delta.reasoning}}, ""
        if delta.text:
            yield {"delta": {"content": delta.text}}, ""
        for index, call in enumerate(json.loads(delta.tool_calls) if delta.tool_calls else ()):
            yield {"delta": {"tool_calls": [{"index": index, **call}]}}, ""
        if delta.finish_reason:
            yield {"delta": {}}, delta.finish_reason
