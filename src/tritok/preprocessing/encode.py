"""Encoding: text, token ids or a conversation -> the prompt's ids, cut to fit where the request asks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.errors import RequestError, blaming
from tritok.formats.spec import CallForm
from tritok.preprocessing.chat.layouts import LayoutChat
from tritok.preprocessing.chat.messages import Conversation, text_of
from tritok.preprocessing.chat.render import TemplateChat
from tritok.preprocessing.length import Capacity, Truncation, truncate_ids, truncate_turns
from tritok.preprocessing.media.expand import Expanded, Items, Media
from tritok.preprocessing.media.parts import sources_of
from tritok.preprocessing.media.plain import PlainChat
from tritok.preprocessing.options import check_id
from tritok.preprocessing.request import Request
from tritok.settings import Settings

Chat = TemplateChat | LayoutChat | PlainChat

# A fast encoder takes milliseconds for this much plain text, so a refusal can give its exact length.
_COUNTED_CHARS = 1 << 19


@dataclass
class Encoded:
    # What the model sees.
    ids: Ids
    # What the engine is sent. One that runs the media processor itself gets a single placeholder for each item.
    engine_ids: Ids
    media: bytes = b""


class Encoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        settings: Settings,
        own_tokens: Collection[str],
        call_forms: Sequence[CallForm] = (),
    ) -> None:
        """`own_tokens` are the control tokens that a system or assistant message may hold: the reply's markers."""
        self._tokenizer = checkpoint.tokenizer
        self._capacity = capacity
        self._settings = settings
        self.chat = _chat_of(checkpoint, settings, own_tokens, call_forms)
        self.media: Media | None = None
        if checkpoint.modality:
            self.media = Media(checkpoint, settings)
        self._decoder_start = checkpoint.folder.model_value("decoder_start_token_id")
        if not isinstance(self._decoder_start, int):
            self._decoder_start = checkpoint.ids.pad.value

    def encode(self, request: Request, conversation: Conversation | None, reserved: int = 0) -> Encoded:
        """`truncate` leaves room for `reserved` more ids."""
        name = request.prompt_field
        with blaming(name):
            truncation = self._capacity.truncation(request, reserved)
            if conversation:
                encoded = self._encode_chat(request, conversation, truncation)
            else:
                encoded = self._encode_text(request, truncation)
            if len(encoded.ids) > self._capacity.max_input:
                raise self._capacity.too_long(name, len(encoded.ids), request.truncate)
            if not len(encoded.ids):
                raise RequestError(f"{name} has no tokens. Give a prompt.")
        return encoded

    def with_prefill(self, request: Request, conversation: Conversation | None, encoded: Encoded, text: str) -> Encoded:
        """The prompt, and trusted text after it."""
        # White space at the prompt's end may join the text's in one token.
        last = self._tokenizer.decode(encoded.ids[-1:].tolist())
        redone = int(last.isspace() and len(encoded.ids) > 1)
        added = self._tokenizer.encode_fragment(last * redone + text)
        growth = len(added) - redone
        if request.truncate and len(encoded.ids) + growth > self._capacity.truncation(request).limit:
            encoded = self.encode(request, conversation, growth)
        if len(encoded.ids) + growth > self._capacity.max_input:
            raise self._capacity.too_long(request.prompt_field, len(encoded.ids) + growth, request.truncate)

        def longer(ids: Ids) -> Ids:
            return np.concatenate([ids[: len(ids) - redone], added], dtype=np.int32)

        return replace(encoded, ids=longer(encoded.ids), engine_ids=longer(encoded.engine_ids))

    def decoder_ids(self, request: Request) -> list[int]:
        """A decoder's prompt starts with its start token, and must not end as a whole text does."""
        if not request.decoder_text_input and not self._capacity.encoder_decoder:
            return []
        ids = self._tokenizer.encode(request.decoder_text_input or "")
        if len(ids) > self._capacity.max_input:
            raise self._capacity.too_long("decoder_text_input", len(ids))
        if self._capacity.encoder_decoder:
            return [self._decoder_start, *ids.tolist()]
        return list(self._with_specials(ids, request).tolist())

    def text_of(self, ids: Ids, skip_special_tokens: bool) -> str:
        text = self._tokenizer.decode(ids.tolist(), skip_special_tokens)
        vocabulary = self._tokenizer.detokenizer
        if isinstance(vocabulary, TokenBytes) and vocabulary.dummy_space:
            return text.removeprefix(" ")
        return text

    def require_chat(self) -> Chat:
        if self.chat is None:
            raise RequestError(
                "This checkpoint has no chat template, so it cannot take messages. "
                "Send text_input, or serve with --chat-template FILE.",
                "template",
                fields=["messages", "text_input"],
            )
        return self.chat

    def load_media(self, conversations: Sequence[Conversation]) -> None:
        """Gets the files of one request's conversations."""
        sources = [source for conversation in conversations for source in sources_of(conversation.messages)]
        if self.media and sources:
            self.media.load(sources)

    def fit(
        self, request: Request, conversation: Conversation, truncation: Truncation
    ) -> tuple[Conversation, Ids, Items]:
        """Adapts a conversation to the template, and truncates it if the request asks.

        Returns what is left, its ids with one placeholder for each item, and the items.
        """
        conversation = self.require_chat().adapt(conversation)
        length, ids = self._measure(conversation)
        items: Items = {}
        if self.media and (ids is not None or request.truncate):
            sources = sources_of(conversation.messages)
            if ids is not None:
                self.media.check_count("messages", ids, len(sources))
            items = self.media.process(sources, request.mm_processor_kwargs or {})
        if request.truncate and length + _growth(conversation, items) > truncation.limit:
            conversation = truncate_turns(
                conversation, truncation.target, lambda kept: self._measure(kept)[0] + _growth(kept, items)
            )
            length, ids = self._measure(conversation)
        if ids is None:
            raise self._capacity.too_long("messages", f"about {length}", request.truncate)
        return conversation, ids, items

    def _measure(self, conversation: Conversation) -> tuple[int, Ids | None]:
        """A conversation's length and ids. One that surely cannot fit gets only an estimate."""
        chat = self.require_chat()
        if isinstance(chat, TemplateChat):
            rendered = chat.render(conversation)
            if estimate := self._capacity.overflow(rendered.mask.reveal(rendered.text), self._tokenizer):
                return estimate, None
            ids = chat.ids_of(rendered)
        else:
            text = "".join(text_of(message["content"]) for message in conversation.messages)
            if estimate := self._capacity.overflow(text, self._tokenizer):
                return estimate, None
            ids = chat.encode(conversation)
        return len(ids), ids

    def expand(self, conversation: Conversation, ids: Ids, items: Items) -> Expanded | None:
        """None for a conversation without media."""
        if not self.media or not items:
            return None
        kept = [items[source] for source in sources_of(conversation.messages)]
        self.media.check_count("messages", ids, len(kept))
        if not kept:
            return None
        return self.media.expand(ids, kept)

    def _encode_chat(self, request: Request, conversation: Conversation, truncation: Truncation) -> Encoded:
        kept, ids, items = self.fit(request, conversation, truncation)
        expanded = self.expand(kept, ids, items)
        if not self.media or not expanded:
            return Encoded(ids, ids)
        return Encoded(expanded.ids, *self.media.for_engine(ids, expanded, request.mm_processor_kwargs or {}))

    def _encode_text(self, request: Request, truncation: Truncation) -> Encoded:
        if request.text_input is None:
            ids = self._given_ids(request)
        else:
            is_quick = self._tokenizer.is_fast and len(request.text_input) < _COUNTED_CHARS
            is_counted = request.truncate or is_quick
            if not is_counted and (estimate := self._capacity.overflow(request.text_input, self._tokenizer)):
                raise self._capacity.too_long("text_input", f"about {estimate}")
            ids = self._with_specials(self._tokenizer.encode(request.text_input), request)
        if request.truncate and len(ids) > truncation.limit:
            ids = truncate_ids(ids, truncation.target, self._tokenizer.prefix)
        if self.media and request.text_input:
            self.media.check_count("text_input", ids, 0)
        return Encoded(ids, ids)

    def _given_ids(self, request: Request) -> Ids:
        assert request.prompt_ids
        # Ids past the vocabulary select rows of a prompt table.
        size = self._capacity.vocab_size + request.options.get("prompt_vocab_size", 0)
        for extreme in (min(request.prompt_ids), max(request.prompt_ids)):
            check_id("One of prompt_ids", extreme, min(size, 2**31))
        ids = np.array(request.prompt_ids, dtype=np.int32)
        if request.add_special_tokens:
            return self._with_specials(ids, request)
        return ids

    def _with_specials(self, ids: Ids, request: Request) -> Ids:
        """Exactly one BOS, whether or not the text brings its own."""
        wanted = request.add_special_tokens
        if wanted is None:
            wanted = self._settings.add_special_tokens
        if not wanted:
            return ids
        prefix, suffix = self._tokenizer.prefix, self._tokenizer.suffix
        if prefix:
            start = 0
            while start < len(ids) and ids[start] in prefix:
                start += 1
            ids = np.concatenate([prefix, ids[start:]], dtype=np.int32)
        if suffix and tuple(ids[-len(suffix) :]) != suffix:
            ids = np.concatenate([ids, suffix], dtype=np.int32)
        return ids


def _chat_of(
    checkpoint: Checkpoint, settings: Settings, own_tokens: Collection[str], call_forms: Sequence[CallForm]
) -> Chat | None:
    template = None
    if checkpoint.template:
        template = TemplateChat(
            checkpoint.template, checkpoint.tokenizer, settings, checkpoint.modality, own_tokens, call_forms
        )
    if checkpoint.modality and checkpoint.modality.plain:
        return PlainChat(checkpoint, template, settings)
    if checkpoint.layout:
        return LayoutChat(checkpoint.layout, checkpoint.tokenizer, settings)
    return template


def _growth(conversation: Conversation, items: Items) -> int:
    """The ids that expanding the placeholders adds."""
    if not items:
        return 0
    return sum(len(items[source].ids) - 1 for source in sources_of(conversation.messages))
