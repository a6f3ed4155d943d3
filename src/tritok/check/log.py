"""Explains the errors in a pasted log or error reply. Standard library only."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from tritok.check.findings import Finding
from tritok.check.known_errors import KnownError, Search
from tritok.errors import TritokError, one_line
from tritok.support.parsing import decode_text

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# An error is often quoted once or twice over, as JSON or by Triton's logger.
_ESCAPED_CHARACTER = re.compile(r"(?<!\\)\\+u00([2-7][0-9a-fA-F])")
_ESCAPED_QUOTE = re.compile(r"""(?<!\\)\\+(?=['"/])""")
# Triton's table of models wraps a long status over several rows, in the middle of a word if need be.
_CONTINUED_ROW = re.compile(r"^\|(?:\s+\|)+")
_ERROR = re.compile(
    r"""\bE\d{4} \d\d:|\[ERROR\]|\[E\] |[\w.](?:Error|Exception)(?:: |$)|"error" ?[:,]|"detail" ?:"""
    r"|^(?:error|ERROR): |UNAVAILABLE: |failed to load '|Invalid argument: |Assertion failed|terminate called"
    r"|Segmentation fault|Failed, NCCL error|exited on signal|Process received signal|MPI_ABORT was invoked"
)
_WITHOUT_A_GPU = re.compile(r"unable to create stream for \S{1,200}: CUDA driver|CudaDriverHelper has not been")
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
    search = Search(map(_plain, re.split(r"\r{0,2}\n|\r", text)))
    causes = sorted(search.causes(), key=lambda known: search.matches[known][0].end())
    return Explanation([_finding(search, known, model) for known in causes], _unknown_errors(search))


def _plain(line: str) -> str:
    line = _COLOUR.sub("", line).strip()
    line = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), line)
    line = _ESCAPED_QUOTE.sub("", line)
    if line.startswith("|"):
        line = _CONTINUED_ROW.sub("", line).removesuffix("|")
    return line


def _finding(search: Search, known: KnownError, model: str) -> Finding:
    first, *others = search.matches[known]
    number = search.line_at(first.end() - 1)
    start = max(search.starts[search.line_at(first.start()) - 1], first.start() - _CONTEXT)
    end = min(search.starts[number], first.end() + _CONTEXT)
    quote = one_line(search.text[start : first.end()] + search.text[first.end() : end].partition("\\n")[0])
    where = f"Line {number}"
    if others:
        where += f", and {len(others)} more"
    needed, fix = (advice.replace("MODEL", shlex.quote(model or "MODEL")) for advice in (known.needed, known.fix))
    return Finding(known.code, f"{where}: {known.cause}", needed, fix, known.level, received=quote)


def _unknown_errors(search: Search) -> list[str]:
    explained: set[int] = set()
    for matches in search.matches.values():
        for match in matches:
            explained.update(range(search.line_at(match.start()), search.line_at(match.end() - 1) + 1))
    unknown = []
    for number, line in enumerate(search.lines, 1):
        if number not in explained and _has_error(search, number):
            unknown.append(f"Line {number} is no known error: {one_line(line, 300)}")
    if len(unknown) > _MOST_UNKNOWN:
        return [*unknown[:_MOST_UNKNOWN], f"{len(unknown) - _MOST_UNKNOWN} more lines are no known errors either."]
    return unknown


def _has_error(search: Search, number: int) -> bool:
    start = search.starts[number - 1]
    # A whole log may have been pasted as one quoted line.
    for part in search.lines[number - 1].split("\\n"):
        errors = () if _WITHOUT_A_GPU.search(part) else _ERROR.finditer(part)
        if any(not search.is_warning(start + error.start()) for error in errors):
            return True
        start += len(part) + len("\\n")
    return False
