"""Python's own parser of regular expressions, which moved in 3.11."""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
UNBOUNDED: int = _parser.MAXREPEAT


def parse_regex(pattern: str) -> tuple[Any, dict[int, str]]:
    """A sequence of (operation, argument), and the names of the groups. Raises `ValueError`."""
    try:
        tree = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a valid regex ({error}).") from None
    if tree.state.flags & re.IGNORECASE:
        raise ValueError(f"{pattern!r} ignores case.")
    return tree, {number: name for name, number in tree.state.groupdict.items()}
