"""Events -> OpenAI's objects, whole or in chunks."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from tritok.gateway.body import ApiRequest
from tritok.postprocessing.reader import Delta
from tritok.serving.events import Event

Json = dict[str, Any]


class ReplyWriter(ABC):
    """Writes one request's answer."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: ApiRequest) -> None:
        self.request = request
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._opened = 0
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, events: Iterable[Event]) -> Json:
        """An unstreamed request has one event for each choice."""
        choices = []
        for event in sorted(events, key=self._index_of):
            self._count(event)
            choices.append(_choice(self._index_of(event), self._content(event.delta), event.delta.finish_reason))
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, event: Event) -> Iterator[Json]:
        self._count(event)
        index = self._index_of(event)
        # The `openai` package fails on a choice that opens before those with lower numbers.
        while self._opened <= index:
            only_calls = self._opened == index and bool(event.delta.tool_calls) and not event.delta.text
            for content in self._opening(only_calls):
                yield self._chunk([_choice(self._opened, content, "")])
            self._opened += 1
        for content, finish_reason in self._steps(event.delta):
            yield self._chunk([_choice(index, content, finish_reason)])

    def last_chunks(self) -> list[Json]:
        if not self.request.include_usage:
            return []
        return [self._chunk([]) | {"usage": self._usage()}]

    def _index_of(self, event: Event) -> int:
        """Choices are numbered prompt by prompt. Any that the server's defaults or a plugin added come after all."""
        asked = self.request.choices_per_prompt
        if event.sequence < asked:
            return event.row * asked + event.sequence
        return event.sequence * len(self.request.rows) + event.row

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._head, "object": self.chunk_object, "choices": choices}
        if self.request.include_usage:
            chunk["usage"] = None
        return chunk

    def _count(self, event: Event) -> None:
        self._completion_tokens += event.delta.num_output_tokens
        if event.sequence == 0:
            self._prompt_tokens += event.delta.num_input_tokens

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """What a whole choice says."""

    @abstractmethod
    def _opening(self, only_calls: bool) -> list[Json]:
        """What the chunks say that open a choice."""

    @abstractmethod
    def _steps(self, delta: Delta) -> Iterator[tuple[Json, str]]:
        """What each further chunk says, and its finish reason."""


def _choice(index: int, content: Json, finish_reason: str) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason or None}


class CompletionWriter(ReplyWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta) -> Json:
        content = {"text": delta.text}
        if delta.reasoning:
            content["reasoning_content"] = delta.reasoning
        return content

    def _opening(self, only_calls: bool) -> list[Json]:
        return []

    def _steps(self, delta: Delta) -> Iterator[tuple[Json, str]]:
        yield self._content(delta), delta.finish_reason


class ChatWriter(ReplyWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message.update(content=delta.text or None, tool_calls=delta.tool_calls)
        return {"message": message}

    def _opening(self, only_calls: bool) -> list[Json]:
        if only_calls:
            return [{"delta": {"role": "assistant", "content": None}}]
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _steps(self, delta: Delta) -> Iterator[tuple[Json, str]]:
        """Each chunk has one kind of content, as OpenAI's do, since many clients read only one."""
        if delta.reasoning:
            yield {"delta": {"reasoning_content": delta.reasoning}}, ""
        if delta.text:
            yield {"delta": {"content": delta.text}}, ""
        for index, call in enumerate(delta.tool_calls):
            yield {"delta": {"tool_calls": [{"index": index, **call}]}}, ""
        if delta.finish_reason:
            yield {"delta": {}}, delta.finish_reason
