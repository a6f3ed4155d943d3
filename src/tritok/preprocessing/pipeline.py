"""Encoding: a request -> everything that the engine and postprocessing need."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tritok.checkpoint.modality import why_no_media
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.checks import over_limit, refuse
from tritok.errors import RequestError
from tritok.preprocessing import words
from tritok.preprocessing.chat import TemplateChat
from tritok.preprocessing.layouts import LayoutChat
from tritok.preprocessing.length import Capacity, truncate_ids, truncate_turns
from tritok.preprocessing.media.expand import Expanded, Items, Media, check_size
from tritok.preprocessing.media.fetch import too_large
from tritok.preprocessing.media.options import check_options
from tritok.preprocessing.media.parts import mentions_media, sources_of
from tritok.preprocessing.media.plain import PlainChat
from tritok.preprocessing.messages import AcceptedMedia, Conversation, read_conversation, text_of
from tritok.preprocessing.reply_plan import Structure
from tritok.preprocessing.request import Request, parse_request
from tritok.preprocessing.sampling import engine_options
from tritok.prompt import Prompt, ReplyPlan
from tritok.settings import MIB, Settings

Row = Mapping[str, Any]

# About 10 ms of a reference tokenizer's time.
_QUICK_BYTES = 16_000
# Checking a schema runs in Python.
_SLOW_FIELDS = frozenset(("guided_decoding_guide", "tool_choice"))


def size_of(rows: Sequence[Row]) -> int:
    """The bytes of a request's text, as it was sent."""
    size = 0
    for row in rows:
        for value in row.values():
            if type(value) is bytes:
                size += len(value)
            elif type(value) in (list, str):
                size += _size(value)
    return size


def _size(value: Any) -> int:
    if type(value) is bytes:
        return len(value)
    if type(value) is list:
        return sum(map(_size, value)) if value and type(value[0]) is not int else len(value)
    return len(str(value).encode(errors="replace"))


class Preprocessor:
    def __init__(self, settings: Settings, engine: Capacity | None = None) -> None:
        self.checkpoint = checkpoint = Checkpoint.load(settings)
        self.capacity = Capacity.resolve(checkpoint, settings, engine)
        most = settings.max_prompt_bytes or max(2 * MIB, 16 * min(self.capacity.max_input, MIB // 2))
        self.settings = replace(
            settings, max_prompt_bytes=most, max_template_bytes=settings.max_template_bytes or 2 * most
        )
        self.tokenizer = checkpoint.tokenizer
        self.tokenizer.accelerate()
        modality = checkpoint.modality
        self.media = Media(checkpoint, self.settings) if modality else None
        self._accepted = AcceptedMedia("", why_no_media(checkpoint.folder))
        if modality:
            self._accepted = AcceptedMedia(modality.kind, f"{modality.name} takes only text and {modality.kind} parts")
        template = None
        if checkpoint.template:
            template = TemplateChat(checkpoint.template, self.tokenizer, self.settings, modality)
        self.chat: TemplateChat | LayoutChat | PlainChat | None = template
        if modality and modality.plain:
            self.chat = PlainChat(checkpoint, template)
        elif checkpoint.layout:
            self.chat = LayoutChat(checkpoint.layout, self.tokenizer)
        self._structure = Structure(checkpoint, self.settings, bool(self.chat and self.chat.metadata_calls))
        self._stop_ids = checkpoint.stop_ids
        start = checkpoint.folder.model_value("decoder_start_token_id")
        self._decoder_start = [start if isinstance(start, int) else checkpoint.ids.pad.value]
        self._prefix = np.array(self.tokenizer.prefix, dtype=np.int32)
        self._has_dummy_space = isinstance(table := self.tokenizer.detokenizer, TokenBytes) and table.dummy_space

    def is_slow(self, rows: Sequence[Row]) -> bool:
        """Whether a request may take long enough for its neighbours to notice."""
        most = _QUICK_BYTES * (16 if self.tokenizer.is_fast else 1)
        # The rows of a request all have the same fields.
        return most < size_of(rows) <= self.settings.max_prompt_bytes or not _SLOW_FIELDS.isdisjoint(rows[0])

    def has_media(self, rows: Sequence[Row]) -> bool:
        """Whether a request may bring media to decode, or more of it than can be refused at once."""
        return bool(self.media or size_of(rows) > self.settings.max_prompt_bytes) and mentions_media(rows)

    def prepare(self, rows: Sequence[Row]) -> list[Prompt]:
        """One prompt for each row of a request's fields. Raises `RequestError`."""
        settings = self.settings
        if len(rows) > settings.max_batch_rows:
            raise over_limit("The number of prompts", len(rows), settings.max_batch_rows, "--max-batch-rows")
        if size_of(rows) > settings.max_prompt_bytes:
            self._check_text_size(rows)
        requests = [parse_request(row, settings) for row in rows]
        if len(rows) > 1 and len({request.stream for request in requests}) > 1:
            raise RequestError("stream differs between the prompts of one request. Give it one value.")
        if not self.media:
            return [self._prepare(request, self.conversation_of(request)) for request in requests]
        conversations = [self.conversation_of(request) for request in requests]
        self.load_media([conversation for conversation in conversations if conversation])
        prompts: list[Prompt] = []
        for request, conversation in zip(requests, conversations, strict=True):
            prompts.append(self._prepare(request, conversation))
            # The engine's input is padded to the largest row.
            check_size(len(rows) * len(prompts[-1].media))
        return prompts

    def _check_text_size(self, rows: Sequence[Row]) -> None:
        """For a request that is too large unless most of it is media, which has a limit of its own."""
        settings = self.settings
        if mentions_media(rows):
            # Base64 adds a third, and JSON may escape some of that.
            size = size_of([{"messages": row.get("messages")} for row in rows])
            if self.media and size > settings.max_prompt_bytes + 2 * settings.max_media_bytes:
                raise too_large(f"about {size * 3 // 4}", settings)
            if size <= settings.max_prompt_bytes + 2 * settings.max_media_bytes:
                rows = [self._without_media(row) for row in rows]
        if (size := size_of(rows)) > settings.max_prompt_bytes:
            largest = max(rows[0], key=lambda name: size_of([{name: row.get(name)} for row in rows]))
            what = f"The size in bytes of {largest} and the other text"
            raise over_limit(what, size, settings.max_prompt_bytes, "--max-prompt-bytes")

    def _without_media(self, row: Row) -> Row:
        if "messages" not in row:
            return row
        request = parse_request({"messages": row["messages"]}, self.settings)
        messages = read_conversation(request, self.settings, self._accepted).messages
        if not sources_of(messages):
            return row
        return {**row, "messages": json.dumps(messages, ensure_ascii=False, default=lambda _: "")}

    def conversation_of(self, request: Request) -> Conversation | None:
        if request.messages is None:
            return None
        if request.mm_processor_kwargs:
            if not self.media:
                raise RequestError(f"mm_processor_kwargs is for media, but {self._accepted.otherwise}. Remove it.")
            check_options(request.mm_processor_kwargs, self.media.modality, self.settings)
        return self._structure.offer_tools(request, read_conversation(request, self.settings, self._accepted))

    def load_media(self, conversations: Sequence[Conversation]) -> None:
        """Gets the files of one request's conversations."""
        if self.media and (sources := [source for one in conversations for source in sources_of(one.messages)]):
            self.media.load(sources)

    def _prepare(self, request: Request, conversation: Conversation | None) -> Prompt:
        name = "messages" if conversation else "prompt_ids" if request.prompt_ids else "text_input"
        expanded = None
        if conversation:
            kept, ids, items = self.fit(request, conversation)
            anchored, expanded = ids, self.expand(kept, ids, items)
            ids = expanded.ids if expanded else ids
        else:
            ids = self._text_ids(request)
            if self.media and request.text_input:
                self.media.check_count(name, ids, 0)
        if len(ids) > self.capacity.max_input:
            raise self.capacity.too_long(name, len(ids), request.truncate)
        if not len(ids):
            raise RequestError(f"{name} has no tokens. Give a prompt.")
        if request.beam_width > self.capacity.max_beam_width:
            refuse(
                "beam_width",
                request.beam_width,
                f"at most {self.capacity.max_beam_width}, as the engine was built",
            )

        room = self.capacity.room(len(ids))
        skip = self.settings.skip_special_tokens if request.skip_special_tokens is None else request.skip_special_tokens
        reply = ReplyPlan(
            num_input_tokens=len(ids),
            max_tokens=min(request.max_tokens or room, room),
            include_stop_string=request.include_stop_str_in_output,
            skip_special_tokens=skip,
            continues_text=conversation.continue_final if conversation else not self.capacity.encoder_decoder,
        )
        if not request.exclude_input_in_output:
            reply.preamble, reply.continues_text = self.text_of(ids, skip), True
        if not (request.return_num_input_tokens and request.return_num_output_tokens):
            counts = ("num_input_tokens", "num_output_tokens")
            reply.omit = [count for count in counts if not getattr(request, f"return_{count}")]

        options = engine_options(request, self.checkpoint)
        options["request_output_len"] = reply.max_tokens
        if options.get("min_tokens", 0) > reply.max_tokens:
            refuse(
                "min_tokens",
                request.min_tokens,
                f"at most {reply.max_tokens}, the room left after the prompt",
            )
        prompt = Prompt(ids, options, reply, self.capacity.vocab_size, request.stream, request.prompt_table_extra_id)
        if expanded and self.media:
            prompt.ids, prompt.media = self.media.for_engine(anchored, expanded, request.mm_processor_kwargs or {})
        self._set_stops(request, prompt)
        self._structure.plan(request, conversation, ids, reply, options)
        if request.bad_words:
            prompt.bad_words = words.bad_sequences(request.bad_words, self.tokenizer)
        if request.embedding_bias_words or request.logit_bias:
            prompt.biases = list(words.token_biases(request, self.tokenizer, prompt.vocab_size, self.settings).items())
        if request.decoder_text_input:
            prompt.decoder_ids = self._decoder_ids(request)
        elif self.capacity.encoder_decoder:
            prompt.decoder_ids = self._decoder_start
        return prompt

    def _decoder_ids(self, request: Request) -> list[int]:
        """A decoder's prompt starts with its start token, and must not end as a whole text does."""
        assert request.decoder_text_input
        ids = self.tokenizer.encode(request.decoder_text_input)
        if len(ids) > self.capacity.max_input:
            raise self.capacity.too_long("decoder_text_input", len(ids))
        if self.capacity.encoder_decoder:
            return [*self._decoder_start, *ids.tolist()]
        return list(self._with_specials(ids, request).tolist())

    def text_of(self, ids: Ids, skip_special_tokens: bool) -> str:
        text = self.tokenizer.decode(ids.tolist(), skip_special_tokens)
        return text.removeprefix(" ") if self._has_dummy_space else text

    def _text_ids(self, request: Request) -> Ids:
        if request.prompt_ids:
            # Ids past the vocabulary select rows of a prompt table.
            size = self.capacity.vocab_size + (request.prompt_vocab_size or 0)
            for extreme in (min(request.prompt_ids), max(request.prompt_ids)):
                _check_id("One of prompt_ids", extreme, min(size, 2**31))
            ids = np.array(request.prompt_ids, dtype=np.int32)
            ids = self._with_specials(ids, request) if request.add_special_tokens else ids
        else:
            assert request.text_input is not None
            if not request.truncate:
                self.capacity.refuse_if_huge("text_input", request.text_input, self.tokenizer)
            ids = self._with_specials(self.tokenizer.encode(request.text_input), request)
        if request.truncate:
            return truncate_ids(ids, self.capacity.budget(request.max_tokens), self.tokenizer.prefix)
        return ids

    def _with_specials(self, ids: Ids, request: Request) -> Ids:
        """Exactly one BOS, whether or not the text brings its own."""
        prefix, suffix = self._prefix, self.tokenizer.suffix
        add = self.settings.add_special_tokens if request.add_special_tokens is None else request.add_special_tokens
        if add and len(prefix):
            start = 0
            while start < len(ids) and ids[start] in prefix:
                start += 1
            ids = np.concatenate([prefix, ids[start:]])
        if add and suffix and tuple(ids[-len(suffix) :]) != suffix:
            ids = np.concatenate([ids, suffix], dtype=np.int32)
        return ids

    def require_chat(self) -> TemplateChat | LayoutChat | PlainChat:
        if self.chat is None:
            raise RequestError(
                "This checkpoint has no chat template, so it cannot take messages. "
                "Send text_input, or serve with --chat-template FILE.",
                "template",
            )
        return self.chat

    def fit(self, request: Request, conversation: Conversation, budget: int = 0) -> tuple[Conversation, Ids, Items]:
        """What `truncate` leaves of a conversation, its ids with one anchor for each item, and the items."""
        chat = self.require_chat()
        if not request.truncate and not self.tokenizer.is_fast:
            text = "".join(text_of(message["content"]) for message in conversation.messages)
            self.capacity.refuse_if_huge("messages", text, self.tokenizer)
        ids = chat.encode(conversation)
        items: Items = {}
        if self.media:
            sources = sources_of(conversation.messages)
            self.media.check_count("messages", ids, len(sources))
            items = self.media.process(sources, request.mm_processor_kwargs or {})
        if request.truncate:
            budget = budget or self.capacity.budget(request.max_tokens)
            if len(ids) + _growth(conversation, items) > budget:
                conversation = truncate_turns(conversation, budget, lambda c: len(chat.encode(c)) + _growth(c, items))
                ids = chat.encode(conversation)
        return conversation, ids, items

    def expand(self, conversation: Conversation, ids: Ids, items: Items) -> Expanded | None:
        """None for a conversation without media."""
        if not (self.media and items):
            return None
        kept = [items[source] for source in sources_of(conversation.messages)]
        self.media.check_count("messages", ids, len(kept))
        return self.media.expand(ids, kept) if kept else None

    def _set_stops(self, request: Request, prompt: Prompt) -> None:
        """The engine takes one end id. Every other stop id goes to it as a word of one token."""
        ids, reply = self.checkpoint.ids, prompt.reply
        asked = [token for token in request.end_id if token != -1]
        for token in asked:
            _check_id("end_id", token, self.capacity.vocab_size)
        pad = ids.pad.value if request.pad_id in (None, -1) else request.pad_id
        assert pad is not None
        if request.pad_id is not None:
            _check_id("pad_id", pad, max(self.capacity.vocab_size, self.tokenizer.size))
        strings = list(dict.fromkeys(filter(None, request.stop_words)))
        if strings and reply.skip_special_tokens:
            # A skipped token never shows in the text, so it is matched by id.
            added = self.tokenizer.added
            asked += [added[text].id for text in strings if text in added and added[text].special]
        end = -1 if request.ignore_eos else ids.end.value
        stops = list(dict.fromkeys(asked if request.ignore_eos else self._stop_ids + asked))
        reply.stop_ids, reply.stop_strings = stops, strings
        if self.settings.backend == "echo" and (first := int(prompt.ids[0])) in stops and first not in (end, *asked):
            reply.opening_id = first
        prompt.options.update(end_id=end, pad_id=pad)
        singles = [[token] for token in stops if token not in (end, reply.opening_id)]
        prompt.stop_words = singles + [w for w in words.stop_sequences(strings, self.tokenizer) if w not in singles]


def _growth(conversation: Conversation, items: Items) -> int:
    """The ids that expansion adds."""
    return sum(len(items[source].ids) - 1 for source in sources_of(conversation.messages)) if items else 0


def _check_id(name: str, token: int, size: int) -> None:
    if not 0 <= token < size:
        refuse(name, token, f"an id in the vocabulary, from 0 to {size - 1}")
