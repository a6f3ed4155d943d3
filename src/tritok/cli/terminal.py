"""Reads a user's turns from the terminal, and writes a model's text to it."""

from __future__ import annotations

import re
import select
import sys
from collections.abc import Iterator

# Every control character but a tab and a line break. With them, a reply could rewrite the screen or the clipboard.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Nobody types the next line this soon.
_PASTE_SECONDS = 0.03


def as_text(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def turns() -> Iterator[str]:
    """From a pipe, each line is a turn. On a terminal, so is all that is pasted at once."""
    if sys.stdin.isatty():
        # Importing it gives `input` editing and history.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
        readline.parse_and_bind("tab: self-insert")
    while True:
        try:
            turn = _read_turn()
        except EOFError:
            return
        if turn.strip():
            yield turn


def _read_turn() -> str:
    if not sys.stdin.isatty():
        return input()
    lines = [input("> ")]
    # For a terminal that does not mark a paste.
    while select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
        try:
            lines.append(input())
        except EOFError:
            break
    return "\n".join(lines)
