"""The one way in which tritok reads bytes as text, and text as a switch, a list or a path. Standard library only."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

_TRUE = ("true", "1", "t", "y", "yes", "on")
_FALSE = ("false", "0", "f", "n", "no", "off")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows shells write, without a byte order mark. Raises `UnicodeDecodeError`."""
    return data.decode(json.detect_encoding(data), errors)


def parse_boolean(text: str) -> bool | None:
    """None for text that says neither yes nor no."""
    word = text.strip().lower()
    if word in _TRUE:
        return True
    if word in _FALSE:
        return False
    return None


def parse_strings(text: str) -> tuple[str, ...] | None:
    """None for text that is no JSON list of strings."""
    try:
        items = json.loads(text)
    except ValueError:
        return None
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        return tuple(items)
    return None


def as_path(text: str | Path) -> Path:
    """A path from a config. Triton's Python stub takes file names for ASCII, whatever the locale."""
    return Path(os.fsdecode(str(text).encode(errors="surrogateescape"))).expanduser()


def add_pythonpath() -> None:
    """Makes PYTHONPATH's folders importable. Triton's Python stub ignores that variable."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry and entry not in sys.path:
            sys.path.append(entry)
