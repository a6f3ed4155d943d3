"""Events -> the objects of OpenAI's chat and completions APIs, whole or in chunks."""

import json
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.body import ApiRequest
from tritok.gateway.protocols.writer import Json, ReplyWriter
from tritok.postprocessing.call_stream import CallPart
from tritok.postprocessing.reader import Delta
from tritok.postprocessing.tokens import ScoredToken
from tritok.preprocessing.chat.tools import custom_input
from tritok.serving.events import Event


class ChoicesWriter(ReplyWriter):
    stream_end = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._opened = 0
        self._returns_ids = "return_token_ids" in request.rows[0]
        # For each choice, the frame of a chunk of text: what comes before the text, and what after.
        self._text_frames: dict[int, tuple[bytes, bytes]] = {}

    def whole(self, events: Sequence[Event]) -> Json:
        reply: Json = {**self._head, "object": self.whole_object, "choices": []}
        for event in sorted(events, key=self._index_of):
            delta = event.delta
            if self.request.is_prompt_only:
                delta = _only_the_prompt(event)
                self.tally.output_tokens = self.tally.reasoning_tokens = 0
            choice = _choice(self._index_of(event), self._content(delta), delta.finish_reason)
            if "logprobs" in self.request.rows[0]:
                choice["logprobs"] = self._logprobs(delta.logprobs)
            if self._returns_ids:
                choice["token_ids"] = delta.token_ids
                self._add_prompt_ids(reply, choice, event.delta.prompt_ids)
            reply["choices"].append(choice)
        return reply | {"usage": self._usage()}

    def frames_of(self, event: Event) -> bytes:
        """Nearly every event is a piece of text alone, and their frames differ in nothing else."""
        delta, index = event.delta, self._index_of(event)
        has_more = delta.reasoning or delta.call_parts or delta.logprobs or delta.finish_reason or self._returns_ids
        if has_more or not delta.text or index >= self._opened or self.request.continuous_usage:
            return super().frames_of(event)
        if index not in self._text_frames:
            mark = uuid.uuid4().hex
            frame = super().frames_of(Event(Delta(mark), event.row, event.sequence))
            before, _, after = frame.partition(json.dumps(mark).encode())
            self._text_frames[index] = before, after
        before, after = self._text_frames[index]
        return before + json.dumps(delta.text).encode() + after

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.is_empty:
            return
        delta, index = event.delta, self._index_of(event)
        prompt_ids = delta.prompt_ids
        for chunk in self._chunks_of(delta, index):
            if prompt_ids:
                self._add_prompt_ids(chunk, chunk["choices"][0], prompt_ids)
                prompt_ids = ()
            yield chunk

    def _chunks_of(self, delta: Delta, index: int) -> Iterator[Json]:
        # The `openai` package fails on a choice that opens before those with lower numbers.
        while self._opened <= index:
            only_calls = self._opened == index and bool(delta.call_parts) and not delta.text
            for content in self._opening(only_calls):
                yield self._chunk([_choice(self._opened, content, "")])
            self._opened += 1
        logprobs, token_ids = delta.logprobs, delta.token_ids
        for content, finish_reason in self._steps(delta):
            choice = _choice(index, content, finish_reason)
            if logprobs:
                choice["logprobs"], logprobs = self._logprobs(logprobs), ()
            if self._returns_ids:
                choice["token_ids"], token_ids = token_ids, ()
            yield self._chunk([choice])

    def last_chunks(self) -> list[Json]:
        if not self.request.include_usage:
            return []
        return [self._chunk([]) | {"usage": self._usage()}]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def _index_of(self, event: Event) -> int:
        """Choices are numbered prompt by prompt. Any that the server's defaults or a plugin added come after all."""
        asked = self.request.choices_per_prompt
        if event.sequence < asked:
            return event.row * asked + event.sequence
        return event.sequence * len(self.request.rows) + event.row

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._head, "object": self.chunk_object, "choices": choices}
        if self.request.continuous_usage:
            chunk["usage"] = self._usage()
        elif self.request.include_usage:
            chunk["usage"] = None
        return chunk

    def _usage(self) -> Json:
        prompt, completion = self.tally.input_tokens, self.tally.output_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        usage["completion_tokens_details"] = {"reasoning_tokens": self.tally.reasoning_tokens}
        if self.tally.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.tally.cached_tokens}
        return usage

    @abstractmethod
    def _add_prompt_ids(self, reply: Json, choice: Json, ids: Sequence[int]) -> None:
        """Puts them where vLLM does, in a whole reply or in a choice's first chunk."""

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """What a whole choice says."""

    @abstractmethod
    def _opening(self, only_calls: bool) -> list[Json]:
        """What the chunks say that open a choice."""

    @abstractmethod
    def _steps(self, delta: Delta) -> list[tuple[Json, str]]:
        """What each further chunk says, and its finish reason. There is at least one."""

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


def _choice(index: int, content: Json, finish_reason: str) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason or None}


def _only_the_prompt(event: Event) -> Delta:
    tokens = event.delta.logprobs[: event.input_tokens]
    return Delta("".join(token["token"] for token in tokens), finish_reason="length", logprobs=tokens)


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _add_prompt_ids(self, reply: Json, choice: Json, ids: Sequence[int]) -> None:
        choice["prompt_token_ids"] = ids

    def _content(self, delta: Delta) -> Json:
        content = {"text": delta.text}
        if delta.reasoning:
            content["reasoning_content"] = delta.reasoning
        return content

    def _opening(self, only_calls: bool) -> list[Json]:
        return []

    def _steps(self, delta: Delta) -> list[tuple[Json, str]]:
        return [(self._content(delta), delta.finish_reason)]

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [_likeliest_by_text(token) for token in tokens],
            "text_offset": [token["offset"] for token in tokens],
        }


def _likeliest_by_text(token: ScoredToken) -> dict[str, float] | None:
    """It always has the token itself. Of two with one text, the likelier counts."""
    if token["logprob"] is None:
        return None
    likeliest: dict[str, float] = {}
    for other in (*token["top_logprobs"], token):
        likeliest.setdefault(other["token"], other["logprob"])
    return likeliest


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(model, request)
        self._calls: dict[int, _CustomCalls] = defaultdict(lambda: _CustomCalls(request.custom_tools))

    def chunks(self, event: Event) -> Iterator[Json]:
        if self.request.custom_tools and event.delta.call_parts:
            parts = list(self._calls[self._index_of(event)].gathered(event.delta.call_parts))
            event = replace(event, delta=replace(event.delta, call_parts=parts))
        return super().chunks(event)

    def _add_prompt_ids(self, reply: Json, choice: Json, ids: Sequence[int]) -> None:
        reply["prompt_token_ids"] = ids

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message.update(content=delta.text or None, tool_calls=list(map(self._whole_call, delta.tool_calls)))
        return {"message": message}

    def _opening(self, only_calls: bool) -> list[Json]:
        if only_calls:
            return [{"delta": {"role": "assistant", "content": None}}]
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _steps(self, delta: Delta) -> list[tuple[Json, str]]:
        """Each chunk has one kind of content, as OpenAI's do, since many clients read only one."""
        contents: list[Json] = []
        if delta.reasoning:
            contents.append({"reasoning_content": delta.reasoning})
        if delta.text:
            contents.append({"content": delta.text})
        contents += [{"tool_calls": [self._call_delta(part)]} for part in delta.call_parts]
        steps = [({"delta": content}, "") for content in contents]
        if delta.finish_reason or not steps:
            steps.append(({"delta": {}}, delta.finish_reason))
        return steps

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {"content": chat_logprobs(tokens), "refusal": None}

    def _whole_call(self, call: Json) -> Json:
        function = call["function"]
        if function["name"] in self.request.custom_tools:
            return _custom_call(call["id"], function["name"], function["arguments"])
        return call

    def _call_delta(self, part: CallPart) -> Json:
        if not part.name:
            return {"index": part.number, "function": {"arguments": part.arguments}}
        if part.name in self.request.custom_tools:
            return {"index": part.number, **_custom_call(part.id, part.name, part.arguments)}
        function = {"name": part.name, "arguments": ""}
        return {"index": part.number, "id": part.id, "type": "function", "function": function}


def _custom_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


class _CustomCalls:
    """Makes one part of each call of a custom tool, since its input is known only from the whole JSON."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._held: list[CallPart] = []
        # Held calls that never became whole. They leave no gap in the numbers.
        self._dropped = 0

    def gathered(self, parts: Sequence[CallPart]) -> Iterator[CallPart]:
        for part in parts:
            if part.name and self._held:
                self._held, self._dropped = [], self._dropped + 1
            number = part.number - self._dropped
            if part.name not in self._names and not self._held:
                yield part._replace(number=number)
                continue
            self._held.append(part)
            if part.is_last:
                held, self._held = self._held, []
                yield CallPart(number, held[0].id, held[0].name, "".join(each.arguments for each in held), True)


def chat_logprobs(tokens: Sequence[ScoredToken]) -> list[Json]:
    return [_scored(token) | {"top_logprobs": list(map(_scored, token["top_logprobs"]))} for token in tokens]


def _scored(token: ScoredToken) -> Json:
    return {"token": token["token"], "logprob": token["logprob"], "bytes": token["bytes"]}
