"""Judges how long a request will take to prepare, from its fields as they arrived, and so where that is done."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tritok.fields import Row
from tritok.preprocessing.media.parts import mentions_media
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.size import size_of

# A reference tokenizer takes about a millisecond for each 2,000 bytes, and the fast one a sixteenth of that.
_BYTES_BETWEEN_TOKENS = 8192
_QUICK_BYTES, _QUICK_BYTES_WHEN_FAST = 16_000, 256_000
# Each prompt, and each stop, bad or bias word, is encoded by itself.
_TEXTS_BETWEEN_TOKENS = 32
_WORD_LISTS = ("stop_words", "bad_words", "embedding_bias_words")
_STRICT = re.compile(r"""strict["']\s*:\s*[tT]rue""")


def fits_between_tokens(rows: Sequence[Row], preprocessor: Preprocessor) -> bool:
    """Whether it can be prepared, or refused, on the loop that streams."""
    size = size_of(rows)
    # A huge text is refused at once, which saves copying it. Messages may be large for their media.
    if size > preprocessor.settings.max_prompt_bytes and "messages" not in rows[0]:
        return True
    texts = len(rows) + sum(len(row.get(name, ())) for row in rows for name in _WORD_LISTS)
    if size > _BYTES_BETWEEN_TOKENS or texts > _TEXTS_BETWEEN_TOKENS:
        return False
    return not (runs_plugins(preprocessor) or is_slow(rows, preprocessor) or has_media(rows, preprocessor))


def is_slow(rows: Sequence[Row], preprocessor: Preprocessor) -> bool:
    """Whether it may compute for long enough that the requests behind it would notice."""
    # Checking a schema runs in Python.
    if any(_has_guide({**preprocessor.validator.defaults, **row}) for row in rows):
        return True
    quick_bytes = _QUICK_BYTES
    if preprocessor.tokenizer.is_fast:
        quick_bytes = _QUICK_BYTES_WHEN_FAST
    return quick_bytes < size_of(rows) <= preprocessor.settings.max_prompt_bytes


def has_media(rows: Sequence[Row], preprocessor: Preprocessor) -> bool:
    """Whether it may bring media to decode, or more of it than can be refused at once."""
    if preprocessor.encoder.media or size_of(rows) > preprocessor.settings.max_prompt_bytes:
        return mentions_media(rows)
    return False


def runs_plugins(preprocessor: Preprocessor) -> bool:
    """A plugin may wait for anything, such as a moderation service."""
    return bool(preprocessor.validator.editors)


def _has_guide(row: Row) -> bool:
    if row.get("guided_decoding_guide") or _forces_a_call(row.get("tool_choice", "")):
        return True
    tools = row.get("tools") or ""
    if isinstance(tools, bytes):
        tools = tools.decode(errors="replace")
    return bool(_STRICT.search(str(tools)))


def _forces_a_call(choice: Any) -> bool:
    if isinstance(choice, bytes):
        choice = choice.decode(errors="replace")
    return not isinstance(choice, str) or choice.strip(' "') not in ("", "auto", "none")
