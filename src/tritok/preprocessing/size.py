"""Measures a request as it was sent, and refuses one that is too large before it is parsed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritok.contract.fields import BY_SPELLING, PROMPT_FIELDS, Row
from tritok.contract.values import as_json_text, over_limit
from tritok.errors import blaming
from tritok.preprocessing.chat.messages import AcceptedMedia, read_conversation
from tritok.preprocessing.media.fetch import too_large
from tritok.preprocessing.media.parts import mentions_media, sources_of
from tritok.preprocessing.request import Request, check_values
from tritok.settings import MIB, Settings
from tritok.support.work_budget import before_work


def with_size_limits(settings: Settings, max_input: int) -> Settings:
    """Fills in the limits whose default depends on the longest prompt that the model takes."""
    prompt_bytes = settings.max_prompt_bytes or max(2 * MIB, 16 * min(max_input, MIB // 2))
    template_bytes = settings.max_template_bytes or 2 * prompt_bytes
    return replace(settings, max_prompt_bytes=prompt_bytes, max_template_bytes=template_bytes)


def size_of(rows: Sequence[Row]) -> int:
    """The bytes of a request's text. A token id counts as one, and a field that its prompts share only once."""
    size = 0
    for row in rows:
        for name, value in row.items():
            is_shared = row is not rows[0] and value is rows[0].get(name) and name not in PROMPT_FIELDS
            if not is_shared and not isinstance(value, (int, float)):
                size += _size(name, value)
    return size


def _size(name: str, value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if not isinstance(value, (dict, list, tuple)) or not value:
        return 0
    if isinstance(value, dict) or not BY_SPELLING[name].many:
        return _size(name, as_json_text(name, value))
    if isinstance(value[0], int):
        return len(value)
    return sum(_size(name, item) for item in value if isinstance(item, (str, bytes)))


def check_row_count(rows: Sequence[Row], settings: Settings) -> None:
    if len(rows) > settings.max_batch_rows:
        raise over_limit("The number of prompts", len(rows), settings.max_batch_rows, "--max-batch-rows")


def check_size(rows: Sequence[Row], settings: Settings, accepted: AcceptedMedia) -> None:
    """Media does not count as text, since it has a limit of its own."""
    check_row_count(rows, settings)
    size = size_of(rows)
    # A huge text is refused at once. Messages may be large for their media.
    if size <= settings.max_prompt_bytes or "messages" in rows[0]:
        before_work(size / 8 + 300 * len(rows))
    if size > settings.max_prompt_bytes:
        with blaming("messages"):
            _check_without_media(rows, settings, accepted)


def _check_without_media(rows: Sequence[Row], settings: Settings, accepted: AcceptedMedia) -> None:
    if not _has_too_much_structure(rows, settings) and mentions_media(rows):
        size = sum(_size("messages", row.get("messages")) for row in rows)
        # Base64 adds a third, and JSON may escape some of that.
        if size <= settings.max_prompt_bytes + 2 * settings.max_media_bytes:
            rows = [_without_media(row, settings, accepted) for row in rows]
        elif accepted.kind:
            raise too_large(f"about {size * 3 // 4}", settings)
    size = size_of(rows)
    if size > settings.max_prompt_bytes:
        largest = max(rows[0], key=lambda name: sum(_size(name, row.get(name)) for row in rows))
        what = f"The size in bytes of {largest} and the other text"
        raise over_limit(what, size, settings.max_prompt_bytes, "--max-prompt-bytes", largest)


def _has_too_much_structure(rows: Sequence[Row], settings: Settings) -> bool:
    """Media has no commas to speak of. So these messages are too large without it, and need not be parsed."""
    texts = [row["messages"] for row in rows if isinstance(row.get("messages"), bytes)]
    return sum(text.count(b",") for text in texts) > settings.max_prompt_bytes // 2


def _without_media(row: Row, settings: Settings, accepted: AcceptedMedia) -> Row:
    messages = check_values({"messages": row.get("messages")}, settings).get("messages")
    if not messages:
        return row
    messages = read_conversation(Request(messages=messages), settings, accepted).messages
    if not sources_of(messages):
        return row
    return {**row, "messages": json.dumps(messages, ensure_ascii=False, default=lambda _: "")}
