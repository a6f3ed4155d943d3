"""Finds where in the assistant's turn a prompt leaves the model."""

from __future__ import annotations

from dataclasses import dataclass

from tritok.checkpoint.reply_format import FoundFormat
from tritok.preprocessing.chat.messages import Conversation, text_of


@dataclass(frozen=True)
class PromptEnd:
    # As `ReplyPlan.reasoning_start`.
    reasoning_start: str = ""
    # The prompt ends in the template's own opening of a turn.
    starts_turn: bool = False
    tail: str = ""

    def without_overlap(self, text: str) -> str:
        """What is left of `text`, where the prompt ends in a beginning of it."""
        return text[max(n for n in range(len(text) + 1) if self.tail.endswith(text[:n])) :]


def find_prompt_end(found: FoundFormat, conversation: Conversation | None, tail: str) -> PromptEnd:
    """`tail` is the text of the prompt's last ids."""
    starts_turn = conversation is not None and conversation.add_generation_prompt
    return PromptEnd(_reasoning_start(found, conversation, tail.rstrip()), starts_turn, tail)


def _reasoning_start(found: FoundFormat, conversation: Conversation | None, tail: str) -> str:
    written = found.format
    if not written.reasoning_open:
        return ""
    closers = tuple(closer.strip() for closer in written.reasoning_close)
    if conversation and conversation.continue_final:
        said = text_of(conversation.messages[-1]["content"])
        for opener in written.reasoning_open:
            _, opened, thought = said.rpartition(opener.strip())
            if opened and not any(closer in thought for closer in closers):
                if thought.strip():
                    return "midway"
                return "open"
    if written.opens_reasoning(tail):
        return "open"
    if found.before_answer.strip() and tail.endswith(found.before_answer.strip()):
        return ""
    for closer in closers:
        # Where reasoning is a message of its own, its closer may also be what comes before any turn.
        is_header = found.samples.header.rstrip().endswith(closer) and not closer.startswith(("</", "[/"))
        if tail.endswith(closer) and not is_header:
            return ""
    return "possible"
