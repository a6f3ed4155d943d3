"""The options that several commands share: `Settings`, and the gateway's secrets."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from tritok.cli import HIDDEN_FLAGS_VARIABLE
from tritok.errors import TritokError
from tritok.repository.flags import FLAG_NAMES, settings_from_flags
from tritok.settings import Settings

MODEL_HELP = "a checkpoint folder or a Hugging Face id"
# In the order of `--help`, which leaves out a group that is empty.
_GROUPS = ("common", "gateway", "Triton", "prompts and replies", "engine", "limits")

# It holds one key on each line.
KEY_VARIABLE = "TRITOK_API_KEY"
_KEY_FLAG = "--api-key"
# Its URL may hold a password.
STORE_VARIABLE = "TRITOK_STORE"
STORE_FLAG = "--store"
_BLANK = "is blank, which would let everyone in. Give a key, or leave it out to serve without one"


def add_settings(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Adds a flag for every setting but the model, and returns the groups of `--help`. A flag not given is None."""
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    groups["common"].add_argument("--revision", metavar="REV", help="a branch, tag or commit of a Hugging Face id")
    for spec in fields(Settings)[1:]:
        _add_setting(groups[spec.metadata["group"]], spec)
    return groups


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
    values = {name: getattr(options, name, None) for name in FLAG_NAMES}
    return {name: value for name, value in values.items() if value is not None}


def settings_of(options: argparse.Namespace) -> Settings:
    return settings_from_flags(given_settings(options))


def add_key_options(parser: Any) -> None:
    about = f"a key that the gateway's clients must send; repeatable (or set {KEY_VARIABLE})"
    parser.add_argument(_KEY_FLAG, metavar="KEY", type=_key, action="append", help=about)
    about = "a YAML file with `name: key` on each line, which is read again when it changes"
    parser.add_argument("--api-keys", metavar="FILE", type=file_path, help=about)


def file_path(text: str) -> Path:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text:
        raise argparse.ArgumentTypeError("the file's name is empty")
    return Path(text).expanduser().absolute()


def _key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError(f"the key {_BLANK}")
    return text.strip()


def read_keys(options: argparse.Namespace) -> list[str]:
    """The keys that clients may send. Empty where the server asks for none."""
    if options.api_key:
        return list(options.api_key)
    if KEY_VARIABLE not in os.environ:
        return []
    keys = [line.strip() for line in os.environ[KEY_VARIABLE].split("\n") if line.strip()]
    if not keys:
        raise TritokError(f"{KEY_VARIABLE} {_BLANK}.")
    return keys


def hide_keys(keys: list[str], store_url: str | None = None) -> None:
    """Starts this command again with its secrets in the environment, since every account can read a command line."""
    if keys:
        os.environ[KEY_VARIABLE] = "\n".join(keys)
    if store_url:
        os.environ[STORE_VARIABLE] = store_url
    if not keys and not store_url:
        return
    command, hidden = [], []
    arguments = iter(sys.orig_argv)
    for argument in arguments:
        flag, equals, _ = argument.partition("=")
        if flag not in (_KEY_FLAG, STORE_FLAG):
            command.append(argument)
            continue
        hidden.append(flag)
        if not equals:
            next(arguments)
    if hidden:
        os.environ[HIDDEN_FLAGS_VARIABLE] = " ".join(hidden)
        os.execv(sys.executable, command)
