"""Explains the errors in a pasted log or error reply. Standard library only."""

import bisect
import itertools
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from tritok.check.findings import Finding
from tritok.check.known_errors import KNOWN_ERRORS, is_harmless
from tritok.errors import TritokError, one_line
from tritok.support.parsing import decode_text

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# An error is often quoted once or twice over, as JSON or by Triton's logger.
_ESCAPED_CHARACTER = re.compile(r"(?<!\\)\\+u00([2-7][0-9a-fA-F])")
_ESCAPED_QUOTE = re.compile(r"""(?<!\\)\\+(?=['"/])""")
# Triton's table of models wraps a long status over several rows, in the middle of a word if need be.
_CONTINUED_ROW = re.compile(r"^\|(?:\s+\|)+")
_ERROR = re.compile(r"""\bE\d{4} \d\d:|\[ERROR\]|\[E\] |\w(?:Error|Exception): |"error" ?:|^error: |UNAVAILABLE: """)
_MOST_UNKNOWN = 5
_CONTEXT = 120


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]
    # The first lines that look like errors, and that the table lacks.
    unknown: list[str]


def read_log(name: str) -> str:
    """`-` is standard input."""
    try:
        if name == "-":
            data = sys.stdin.buffer.read()
        else:
            data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise TritokError(f"Cannot read {one_line(name, 200)}: {error.strerror}. Give a log's file, or -.") from None
    # A log is cut anywhere, and several processes write into it at once.
    text = decode_text(data, errors="replace")
    if not text.strip():
        raise TritokError("The log is empty. Triton writes its log to standard error, so redirect that too: 2>&1.")
    return text


def explain_log(text: str, model: str = "") -> Explanation:
    """One finding for each kind of known error, in the order of the log, since the first is often the cause.

    `model` is the checkpoint, for the commands in the advice.
    """
    lines = [_plain(line) for line in re.split(r"\r*\n|\r", text)]
    # Searched as one line, so that an error is found wherever it was wrapped.
    joined = "".join(lines)
    starts = [0, *itertools.accumulate(map(len, lines))]
    found: list[tuple[int, Finding]] = []
    explained: set[int] = set()
    for known in KNOWN_ERRORS:
        matches = list(known.regex.finditer(joined))
        if not matches:
            continue
        for match in matches:
            explained.update(range(_line_at(starts, match.start()), _line_at(starts, match.end() - 1) + 1))
        first = matches[0]
        number = _line_at(starts, first.end() - 1)
        start = max(starts[_line_at(starts, first.start()) - 1], first.start() - _CONTEXT)
        end = min(starts[number], first.end() + _CONTEXT)
        quote = one_line(joined[start : first.end()] + joined[first.end() : end].partition("\\n")[0])
        where = f"Line {number}"
        if len(matches) > 1:
            where += f", and {len(matches) - 1} more"
        needed, fix = (advice.replace("MODEL", shlex.quote(model or "MODEL")) for advice in (known.needed, known.fix))
        finding = Finding(known.code, f"{where}: {known.cause}", needed, fix, known.level, received=quote)
        found.append((first.end(), finding))
    found.sort(key=lambda entry: entry[0])
    return Explanation([finding for _, finding in found], _unknown_errors(lines, explained))


def _plain(line: str) -> str:
    # A whole log may have been pasted as one quoted line.
    line = "\\n".join(part for part in line.split("\\n") if not is_harmless(part))
    line = _COLOUR.sub("", line).strip()
    line = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), line)
    line = _ESCAPED_QUOTE.sub("", line)
    if line.startswith("|"):
        line = _CONTINUED_ROW.sub("", line).removesuffix("|")
    return " ".join(line.split())


def _line_at(starts: list[int], offset: int) -> int:
    """Counted from 1."""
    return bisect.bisect_right(starts, offset)


def _unknown_errors(lines: list[str], explained: set[int]) -> list[str]:
    unknown = []
    for number, line in enumerate(lines, 1):
        if number not in explained and _ERROR.search(line):
            unknown.append(f"Line {number} is no known error: {one_line(line, 300)}")
    if len(unknown) > _MOST_UNKNOWN:
        return [*unknown[:_MOST_UNKNOWN], f"{len(unknown) - _MOST_UNKNOWN} more lines are no known errors either."]
    return unknown
