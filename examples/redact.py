"""A plugin that hides e-mail addresses and card numbers, in what the model reads and in its answers.

    tritok serve --plugin examples/redact.py

Copy it, and put in your own patterns. `prompt_ids` cannot be searched, so they are refused.
"""

import re
from typing import Any

import tritok

# Each pattern starts by looking behind, so that a long word is searched once and not from each of its letters.
PATTERNS = {
    "[email]": re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(\.[\w-]+)+", re.ASCII),
    "[card]": re.compile(r"(?<!\d)\d([ -]?\d){12,18}(?!\d)", re.ASCII),
}
# A character that no match can include. A space can be part of a card number, but only after a digit.
SAFE_CUT = re.compile(r"[^\w.+@ -]|(?<!\d) ", re.ASCII)


def redact(text: str) -> str:
    for replacement, pattern in PATTERNS.items():
        text = pattern.sub(replacement, text)
    return text


def edit_request(request: dict[str, Any]) -> dict[str, Any]:
    if "prompt_ids" in request:
        raise tritok.RequestError("This server redacts prompts, so it takes text and no token ids.")
    if "text_input" in request:
        request["text_input"] = redact(request["text_input"])
    for message in request.get("messages", []):
        content = message.get("content")
        if isinstance(content, str):
            message["content"] = redact(content)
        elif isinstance(content, list):
            message["content"] = [redact_part(part) for part in content]
    return request


def redact_part(part: Any) -> Any:
    if isinstance(part, str):
        return redact(part)
    if "text" in part:
        return {**part, "text": redact(part["text"])}
    return part


class Redactor:
    """An address arrives in several tokens, so the text after the last safe place to cut is held back."""

    def __init__(self) -> None:
        self.held = ""

    def feed(self, text: str) -> str:
        searched = len(self.held)
        self.held += text
        cut = max((match.end() for match in SAFE_CUT.finditer(self.held, searched)), default=0)
        ready, self.held = self.held[:cut], self.held[cut:]
        return redact(ready)

    def finish(self) -> str:
        return redact(self.held)


def reply_filter() -> Redactor:
    return Redactor()
