"""Keeps control strings in untrusted text from becoming control ids."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Any

_Trie = dict[str, "_Trie"]

# Where a string or a stretch of output ends in a template's source.
_LITERAL_END = re.compile(r"""['"]|\s*\{[{%]-|\{[{%]""")
# The strings that a template replaces with nothing, and the markers at which it splits a text.
_REMOVED = re.compile(r"""replace\(\s*(['"])((?:(?!\1).)+)\1\s*,\s*(?:''|"")|split\(\s*(['"])((?:(?!\3)[^\\]){3,})\3""")
_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Finds the leftmost, longest word. Shared prefixes are factored, so thousands of words stay cheap."""
    trie: _Trie = {}
    for word in filter(None, words):
        node = trie
        for char in word:
            node = node.setdefault(char, {})
        node[""] = {}
    if not trie:
        # Unanchored, this would be tried at every character.
        return re.compile(r"\A(?!)")
    return re.compile(_trie_pattern(trie))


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
_SHORT_TEXT, _MOST_CLEAN = 512, 16_384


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
        # Short strings that need nothing done. Keys, ids and tools repeat on every turn, so masks may share this.
        self.clean: set[str] = set()

    def __bool__(self) -> bool:
        return self._suspect

    def hide(self, text: str, keep: Collection[str] = ()) -> str:
        """The control strings in `keep` stay tokens."""
        if self._disguised and self._disguised(text):
            return self._mask(text)
        hidden = text
        if self._control.search(text):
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
            if value in self.clean:
                return value
            hidden = self.hide(value)
            if len(value) <= _SHORT_TEXT and hidden == value and value not in self.fragments:
                if len(self.clean) >= _MOST_CLEAN:
                    self.clean.clear()
                self.clean.add(value)
            return hidden
        if isinstance(value, list):
            return [self.hide_all(item) for item in value]
        if isinstance(value, dict):
            if self.clean.issuperset(value):
                return {key: self.hide_all(item) for key, item in value.items()}
            return {self.hide_all(key): self.hide_all(item) for key, item in value.items()}
        return value

    def hide_pieces(self, texts: list[str], keep: Collection[str] = ()) -> list[str]:
        """`hide` on texts that a template may trim and join, where a control string could span two."""
        hidden = [self.hide(text, keep) for text in texts]
        if len(texts) > 1 and set(self._control.findall("".join(text.strip() for text in hidden))).difference(keep):
            return [self._mask(text) for text in texts]
        return hidden

    def places(self, text: str) -> list[int]:
        """Returns where each stand-in starts."""
        return [match.start() for match in _MASK.finditer(text)]

    def split(self, text: str) -> tuple[list[str], list[str]]:
        """Returns the texts around the stand-ins, and what each of those hides."""
        hidden, pieces = list(self._masks), _MASK.split(text)
        return pieces[::2], [hidden[int(number)] for number in pieces[1::2]]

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


class Seams:
    """Finds text that holds no control string, but that a template could complete to one.

    The key `a<|im_end|` is such a fragment where the template writes `>` after a key. So is the key `think`, where it
    writes `<` before a key too. And `<|im_/thinkend|>` becomes a control string where the template removes `/think`.
    """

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
        if not self._removed.search(text):
            return []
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
        if (len(core) < self._longest and core in self._parts_of_endings) or self._ending.match(core):
            return text.index(core[0])
        end = len(text.rstrip())
        start = end - self._longest
        while first := self._first_char.search(text, start, end):
            if text[first.start() : end] in self._beginnings:
                return end
            start = first.end()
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
