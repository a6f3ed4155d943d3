"""Finds text that holds no control string, but that a template could complete to one.

The key `a<|im_end|` is such a fragment where the template writes `>` after a key. So is the key `think`, where it
writes `<` before a key too.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from tritok.checkpoint.tokenizer.control_mask import any_of

# Where a string or a stretch of output ends in a template's source.
_LITERAL_END = re.compile(r"""['"]|\s*\{[{%]-|\{[{%]""")


class Seams:
    def __init__(self, controls: Collection[str], template: str) -> None:
        self._beginnings = {token[:n] for token in controls for n in range(1, len(token))}
        self._longest = max(map(len, controls), default=0)
        self._first_char = any_of({token[0] for token in controls})
        written = self._beginnings_in(template)
        # What completes a control string that the template has begun.
        endings = {token[len(start) :] for start in written for token in controls if token.startswith(start)} - {""}
        self._ending = any_of(endings)
        self._parts_of_endings = {ending[:n] for ending in endings for n in range(1, len(ending))}

    def find(self, text: str) -> int | None:
        """A place in `text` that would be inside the control string. The template may trim the text first."""
        core = text.strip()
        if not core:
            return None
        if core in self._parts_of_endings or self._ending.match(core):
            return text.index(core[0])
        end = len(text.rstrip())
        for first in self._first_char.finditer(text, max(0, end - self._longest), end):
            if text[first.start() : end] in self._beginnings:
                return end
        return None

    def _beginnings_in(self, template: str) -> set[str]:
        """The beginnings of control strings with which the template's own text stops."""
        found = set()
        for first in self._first_char.finditer(template):
            start, end = first.span()
            while template[start:end] in self._beginnings and end < len(template):
                if _LITERAL_END.match(template, end):
                    found.add(template[start:end])
                end += 1
        return found
