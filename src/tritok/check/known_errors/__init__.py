"""Finds known errors in text. Each has a cause and a fix, in one module for each subject. Standard library only.

`serve`, `health`, `check --log`, `check --url` and the replies of `ensemble` all use this table.
"""

import bisect
import itertools
import re
from collections.abc import Iterable

from tritok.check.known_errors import engines, llm_api, machine, repositories, requests, tokenizers
from tritok.check.known_errors.entry import INTO, WHOLE, KnownError

__all__ = ["INTO", "KNOWN_ERRORS", "WHOLE", "KnownError", "Search", "explain", "explain_all", "recognise"]

KNOWN_ERRORS = tuple(
    known for subject in (engines, machine, llm_api, tokenizers, requests, repositories) for known in subject.ERRORS
)

# Starts a message of a program that goes on working. Such messages often quote an exception that was handled.
_WARNING = re.compile(
    r"\[(?:TensorRT-LLM|TRT-LLM|TRT)\] ?(?:\[(?:RANK ?)?\d{1,5}\] ?)?\[(?:WARNING|INFO|DEBUG|TRACE|[WIVD])\]"
    r"(?:\[\d{1,5}\])?"
    # PyTorch only warns of a driver or a GPU that it cannot use.
    r"|(?:User|Future|Deprecation|Runtime)Warning:(?! ?(?:CUDA ?initialization|NVIDIA))|NCCL INFO"
    # A sound Triton logs these on a machine without a GPU.
    r"|(?:pool will not be available|unable to create stream for \S{1,200}):(?= ?CUDA ?driver)"
)
# Ends such a message before its line ends, as where a log was pasted as one line or ranks wrote at once.
_NEXT_MESSAGE = re.compile(r"\\n|\[ERROR\]|\[E\]|[EWI]\d{4} \d\d:|UNAVAILABLE:|Traceback \(")
# An error's own words come first. The rest is a stack, or a client's text of any length.
_MOST_CHARACTERS = 8000


class Search:
    """The known errors in some lines. They are searched as one text, so an error is found wherever it was wrapped."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = [" ".join(line.split()) for line in lines]
        self.text = "".join(self.lines)
        self.starts = [0, *itertools.accumulate(map(len, self.lines))]
        self._warning_starts = [match.start() for match in _WARNING.finditer(self.text)]
        self._message_starts = [match.start() for match in _NEXT_MESSAGE.finditer(self.text)]
        # In the order of the table, with errors that only follow from others.
        self.matches: dict[KnownError, list[re.Match[str]]] = {}
        for known in KNOWN_ERRORS:
            matches = list(known.regex.finditer(self.text))
            if known.level == "error":
                matches = [m for m in matches if not self.is_warning(m.start()) and not self.is_warning(m.end() - 1)]
            if matches:
                self.matches[known] = matches

    def causes(self) -> list[KnownError]:
        """The errors that were found, without those that follow from another one."""
        codes = {known.code for known in self.matches}
        return [known for known in self.matches if codes.isdisjoint(known.follows)]

    def line_at(self, offset: int) -> int:
        """The number of the line that holds an offset into `text`, counted from 1."""
        return bisect.bisect_right(self.starts, offset)

    def is_warning(self, offset: int) -> bool:
        """Whether an offset into `text` lies in a message below the level of an error."""
        index = bisect.bisect_right(self._warning_starts, offset)
        if not index:
            return False
        start = self._warning_starts[index - 1]
        if bisect.bisect_right(self._message_starts, start) < bisect.bisect_right(self._message_starts, offset):
            return False
        level = _WARNING.match(self.text, start)
        assert level
        return self.line_at(offset) <= self.line_at(level.end())


def recognise(message: str) -> KnownError | None:
    causes = Search(message[:_MOST_CHARACTERS].splitlines()).causes()
    return causes[0] if causes else None


def explain(message: str) -> str:
    """The cause and the fix of an error, or "" if it is not a known one."""
    known = recognise(message)
    return known.advice if known else ""


def explain_all(lines: Iterable[str]) -> list[str]:
    """The cause and the fix of each known error in lines that belong to one failure."""
    return [known.advice for known in Search(lines).causes()]
