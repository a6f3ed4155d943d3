"""Finds text that holds no control string, but that a template could complete to one.

The key `a<|im_end|` is such a fragment where the template writes `>` after a key. So is the key `think`, where it
writes `<` before a key too. And `<|im_/thinkend|>` becomes a control string where the template removes `/think`.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from tritok.checkpoint.tokenizer.control_mask import any_of

# Where a string or a stretch of output ends in a template's source.
_LITERAL_END = re.compile(r"""['"]|\s*\{[{%]-|\{[{%]""")
# The strings that a template replaces with nothing, and the markers at which it splits a text.
_REMOVED = re.compile(r"""replace\(\s*(['"])((?:(?!\1).)+)\1\s*,\s*(?:''|"")|split\(\s*(['"])((?:(?!\3)[^\\]){3,})\3""")
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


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
        removed = {_unescaped(match[2] or match[4]) for match in _REMOVED.finditer(template)}
        self._removed = any_of(removed)
        # Removing one string can also complete another that the template goes on to remove.
        self._joinable = self._beginnings | {text[:n] for text in removed for n in range(1, len(text))}
        self._joinable_start = any_of({text[0] for text in self._joinable})
        self._longest_joinable = max(map(len, self._joinable), default=0)

    def find_cuts(self, text: str) -> list[int]:
        """Returns each place where a string that the template removes follows the beginning of a control string."""
        cuts, start = [], 0
        for removed in self._removed.finditer(text):
            end = start + len(text[start : removed.start()].rstrip())
            firsts = self._joinable_start.finditer(text, max(start, end - self._longest_joinable), end)
            if any(text[first.start() : end] in self._joinable for first in firsts):
                cuts.append(end)
            start = removed.end()
        return cuts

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


def _unescaped(literal: str) -> str:
    return re.sub(r"\\.", lambda escape: _ESCAPES.get(escape[0], escape[0][1]), literal)
