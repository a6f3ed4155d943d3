"""`Settings` as command-line options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Any, TypeAlias

from tritok.repository.flags import settings_from_flags
from tritok.settings import Settings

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
        title = spec.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_setting(groups[title], spec)


def _add_setting(group: Any, spec: Field[Any]) -> None:
    flag, about = spec.name.replace("_", "-"), spec.metadata["help"]
    if isinstance(spec.default, bool):
        if spec.default:
            flag = f"no-{flag}"
        group.add_argument(f"--{flag}", dest=spec.name, action="store_const", const=not spec.default, help=about)
        return
    if spec.default:
        about += f" (default: {spec.default})"
    if "choices" in spec.metadata:
        group.add_argument(f"--{flag}", choices=spec.metadata["choices"], help=about)
    elif isinstance(spec.default, tuple):
        group.add_argument(f"--{flag}", action="append", metavar=spec.metadata["metavar"], help=about)
    elif isinstance(spec.default, str):
        group.add_argument(f"--{flag}", metavar=spec.metadata.get("metavar", "VALUE"), help=about)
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
    return settings_from_flags(given_settings(options))
