"""Counts a reply's tokens of reasoning, and says when they have used up the budget."""

from bisect import bisect_left

from tritok.formats.parser import ReplyParser

# How far past its budget a block may run, to finish a character or what may be a marker.
_MOST_OVERRUN = 8


class ReasoningTokens:
    """A token counts if it starts between the markers of a block. Positions are the parser's."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        # The position at which each of the model's own tokens starts.
        self.starts: list[int] = []
        # How many finished blocks have been counted, and their tokens.
        self._blocks = 0
        self._in_blocks = 0

    def count(self) -> int:
        """The tokens that the parser has read, and that are sure to be reasoning."""
        for block in self._parser.reasoning_blocks[self._blocks :]:
            self._blocks += 1
            self._in_blocks += self._between(*block)
        return self._in_blocks + self._between(*(self._parser.open_block or (0, 0)))

    def must_close(self, budget: int, length: int, is_mid_character: bool) -> bool:
        """Whether to close the open block now, once the parser has read all `length` characters of the reply."""
        block = self._parser.open_block
        if block is None:
            return False
        overrun = self.count() - budget
        at_a_clean_end = block[1] == length and not is_mid_character
        return overrun >= _MOST_OVERRUN or (overrun >= 0 and at_a_clean_end)

    def _between(self, start: int, end: int) -> int:
        return bisect_left(self.starts, end) - bisect_left(self.starts, start)
