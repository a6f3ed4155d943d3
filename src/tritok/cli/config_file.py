"""`--config FILE`: a YAML file with a command's flags as its keys."""

import argparse
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from tritok.errors import closest, show
from tritok.support.parsing import parse_boolean, parse_yaml
from tritok.support.yaml_file import Entry, line_of, read_entries, texts_of


def arguments_from(path: Path, parser: argparse.ArgumentParser, given: Collection[str]) -> tuple[list[str], str | None]:
    """Returns the file as command-line arguments, and its `model`. The flags in `given` are checked, and left out.

    Raises `ValueError`, which names the line.
    """
    actions = _actions_by_key(parser)
    arguments: list[str] = []
    model = None
    lines: dict[argparse.Action, int] = {}
    for entry in read_entries(path):
        key = entry.name.removeprefix("--").replace("_", "-")
        if key not in actions:
            raise ValueError(_unknown_key(entry, key, parser, actions))
        action = actions[key]
        if action in lines:
            raise ValueError(f"line {entry.line} repeats {key}, from line {lines[action]}. Keep one")
        lines[action] = entry.line
        try:
            if not action.option_strings:
                [model] = _values(action, entry.value)
                continue
            flag = action.option_strings[-1]
            if action.nargs == 0:
                written = [flag] * _is_on(entry.value)
            else:
                written = [f"{flag}={value}" for value in _values(action, entry.value)]
        except ValueError as error:
            raise ValueError(f"on line {entry.line}, {key} {error}") from None
        if not any(name in given for name in action.option_strings):
            arguments += written
    if not lines:
        raise ValueError("it is empty. Write `flag: value` on each line, or leave --config out")
    return arguments, model


def _actions_by_key(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    actions = {}
    for action in parser._actions:
        if action.option_strings and action.dest not in ("help", "config"):
            actions[action.option_strings[-1].removeprefix("--")] = action
        elif action.dest == "model" and action.nargs == "?":
            actions["model"] = action
    return actions


def _unknown_key(entry: Entry, key: str, parser: argparse.ArgumentParser, keys: Collection[str]) -> str:
    advice = f"See {parser.prog} --help"
    if f"no-{key}" in keys:
        advice = f"It is on by default. To turn it off, write `no-{key}: true`"
    elif meant := closest(key.lower(), keys):
        advice = f"Perhaps you mean {meant}"
    return f"line {entry.line} has {show(entry.name)}, which is no option of {parser.prog}. {advice}"


def _is_on(node: yaml.Node) -> bool:
    texts = texts_of(node)
    is_on = parse_boolean(texts[0]) if len(texts) == 1 else None
    if is_on is None:
        raise ValueError("must be true or false")
    return is_on


def _values(action: argparse.Action, node: yaml.Node) -> Sequence[str]:
    """The text of each use of a flag, checked as the command line's is."""
    values = _from_mapping(action, node) if isinstance(node, yaml.MappingNode) else texts_of(node)
    if "comma-separated" in (action.help or ""):
        values = [",".join(values)]
    if len(values) != 1 and not isinstance(action, argparse._AppendAction):
        raise ValueError("takes one value, and no list")
    for text in values:
        try:
            value = action.type(text) if callable(action.type) else text
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise ValueError(f"is wrong: {error}") from None
        if action.choices and value not in action.choices:
            raise ValueError(f"is {show(text)}; use one of {', '.join(action.choices)}")
    return values


def _from_mapping(action: argparse.Action, node: yaml.MappingNode) -> list[str]:
    """A flag that takes YAML, JSON or `KEY=VALUE` may have its value written as a mapping."""
    _refuse_repeats(node, set())
    if action.metavar == "YAML":
        return [yaml.serialize(node)]
    if action.metavar == "JSON":
        return [json.dumps(parse_yaml(yaml.serialize(node)), default=str)]
    if "=" in str(action.metavar):
        return [f"{key.value}={','.join(texts_of(value))}" for key, value in node.value]
    raise ValueError("takes text, and no mapping. Put it in quotes")


def _refuse_repeats(node: yaml.Node, visited: set[yaml.Node]) -> None:
    if not isinstance(node, yaml.MappingNode) or node in visited:
        return
    visited.add(node)
    keys = set()
    for key, value in node.value:
        if str(key.value) in keys:
            raise ValueError(f"has {show(key.value)} again on line {line_of(key)}. Keep one")
        keys.add(str(key.value))
        _refuse_repeats(value, visited)
