"""How long a prompt may be, and how it is cut to fit."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.errors import RequestError, TritokError
from tritok.preprocessing.chat.messages import INSTRUCTING_ROLES, Conversation
from tritok.preprocessing.request import Request
from tritok.settings import Settings

_HUGE_TEXT = 1 << 16
_SLICE = 1 << 14
# The most tokens that cutting a text in two is taken to add.
_TOKENS_A_CUT = 16


@dataclass(frozen=True)
class Truncation:
    """A prompt of more than `limit` tokens is cut to `target`. Any other stays whole."""

    limit: int
    target: int


@dataclass(frozen=True)
class Capacity:
    """What the model behind the prompt can take."""

    max_input: int
    # Prompt plus reply.
    window: int
    vocab_size: int
    max_beam_width: int = 2**31 - 1
    # An encoder-decoder's reply does not share the window with its prompt.
    encoder_decoder: bool = False

    @classmethod
    def resolve(cls, checkpoint: Checkpoint, settings: Settings, engine: Capacity | None = None) -> Capacity:
        """Flags may lower a built engine's limits. Without one, they overrule `config.json`."""
        if engine:
            for flag, asked, most in (
                ("--max-input-tokens", settings.max_input_tokens, engine.max_input),
                ("--max-sequence-tokens", settings.max_sequence_tokens, engine.window),
            ):
                if asked > most:
                    raise TritokError(
                        f"{flag} is {asked}, but the engine takes {most}. Lower it, or rebuild the engine."
                    )
        base = engine or cls(
            2**31 - 1,
            checkpoint.window.value,
            checkpoint.vocab_size,
            encoder_decoder=bool(checkpoint.folder.config.get("is_encoder_decoder")),
        )
        window = settings.max_sequence_tokens or base.window
        if settings.max_input_tokens > window and not settings.max_sequence_tokens:
            window += settings.max_input_tokens
        longest = window - 1
        if base.encoder_decoder:
            longest = engine.max_input if engine else window
        return replace(base, window=window, max_input=min(settings.max_input_tokens or base.max_input, longest))

    def room(self, prompt: int) -> int:
        return self.window - (1 if self.encoder_decoder else prompt)

    def truncation(self, request: Request, reserved: int = 0) -> Truncation:
        """Returns how `truncate` cuts a request's prompt, to which `reserved` more tokens will be added.

        Clients send the model's largest `max_tokens` whatever they expect, so that alone cuts nothing. A prompt that
        must be cut leaves room for `max_tokens`, up to a quarter of the window, or for an eighth without it.
        """
        limit = target = self.max_input
        if not self.encoder_decoder:
            if request.min_tokens < self.window:
                limit = min(limit, self.window - request.min_tokens)
            target = min(limit, self.window - min(request.max_tokens or self.window // 8, self.window // 4))
        return Truncation(max(1, limit - reserved), max(1, target - reserved))

    def too_long(self, name: str, tokens: object, truncated: bool = False) -> RequestError:
        fix = "Shorten it, or set truncate to true."
        if truncated:
            fix = "Even the last turn alone is too long; shorten it."
        return RequestError(
            f"The prompt in {name} is too long: {tokens} tokens, over the limit of {self.max_input}. {fix}",
            "too_long",
            fields=[name],
        )

    def overflow(self, text: str, tokenizer: Tokenizer) -> int:
        """About how many tokens a text has that surely cannot fit; otherwise 0. It reads little more than would fit."""
        if len(text) < max(_HUGE_TEXT, 4 * self.max_input):
            return 0
        count = 0
        for end in range(_SLICE, len(text), _SLICE):
            count += len(tokenizer.encode(text[end - _SLICE : end]))
            if count - _TOKENS_A_CUT * (end // _SLICE) > self.max_input * 1.1:
                return count * len(text) // end
        return 0


def truncate_ids(ids: Ids, budget: int, prefix: tuple[int, ...]) -> Ids:
    """Keeps BOS and the end, where a prompt asks its question."""
    head = len(prefix) if tuple(ids[: len(prefix)]) == prefix else 0
    if len(ids) <= max(budget, head + 1):
        return ids
    return np.concatenate([ids[:head], ids[len(ids) - max(budget - head, 1) :]])


def truncate_turns(conversation: Conversation, budget: int, length: Callable[[Conversation], int]) -> Conversation:
    """Drops the fewest old turns that make it fit, or all but the last. System messages stay.

    A turn runs from one user message to the next, so a tool call never loses its result.
    """
    messages = conversation.messages
    starts = [n for n, message in enumerate(messages) if message["role"] == "user" and n]

    def since(start: int) -> Conversation:
        system = [message for message in messages[:start] if message["role"] in INSTRUCTING_ROLES]
        return replace(conversation, messages=system + messages[start:])

    if not starts:
        return conversation
    return since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda n: length(since(n)) <= budget)])
