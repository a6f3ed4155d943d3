"""Unicode's NFC in linear time. `unicodedata` takes quadratic time to put a run of combining marks in order."""

from __future__ import annotations

import re
import unicodedata
from itertools import groupby

# No combining mark is ASCII, a letter or a digit.
_LONG_RUN = re.compile(r"[^\w\x00-\x7f]{64,}")


def to_nfc(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _LONG_RUN.sub(_in_order, text))


def _in_order(run: re.Match[str]) -> str:
    decomposed = "".join(unicodedata.normalize("NFD", char) for char in run[0])
    groups = groupby(decomposed, key=lambda char: unicodedata.combining(char) > 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)
