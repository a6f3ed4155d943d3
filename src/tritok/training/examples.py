"""One conversation -> the ids to train on, or the prompt and answer to evaluate with."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.media_tensor import Array
from tritok.contract.values import refuse
from tritok.errors import RequestError
from tritok.preprocessing.chat.messages import Conversation
from tritok.preprocessing.length import Truncation
from tritok.preprocessing.media.expand import Expanded
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request
from tritok.training.labels import Turns, find_turns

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


def _turns(preprocessor: Preprocessor, conversation: Conversation) -> Turns:
    chat = preprocessor.encoder.require_chat()
    return find_turns(preprocessor.checkpoint, preprocessor.reply_format, chat, conversation)


def _checked(preprocessor: Preprocessor, request: Request, example: Example) -> Example:
    if len(example.ids) > preprocessor.capacity.max_input:
        raise preprocessor.capacity.too_long("messages", len(example.ids), request.truncate)
    return example
