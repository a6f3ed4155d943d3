"""One conversation -> the ids to train on, or the prompt and answer to evaluate with."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritok.checkpoint.families import COMPANION_STOPS
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.reply_format import FoundFormat
from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.media_tensor import Array
from tritok.contract.values import refuse
from tritok.errors import RequestError
from tritok.preprocessing.chat.layouts import LayoutChat
from tritok.preprocessing.chat.messages import REASONING_KEYS, Conversation, append_text, text_of
from tritok.preprocessing.chat.render import TemplateChat
from tritok.preprocessing.length import Truncation
from tritok.preprocessing.media.expand import Expanded
from tritok.preprocessing.media.plain import PlainChat
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request

IGNORED = -100


@dataclass(frozen=True)
class Example:
    ids: Ids
    # For training, a label for each id. For evaluation, the answer's ids.
    target: Array
    expanded: Expanded | None


def for_training(preprocessor: Preprocessor, request: Request) -> Example:
    conversation = _closed(_read(preprocessor, request))
    _check_weights(conversation)
    # One id is kept for an end token that the template may not write.
    longest = preprocessor.capacity.max_input - 1
    conversation, _, items = preprocessor.encoder.fit(request, conversation, Truncation(longest, longest))
    turns = _turns(preprocessor, conversation)
    if not turns.spans:
        raise RequestError("messages has no message from the assistant, so nothing would be labelled. Add the answer.")
    said = np.zeros(len(turns.ids), dtype=bool)
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    # A model that takes one prompt has a span only for the last answer.
    for (start, end), answer in zip(reversed(turns.spans), reversed(answers), strict=False):
        said[start:end] = answer.get("weight", 1) == 1
    if not said.any():
        raise RequestError(
            "Every answer in messages has weight 0, so nothing would be labelled. Leave the example out."
        )
    ids = turns.ids
    if expanded := preprocessor.encoder.expand(conversation, ids, items):
        ids, said = expanded.ids, np.repeat(said & ~expanded.anchors, expanded.widths)
    return _checked(preprocessor, request, Example(ids, np.where(said, ids, IGNORED), expanded))


def for_evaluation(preprocessor: Preprocessor, request: Request) -> Example:
    """The last message, if it is the assistant's, is the answer. The prompt is the server's for all before it."""
    whole = _closed(_read(preprocessor, request))
    messages, answer = whole.messages, np.empty(0, dtype=np.int32)
    if messages[-1]["role"] == "assistant":
        if len(messages) == 1:
            raise RequestError("messages has an answer, but no prompt before it. Add the user's message.")
        turns = _turns(preprocessor, preprocessor.encoder.require_chat().adapt(whole))
        messages, answer = messages[:-1], turns.ids[slice(*turns.spans[-1])]
    conversation, ids, items = preprocessor.encoder.fit(
        request,
        replace(whole, messages=messages, add_generation_prompt=True),
        preprocessor.capacity.truncation(request),
    )
    expanded = preprocessor.encoder.expand(conversation, ids, items)
    return _checked(preprocessor, request, Example(expanded.ids if expanded else ids, answer, expanded))


def _read(preprocessor: Preprocessor, request: Request) -> Conversation:
    [conversation] = preprocessor.normalise([request])
    if conversation is None:
        raise RequestError("Labels need messages, which say what the assistant wrote. Give messages.")
    return conversation


def _check_weights(conversation: Conversation) -> None:
    for n, message in enumerate(conversation.messages):
        if "weight" not in message:
            continue
        if message["role"] != "assistant" and message["weight"] != 0:
            refuse(f"messages[{n}].weight", message["weight"], "0, since only the assistant's messages are labelled")
        if message["weight"] not in (0, 1):
            refuse(f"messages[{n}].weight", message["weight"], "0 or 1, since a label has no other weight")


def _closed(conversation: Conversation) -> Conversation:
    """The server would carry on a last message from the assistant."""
    return replace(conversation, add_generation_prompt=False, continue_final=False)


@dataclass(frozen=True)
class Turns:
    # The whole conversation, closed.
    ids: Ids
    # Where each assistant message starts and ends in `ids`.
    spans: list[tuple[int, int]]


def _turns(preprocessor: Preprocessor, conversation: Conversation) -> Turns:
    chat = preprocessor.encoder.require_chat()
    return find_turns(preprocessor.checkpoint, preprocessor.reply_format, chat, conversation)


def _checked(preprocessor: Preprocessor, request: Request, example: Example) -> Example:
    if len(example.ids) > preprocessor.capacity.max_input:
        raise preprocessor.capacity.too_long("messages", len(example.ids), request.truncate)
    return example


_MARK = "60481729503817264950"
_CALL_MARK = "39174062858204716395"
# A token that closes a turn in mid-conversation need not be one that stops a reply, as in gpt-oss.
_CLOSER = re.compile(r"(?<![a-z])(end|eo[mst])(?![a-z])", re.IGNORECASE)


def find_turns(
    checkpoint: Checkpoint, found: FoundFormat, chat: TemplateChat | LayoutChat | PlainChat, conversation: Conversation
) -> Turns:
    """Finds the ids that the assistant wrote: each turn's content, and the token that ends the turn.

    `conversation` has been adapted to `chat`, has no generation prompt, and is not continued.
    """
    if isinstance(chat, TemplateChat):
        finder = _InTemplate(checkpoint, found, chat, conversation)
        ids, spans = finder.ids, list(finder.spans())
    elif isinstance(chat, LayoutChat):
        ids = chat.encode(conversation).tolist()
        spans = list(_in_layout(checkpoint, chat, conversation, ids))
    else:
        prompt, answer = chat.halves(conversation)
        ids, spans = prompt + answer, [(len(prompt), len(prompt + answer))] * bool(_assistants(conversation))
    last = conversation.messages[-1]
    if last["role"] == "assistant":
        start, end = spans[-1]
        if end == start or ids[end - 1] not in checkpoint.stop_ids:
            # The next turn's opener would end this one, or nothing does. The model must still learn to stop.
            ids = [*ids[:end], _end_id(checkpoint, last)]
            spans[-1] = (start, end + 1)
    return Turns(np.array(ids, dtype=np.int32), spans)


def _assistants(conversation: Conversation) -> list[int]:
    return [n for n, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def _closes(checkpoint: Checkpoint, token: int) -> bool:
    tokenizer = checkpoint.tokenizer
    return token in checkpoint.stop_ids or (
        token in tokenizer.special_ids and bool(_CLOSER.search(tokenizer.decode([token])))
    )


def _end_id(checkpoint: Checkpoint, message: Message) -> int:
    tokenizer, end = checkpoint.tokenizer, checkpoint.ids.end.value
    others = COMPANION_STOPS.get(tokenizer.decode([end]), ()) if "tool_calls" in message else ()
    return next((token for token in map(tokenizer.token_id, others) if token is not None), end)


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common start."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _in_layout(
    checkpoint: Checkpoint, chat: LayoutChat, conversation: Conversation, ids: list[int]
) -> Iterator[tuple[int, int]]:
    """A layout never rewrites a turn, so the ids of the first messages are the first ids."""
    messages, stops = conversation.messages, checkpoint.stop_ids

    def length(shorter: list[Message], prompt: bool = False, unfinished: bool = False) -> int:
        start = replace(conversation, messages=shorter, add_generation_prompt=prompt, continue_final=unfinished)
        return _shared(chat.encode(start).tolist(), ids)

    for n in _assistants(conversation):
        if n:
            start = length(messages[:n], prompt=True)
        else:
            start = length([{"role": "assistant", "content": ""}], unfinished=True)
        end = length(messages[: n + 1])
        start = min(start, end)
        closed = next((place + 1 for place in range(start, end) if ids[place] in stops), None)
        yield start, closed or end + (start < end < len(ids) and ids[end] in stops)


class _InTemplate:
    """Finds a turn by rendering the conversation again with a mark in its place. No template is known by name."""

    def __init__(
        self, checkpoint: Checkpoint, found: FoundFormat, chat: TemplateChat, conversation: Conversation
    ) -> None:
        self._found = found
        self._checkpoint, self._chat, self._conversation = checkpoint, chat, conversation
        self._rendered = chat.render(conversation)
        self._text = self._rendered.text
        self.ids: list[int] = chat.ids_of(self._rendered).tolist()

    def spans(self) -> Iterator[tuple[int, int]]:
        for n in _assistants(self._conversation):
            before, after = self._around(n)
            start = self._start(n, before, after is not None)
            first = self._token_at(start)
            plain = "tool_calls" not in self._conversation.messages[n]
            if plain and after is not None and self._text.endswith(after):
                end = self._past_answer_close(max(start, len(self._text) - len(after)))
                yield first, self._with_closer(self._token_at(end, round_up=True))
            else:
                yield first, self._end_of_calls(n, first)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        """Empty where the template refuses."""
        try:
            other = replace(self._conversation, messages=messages, add_generation_prompt=prompt)
            return self._chat.render(other, check=False).text if messages else ""
        except RequestError:
            return ""

    def _around(self, n: int) -> tuple[str, str | None]:
        """The text before and after a mark that stands for all that message `n` says. None if it does not show."""
        messages = self._conversation.messages
        marked: Message = {key: value for key, value in messages[n].items() if key not in REASONING_KEYS}
        marked["content"] = _MARK
        if "tool_calls" in marked:
            marked["tool_calls"] = [_marked_call(call) for call in marked["tool_calls"]]
        text = self._render([*messages[:n], marked, *messages[n + 1 :]])
        if _CALL_MARK in text.partition(_MARK)[0]:
            return text.partition(_CALL_MARK)[0], None
        if _MARK not in text:
            raise RequestError(f"The chat template does not show messages[{n}], so it cannot be labelled.", "template")
        before, _, after = text.partition(_MARK)
        return before, after

    def _start(self, n: int, before: str, is_content: bool) -> int:
        """Where the content starts. With reasoning or calls in its place, where the generation prompt ends."""
        text, messages = self._text, self._conversation.messages
        limit = _shared(before, text)
        header = min(self._header_end(n) or limit, limit)
        content = text_of(messages[n]["content"]).strip()
        is_inserted = is_content and limit == len(before) and text[header:limit].strip()
        if not is_inserted or (content and text.startswith(content, header)):
            return header
        # Qwen3's empty reasoning is the template's own. A marker that opens the answer is the model's to write.
        return header + len(text[header:limit].removesuffix(self._found.before_answer))

    def _past_answer_close(self, end: int) -> int:
        """Takes in the marker that closes an answer, where the turn goes on after that."""
        if self._text.startswith(self._found.after_answer, end):
            return end + len(self._found.after_answer)
        return end

    def _header_end(self, n: int) -> int | None:
        """Where the generation prompt before message `n` ends, or as much of it as the template kept."""
        text, messages = self._text, self._conversation.messages
        prompt = self._render(messages[:n], prompt=True)
        if prompt and text.startswith(prompt):
            return len(prompt)
        if not n:
            return None
        # The template has rewritten an earlier turn, so count from the end of the previous message.
        marked = [*messages[: n - 1], {**messages[n - 1], "content": append_text(messages[n - 1]["content"], _MARK)}]
        _, found, header = self._render(marked, prompt=True).rpartition(_MARK)
        whole = self._render(marked + messages[n:])
        if not found or _MARK not in whole:
            return None
        start = _shared(whole, text)
        return start + _shared(header, text[start:])

    def _token_at(self, position: int, round_up: bool = False) -> int:
        """The index of the token that holds a character. `round_up` passes one that starts before it."""
        head = self._chat.ids_of(replace(self._rendered, text=self._text[:position])).tolist()
        decode, index = self._checkpoint.tokenizer.decode, _shared(head, self.ids)
        # The last few tokens of a text that was cut may differ from those of the whole.
        base, left = index, len(decode(head[index:]))
        while left and index < len(self.ids) and len(decode(self.ids[base : index + 1])) <= left:
            index += 1
        return index + (round_up and len(decode(self.ids[base:index])) < left)

    def _with_closer(self, end: int) -> int:
        """Takes in the end-of-turn token, if only white space comes before it."""
        for place in range(end, len(self.ids)):
            if _closes(self._checkpoint, self.ids[place]):
                return place + 1
            if self._checkpoint.tokenizer.decode([self.ids[place]]).strip():
                break
        return end

    def _end_of_calls(self, n: int, first: int) -> int:
        """The first stop id between the calls and the next message's words, or else the end of this message."""
        messages, limit = self._conversation.messages, len(self.ids)
        if n + 1 < len(messages):
            changed = self._render([*messages[: n + 1], {**messages[n + 1], "content": _MARK}, *messages[n + 2 :]])
            limit = self._token_at(_shared(changed, self._text)) if changed else limit
        stops, last_call = self._checkpoint.stop_ids, max(first, self._last_call(n))
        if end := next((place + 1 for place in range(last_call, limit) if self.ids[place] in stops), None):
            return end
        own = _shared(self._render(messages[: n + 1]).rstrip(), self._text)
        return max(first, self._token_at(own, round_up=True))

    def _last_call(self, n: int) -> int:
        """The index of a token in the last call of message `n`; 0 without one. A stop id may come before the calls."""
        messages = self._conversation.messages
        calls = messages[n].get("tool_calls")
        if not calls:
            return 0
        marked = messages[n] | {"tool_calls": [*calls[:-1], _marked_call(calls[-1])]}
        before, found, _ = self._render([*messages[:n], marked, *messages[n + 1 :]]).partition(_CALL_MARK)
        if not (found and self._text.startswith(before)):
            return 0
        return self._token_at(len(before))


def _marked_call(call: Message) -> Message:
    return {**call, "function": {**call["function"], "name": _CALL_MARK}}
