"""A plugin that hides e-mail addresses and card numbers, in all that the model reads and writes.

    tritok serve --plugin examples/redact.py

Copy it, and put in your own patterns. `prompt_ids` cannot be searched, so they are refused. Nor are images and audio.
"""

import json
import re
from typing import Any

import tritok

# Thai, Lao, Japanese, Chinese and Korean put no space beside an address, so it ends where the script changes.
UNSPACED = r"\u0e01-\u0eff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3"
# Accents and the vowel signs of Indic scripts, which `\w` leaves out.
MARKS = r"\u0300-\u036f\u0900-\u0dff"
LETTER = rf"(?:(?![{UNSPACED}])[\w{MARKS}-])"
NAME = rf"(?:{LETTER}|[.+])"
LABEL = rf"(?:{LETTER}+|[{UNSPACED}]+)"
# Each pattern starts by looking behind, so that a long word is searched once and not from each of its letters.
PATTERNS = {
    "[email]": re.compile(rf"(?:(?<!{NAME}){NAME}+|(?<![{UNSPACED}])[{UNSPACED}]+)@{LABEL}(?:\.{LABEL})+"),
    "[card]": re.compile(r"(?<!\d)\d([ -]?\d){12,18}(?!\d)"),
}
# A character that no match can include. A space can be part of a card number, but only after a digit.
SAFE_CUT = re.compile(rf"[^\w{MARKS}{UNSPACED}.+@ -]|(?<!\d) ")
MEDIA = re.compile("image|audio|video")


def redact(text: str) -> str:
    for replacement, pattern in PATTERNS.items():
        text = pattern.sub(replacement, text)
    return text


def edit_request(request: dict[str, Any]) -> dict[str, Any]:
    if "prompt_ids" in request:
        raise tritok.RequestError("This server redacts prompts, so it takes text and no token ids.")
    for field in request.keys() & {"text_input", "decoder_text_input", "documents", "chat_template_kwargs"}:
        request[field] = redact_value(request[field])
    for message in request.get("messages", []):
        for key, value in message.items():
            if key == "content" and isinstance(value, list):
                message[key] = redact_parts(value)
            elif key == "tool_calls" and value:
                message[key] = [redact_call(call) for call in value]
            elif key != "tool_call_id":
                message[key] = redact_value(value)
    redact_descriptions(request.get("tools"))
    return request


def redact_value(value: Any) -> Any:
    """Redacts every string, key and whole number in a JSON value."""
    if isinstance(value, dict):
        return {redact(key): redact_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_value(item) for item in value]
    if isinstance(value, str):
        return redact_json_text(value)
    if isinstance(value, int) and redact(str(value)) != str(value):
        return redact(str(value))
    return value


def redact_json_text(text: str) -> str:
    """Redacts text that may be JSON, as arguments and tool results are. Its escapes could hide an address."""
    if not text.lstrip().startswith(("{", "[", '"')):
        return redact(text)
    try:
        value = json.loads(text, strict=False)
        redacted = redact_value(value)
    except (ValueError, RecursionError):
        return redact(text)
    if redacted == value:
        return redact(text)
    return json.dumps(redacted, ensure_ascii=False)


def redact_call(call: dict[str, Any]) -> dict[str, Any]:
    """The id stays, since it pairs the call with its result."""
    return {key: value if key == "id" else redact_value(value) for key, value in call.items()}


def redact_parts(parts: list[Any]) -> list[Any]:
    """Redacts a message's parts, and what reads as one address or number across several of them."""
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    texts = [part for part in parts if isinstance(part.get("text"), str)]
    for replacement, pattern in PATTERNS.items():
        redact_across(texts, pattern, replacement)
    return [part if MEDIA.search(str(part.get("type"))) else redact_value(part) for part in parts]


def redact_across(parts: list[dict[str, Any]], pattern: re.Pattern[str], replacement: str) -> None:
    """Replaces each match that spans parts, in the part where it starts."""
    whole = "".join(part["text"] for part in parts)
    matches = pattern.finditer(whole)
    match = next(matches, None)
    position = end = 0
    for part in parts:
        end += len(part["text"])
        while match and match.end() <= end:
            match = next(matches, None)
        if match and position <= match.start() < end:
            part["text"] = whole[position : match.start()] + replacement
            position = match.end()
        else:
            part["text"] = whole[position:end]
            position = max(position, end)


def redact_descriptions(value: Any) -> None:
    """Redacts the prose in tools. The rest of a schema decides which calls are valid, so it stays."""
    if isinstance(value, dict):
        if isinstance(value.get("description"), str):
            value["description"] = redact(value["description"])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            redact_descriptions(item)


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
