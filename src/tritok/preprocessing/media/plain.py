"""A conversation -> ids, for models that take one prompt and give one answer.

Their processors put the images first, wherever the text had them, and these layouts do the same.
"""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.tokenizer.control_mask import ControlMask
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.errors import RequestError
from tritok.preprocessing.chat.messages import Conversation, parts_of
from tritok.preprocessing.chat.render import Rendered, TemplateChat, is_trusted
from tritok.preprocessing.chat.steps import PLAIN_FORMS, apply_steps
from tritok.preprocessing.media.parts import sources_of
from tritok.settings import Settings

# PaliGemma's words for places and masks. Its processor makes each one token, whether or not the files do.
_PLACES = re.compile(r"(<loc\d{4}>|<seg\d{3}>)")
# Pieces of Fuyu's vocabulary that draw the image's grid. Its files do not call them special.
_GRID = ("|SPEAKER|", "|NEWLINE|")


class PlainChat:
    metadata_calls = False

    def __init__(self, checkpoint: Checkpoint, template: TemplateChat | None, settings: Settings) -> None:
        assert checkpoint.modality
        self._settings = settings
        self._modality, self._tokenizer, self._template = checkpoint.modality, checkpoint.tokenizer, template
        self._anchor = self._tokenizer.token_id(self._modality.anchor) or 0
        self._bos = next((text for text, _ in checkpoint.folder.named_tokens("bos_token")), "<bos>")
        self._grid = {token: text for text in _GRID if (token := self._tokenizer.token_id(text)) is not None}
        self._layout = {"paligemma": self._paligemma, "fuyu": self._fuyu}[self._modality.plain]

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation as the layout needs it, which is how the other methods take it."""
        if self._template:
            return self._template.adapt(conversation)
        return apply_steps(conversation, PLAIN_FORMS, self._settings)

    def encode(self, conversation: Conversation) -> Ids:
        prompt, answer = self.halves(conversation)
        return np.array(prompt + answer, dtype=np.int32)

    def halves(self, conversation: Conversation) -> tuple[list[int], list[int]]:
        """The prompt, and the last message if it is the assistant's. They are encoded apart."""
        *earlier, last = conversation.messages
        answer: list[int] = []
        if earlier and last["role"] == "assistant" and not conversation.add_generation_prompt:
            if "tool_calls" in last:
                raise self._no_place("tool calls")
            said = self._masked(last, is_trusted("assistant", conversation.continue_final, self._settings))
            if said.text:
                answer = self._with_places("", said.text, said.mask)
            conversation = replace(conversation, messages=earlier, add_generation_prompt=True, continue_final=False)
        prompt = self._layout(self._render(conversation), len(sources_of(conversation.messages)))
        return prompt, answer

    def _render(self, conversation: Conversation) -> Rendered:
        if self._template:
            rendered = self._template.render(conversation)
            return replace(rendered, text=rendered.text.replace(self._modality.anchor, ""))
        if conversation.tools or conversation.variables:
            raise self._no_place("tools or chat_template_kwargs")
        if [message["role"] for message in conversation.messages] != ["user"]:
            raise self._no_place("other messages")
        return self._masked(conversation.messages[0])

    def _masked(self, message: Message, trusted: bool = False) -> Rendered:
        """Returns a message's text, with its control strings masked, but for the words for places."""
        mask = self._tokenizer.control_mask()
        texts = [part["text"] for part in parts_of(message["content"]) if part.get("text")]
        # Without the image that stood between them, two words would run together.
        gaps = ["" if before[-1].isspace() or after[0].isspace() else " " for before, after in pairwise(texts)]
        text = "".join(gap + piece for gap, piece in zip(["", *gaps], texts, strict=False))
        if not trusted:
            text = "".join(piece if n % 2 else mask.hide(piece) for n, piece in enumerate(_PLACES.split(text)))
        return Rendered(text, mask)

    def _no_place(self, what: str) -> RequestError:
        return RequestError(
            f"{self._modality.name} takes one user message and gives one answer; it has no place for {what}. "
            "Leave them out, or serve a model that was tuned to chat with its --chat-template.",
            "template",
        )

    def _paligemma(self, rendered: Rendered, images: int) -> list[int]:
        text = rendered.text.removeprefix(self._bos) + self._modality.closer
        return [self._anchor] * images + self._with_places(self._bos, text, rendered.mask)

    def _with_places(self, opening: str, text: str, mask: ControlMask) -> list[int]:
        tokenizer, ids, pending = self._tokenizer, [], opening
        skip = 0
        for n, piece in enumerate(_PLACES.split(text)):
            if n % 2 and (token := tokenizer.token_id(piece)) is not None:
                ids += [*tokenizer.encode(pending, mask).tolist()[skip:], token]
                # What follows must be encoded as text after a token, not as the start of a text.
                pending, skip = self._bos, 1
            else:
                pending += piece
        return [*ids, *tokenizer.encode(pending, mask).tolist()[skip:]]

    def _fuyu(self, rendered: Rendered, images: int) -> list[int]:
        """The text keeps its leading `▁` either way. The grid, which the processor supplies, has none before it."""
        if images > 1:
            raise RequestError(f"Fuyu takes 1 image in a prompt, and messages has {images}. Send one request for each.")
        tokenizer = self._tokenizer
        ids = [self._anchor] if images else list(tokenizer.prefix)
        for token in tokenizer.encode(rendered.text + self._modality.closer * images, rendered.mask).tolist():
            spelling = self._grid.get(token)
            ids += [piece for char in spelling for piece in tokenizer.encode_fragment(char)] if spelling else [token]
        return ids
