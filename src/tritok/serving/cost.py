"""Judges how long a request will take to prepare, from its fields as they arrived, and so where that is done."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tritok.checkpoint.tokenizer.hurry import SlowTextError, hurrying
from tritok.fields import Row
from tritok.preprocessing.media.parts import mentions_media
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.size import size_of
from tritok.prompt import Prompt

# A reference tokenizer takes about a millisecond for each 2,000 bytes, and a fast one a sixteenth of that.
_BYTES_BETWEEN_TOKENS, _QUICK_BYTES = 1 << 16, 1 << 17
_SLOW_BYTES = 16_000
# Each prompt, and each stop, bad or bias word, is encoded by itself.
_TEXTS_BETWEEN_TOKENS = 32
_WORD_LISTS = ("stop_words", "bad_words", "embedding_bias_words")
_STRICT = re.compile(rb"""strict["']\s*:\s*[tT]rue""")


def fits_between_tokens(rows: Sequence[Row], preprocessor: Preprocessor) -> bool:
    """Whether to try preparing it, or refusing it, on the loop that streams."""
    size = size_of(rows)
    # A huge text is refused at once, which saves copying it. Messages may be large for their media.
    if size > preprocessor.settings.max_prompt_bytes and "messages" not in rows[0]:
        return True
    texts = len(rows)
    for row in rows:
        for name in row.keys() & _WORD_LISTS:
            texts += len(row[name])
    if size > _BYTES_BETWEEN_TOKENS or texts > _TEXTS_BETWEEN_TOKENS:
        return False
    return not (runs_plugins(preprocessor) or has_guide(rows, preprocessor) or has_media(rows, size, preprocessor))


def prepare_if_quick(rows: Sequence[Row], preprocessor: Preprocessor) -> list[Prompt] | None:
    """None where too much of the text turns out to need a slow tokenizer."""
    try:
        with hurrying(_SLOW_BYTES):
            return preprocessor.prepare(rows)
    except SlowTextError:
        return None


def is_large(size: int, preprocessor: Preprocessor) -> bool:
    """Whether the requests behind it would notice. One over the limit is refused at once."""
    return _QUICK_BYTES < size <= preprocessor.settings.max_prompt_bytes


def has_guide(rows: Sequence[Row], preprocessor: Preprocessor) -> bool:
    """Even a short schema or regex can take seconds to check."""
    defaults = preprocessor.validator.defaults
    return any(_has_guide({**defaults, **row}) for row in rows)


def has_media(rows: Sequence[Row], size: int, preprocessor: Preprocessor) -> bool:
    """Whether it may bring media to decode, or more of it than can be refused at once."""
    if size > preprocessor.settings.max_prompt_bytes:
        # Searching so much text for media is slow too.
        return "messages" in rows[0]
    return bool(preprocessor.encoder.media) and mentions_media(rows)


def runs_plugins(preprocessor: Preprocessor) -> bool:
    """A plugin may wait for anything, such as a moderation service."""
    return bool(preprocessor.validator.editors)


def _has_guide(row: Row) -> bool:
    if row.get("guided_decoding_guide") or ("tool_choice" in row and _forces_a_call(row["tool_choice"])):
        return True
    tools = row.get("tools")
    if not tools:
        return False
    if not isinstance(tools, bytes):
        tools = str(tools).encode(errors="replace")
    return bool(_STRICT.search(tools))


def _forces_a_call(choice: Any) -> bool:
    if isinstance(choice, bytes):
        choice = choice.decode(errors="replace")
    return not isinstance(choice, str) or choice.strip(' "') not in ("", "auto", "none")
