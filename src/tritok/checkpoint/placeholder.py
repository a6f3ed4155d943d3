"""Finds the token that a chat template writes for an image."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace

from tritok.checkpoint.modality import Modality
from tritok.checkpoint.template.chat_template import ChatTemplate, Message
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.errors import RequestError

_TEXT = {"type": "text", "text": "a"}


def part_spellings(kind: str) -> list[Message]:
    """Templates know media by the part's type or by one of its keys, in transformers' spelling or in OpenAI's."""
    return [{"type": name, kind: kind, f"{kind}_url": {"url": kind}} for name in (kind, f"{kind}_url", f"input_{kind}")]


def with_templates_anchor(
    modality: Modality | None, template: ChatTemplate | None, tokenizer: Tokenizer
) -> Modality | None:
    """Some configs name no image token, and some name the one that the template's placeholder expands to."""
    if modality is None or template is None or modality.processor:
        return modality
    written = _tokens_for_an_image(template, tokenizer)
    if not written or modality.anchor in written:
        return modality
    # A placeholder stands alone, or between a start and an end.
    return replace(modality, anchor=written[len(written) // 2])


def _tokens_for_an_image(template: ChatTemplate, tokenizer: Tokenizer) -> list[str]:
    """The control tokens that one more image adds to a prompt, in order."""

    def tokens(*parts: Message) -> Counter[str]:
        return Counter(tokenizer.control.findall(template.render([{"role": "user", "content": list(parts)}])))

    for image in part_spellings("image"):
        with contextlib.suppress(RequestError):
            if added := tokens(image, _TEXT) - tokens(_TEXT):
                return list(added)
    return []
