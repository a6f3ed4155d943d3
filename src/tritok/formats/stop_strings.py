"""Finds stop strings in text that arrives in pieces, holding back the least that it can."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from tritok.contract.prompt import ReplyPlan


class Scanner:
    """Of several matches, the one that ends first wins, then the longest. So chunking never matters."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers)
        self._first_chars = {marker[0] for marker in self._markers}
        self._longest = max(map(len, self._markers), default=0)
        by_last_char: dict[str, list[str]] = {}
        for marker in sorted(self._markers, key=len, reverse=True):
            by_last_char.setdefault(marker[-1], []).append(marker)
        self._by_last_char = {char: tuple(group) for char, group in by_last_char.items()}
        self._held = ""

    @property
    def held_length(self) -> int:
        return len(self._held)

    def feed(self, text: str, skip: int = 0) -> tuple[str, str, str]:
        """Returns text that is no part of a marker; the marker, or ""; and the text after it.

        A match that ends within the first `skip` characters of `text` does not count.
        """
        if not self._held and self._first_chars.isdisjoint(text):
            return text, "", ""
        searched = len(self._held) + skip
        text, self._held = self._held + text, ""
        for end in range(searched + 1, len(text) + 1):
            group = self._by_last_char.get(text[end - 1], ())
            if text.endswith(group, 0, end):
                marker = next(marker for marker in group if text.endswith(marker, 0, end))
                return text[: end - len(marker)], marker, text[end:]
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars and self._could_begin(text[start:]):
                text, self._held = text[:start], text[start:]
                break
        return text, "", ""

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, tail: str) -> bool:
        index = bisect_right(self._markers, tail)
        return index < len(self._markers) and self._markers[index].startswith(tail)


class StopStrings:
    """Cuts an answer at its first stop string that ends after the first `min_tokens` tokens.

    A parser may give out the answer some tokens late, so each piece comes with its position. A position counts the
    characters of all that the model wrote, markup included.
    """

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._scanner = Scanner(plan.stop_strings)
        self._token_ends: list[int] = []
        # The stop string that ended the answer, and the number of tokens up to its end.
        self.found = ""
        self.token_count = 0
        # The position up to which the answer has been given out.
        self.released = 0

    def add_token(self, end: int) -> None:
        """Notes the position at which the next token ends."""
        self._token_ends.append(end)

    def feed(self, text: str, end: int) -> str:
        """Takes a piece of the answer that ends at the position `end`, and returns the text that is now certain."""
        text, self.found, rest = self._scanner.feed(text, self._too_early(len(text), end))
        end -= len(rest)
        self.released = end - self._scanner.held_length
        if not self.found:
            return text
        self.token_count = min(bisect_left(self._token_ends, end) + 1, len(self._token_ends))
        if self._plan.include_stop_string:
            return text + self.found
        self.released -= len(self.found)
        return text

    def finish(self) -> str:
        return self._scanner.finish()

    def _too_early(self, length: int, end: int) -> int:
        """Counts the characters of a piece that belong to the first `min_tokens` tokens."""
        least = self._plan.min_tokens
        if not least:
            return 0
        if len(self._token_ends) <= least:
            return length
        return max(0, self._token_ends[least - 1] - (end - length))
