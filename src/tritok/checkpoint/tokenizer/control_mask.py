"""Keeps control strings in untrusted text from becoming control ids."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Any

_Trie = dict[str, "_Trie"]


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Finds the leftmost, longest word. Shared prefixes are factored, so thousands of words stay cheap."""
    trie: _Trie = {}
    for word in filter(None, words):
        node = trie
        for char in word:
            node = node.setdefault(char, {})
        node[""] = {}
    return re.compile(_trie_pattern(trie) if trie else "(?!)")


def _trie_pattern(node: _Trie) -> str:
    branches = [re.escape(char) + _trie_pattern(rest) for char, rest in node.items() if char]
    if not branches:
        return ""
    if "" in node:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


# Digits survive whatever a template does to text: JSON, repr, trimming, a change of case.
_NONCE = str(10**17 + secrets.randbelow(9 * 10**17))
_MASK = re.compile(_NONCE + r"(\d{6})")


class ControlMask:
    """Swaps control strings for stand-ins before a template runs; the tokenizer swaps them back as plain text.

    Clean text is untouched, and a mask that hid nothing is false, so clean input takes the ordinary path.
    """

    def __init__(self, control: re.Pattern[str], disguised: Callable[[str], bool] | None = None) -> None:
        self._control = control
        self._disguised = disguised
        self._masks: dict[str, str] = {}
        self._suspect = False
        # Finds where a text could be completed to a control string. Each text that could is noted in `fragments`.
        self.find_seam: Callable[[str], int | None] | None = None
        self.fragments: dict[str, None] = {}
        # The fragments to split at their seam, with a stand-in for nothing.
        self.to_split: Collection[str] = ()
        # Finds where the template could join a control string together by removing text. A text is always split there.
        self.find_cuts: Callable[[str], list[int]] | None = None

    def __bool__(self) -> bool:
        return self._suspect

    def hide(self, text: str, keep: Collection[str] = ()) -> str:
        """The control strings in `keep` stay tokens."""
        if self._disguised and self._disguised(text):
            return self._mask(text)
        hidden = self._control.sub(lambda match: match[0] if match[0] in keep else self._mask(match[0]), text)
        if self.find_cuts and (cuts := self.find_cuts(hidden)):
            hidden = self._stand_in("").join(hidden[start:end] for start, end in pairwise([0, *cuts, len(hidden)]))
        if self.find_seam is None or (seam := self.find_seam(hidden)) is None:
            return hidden
        self.fragments[text] = None
        if text not in self.to_split:
            return hidden
        return hidden[:seam] + self._stand_in("") + hidden[seam:]

    def hide_all(self, value: Any) -> Any:
        """`hide` on every string of a JSON value, keys included."""
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, list):
            return [self.hide_all(item) for item in value]
        if isinstance(value, dict):
            return {self.hide_all(key): self.hide_all(item) for key, item in value.items()}
        return value

    def hide_pieces(self, texts: list[str], keep: Collection[str] = ()) -> list[str]:
        """`hide` on texts that a template may trim and join, where a control string could span two."""
        hidden = [self.hide(text, keep) for text in texts]
        if len(texts) > 1 and set(self._control.findall("".join(text.strip() for text in hidden))).difference(keep):
            return [self._mask(text) for text in texts]
        return hidden

    def reveal(self, text: str) -> str:
        hidden = list(self._masks)
        return _MASK.sub(lambda match: hidden[int(match[1])], text) if hidden else text

    def _mask(self, text: str) -> str:
        core = text.strip()
        if not core:
            return text
        return text.replace(core, self._stand_in(core), 1)

    def _stand_in(self, text: str) -> str:
        self._suspect = True
        return self._masks.setdefault(text, f"{_NONCE}{len(self._masks):06}")
