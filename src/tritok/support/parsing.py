"""The one way in which tritok reads bytes as text, and text as a switch, a list, a path or a user's YAML.

It imports only the standard library, until it meets YAML.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

_TRUE = ("true", "1", "t", "y", "yes", "on")
_FALSE = ("false", "0", "f", "n", "no", "off")
# A bracket, and then no quote, object or tag such as `<think>`.
_BRACKETED_WORD = re.compile(r"""\[\s*[^\s"'{<]""")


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


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads`. Raises `ValueError` for a key that has two values."""
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise ValueError(f"it has the key {key} twice")
        data[key] = value
    return data


def parse_yaml(text: str, has_markers: bool = False) -> Any:
    """Reads YAML or JSON that a user wrote. Raises `ValueError` if it is broken, or has a key twice.

    With `has_markers`, values may be text such as `[THINK]`, so a list that could be such text is refused too.
    """
    try:
        # YAML reads some JSON differently: `1e-3` is a string there.
        return json.loads(text, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, RecursionError):
        pass

    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            unique_keys([(key.value, key) for key in keys])
            return node

        def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
            node = super().compose_sequence_node(anchor)
            written = text[node.start_mark.index : node.end_mark.index]
            if has_markers and len(node.value) == 1 and _BRACKETED_WORD.match(written):
                raise ValueError(f'YAML reads {written} as a list, without its brackets, unless it is in "quotes"')
            return node

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is neither JSON nor YAML ({error})") from None


def as_path(text: str | Path) -> Path:
    """A path from a config. Triton's Python stub takes file names for ASCII, whatever the locale."""
    return Path(os.fsdecode(str(text).encode(errors="surrogateescape"))).expanduser()


def add_pythonpath() -> None:
    """Makes PYTHONPATH's folders importable. Triton's Python stub ignores that variable."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry and entry not in sys.path:
            sys.path.append(entry)
