"""`Settings` as command-line options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from tritok.checkpoint.files import read_text
from tritok.settings import DEFAULT_MODEL, Settings

Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

MODEL_HELP = "a checkpoint folder or a Hugging Face id"


def add_command(
    subcommands: Subcommands, name: str, about: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser = subcommands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False)
    parser.set_defaults(run=run, parser=parser)
    return parser


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Every setting but the model. One that is not given is None."""
    groups: dict[str, Any] = {}
    for spec in fields(Settings)[1:]:
        title, about = spec.metadata["group"], spec.metadata["help"]
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        flag = spec.name.replace("_", "-")
        if isinstance(spec.default, bool):
            name = f"--no-{flag}" if spec.default else f"--{flag}"
            group.add_argument(name, dest=spec.name, action="store_const", const=not spec.default, help=about)
            continue
        about += f" (default: {spec.default})" if spec.default else ""
        if isinstance(spec.default, str):
            metavar = None if "choices" in spec.metadata else "FILE" if "file" in spec.metadata else "VALUE"
            group.add_argument(f"--{flag}", choices=spec.metadata.get("choices"), metavar=metavar, help=about)
        else:
            group.add_argument(f"--{flag}", type=positive(type(spec.default)), metavar="N", help=about)


def positive(kind: Any, most: float = 2**31 - 1) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a {'whole ' * (kind is int)}number above 0 and up to {most}"
            )
        return value

    return parse


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    values = {spec.name: getattr(options, spec.name, None) for spec in fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}


def settings_of(options: argparse.Namespace) -> Settings:
    """A file option is stored as the file's text, so that a repository needs nothing beside it."""
    values = {"model": DEFAULT_MODEL, **given_settings(options)}
    for spec in fields(Settings):
        if "file" in spec.metadata and values.get(spec.name):
            value = values[spec.name]
            inline = spec.name == "chat_template" and ("{{" in value or "{%" in value)
            values[spec.name] = value if inline else read_text(Path(value).expanduser())
    return Settings(**values)
