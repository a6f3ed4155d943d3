"""Reads a YAML file of names and values, and keeps each one's line for error messages."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import yaml

from tritok.support.parsing import decode_text

_STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Entry:
    name: str
    line: int
    # A node has its text as it was written, so `0123` and `no` do not become a number and a switch.
    value: yaml.Node


def read_entries(path: Path) -> list[Entry]:
    """Raises `ValueError`. Its message never quotes the file, which may hold secrets."""
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    try:
        text = decode_text(path.read_bytes())
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_syntax_fault(error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} has a control character. Remove it") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if root is None or is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"line {line_of(root)} is not `name: value`, with a space after the colon")
    entries = []
    for name, value in root.value:
        if not isinstance(name, yaml.ScalarNode):
            raise ValueError(f"line {line_of(name)} is not `name: value`")
        entries.append(Entry(name.value, line_of(name), value))
    return entries


def _syntax_fault(error: yaml.MarkedYAMLError) -> str:
    """An unclosed quote or a missing colon is only noticed on a later line."""
    lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
    if isinstance(error, yaml.parser.ParserError) and "block" in (error.context or ""):
        lines = lines[-1:]
    where = " or ".join(f"line {line}" for line in lines)
    return f"{where} is not valid YAML. Write `name: value`, indent with spaces, and quote a value that has signs"


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def is_null(node: yaml.Node) -> bool:
    return node.tag == f"{_STANDARD_TAG}null"


def texts_of(node: yaml.Node) -> list[str]:
    """One value, or each of a list, as written. Raises `ValueError` for anything else."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if not isinstance(item, yaml.ScalarNode) or not item.tag.startswith(_STANDARD_TAG):
            raise ValueError("is not plain text. Put it in quotes")
        if is_null(item):
            raise ValueError("has no value")
    return [item.value for item in items]
