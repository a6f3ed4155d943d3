"""The gateway's API keys, from `--api-key` or the environment."""

from __future__ import annotations

import argparse
import os
import sys

from tritok.errors import TritokError

# It holds one key on each line.
VARIABLE = "TRITOK_API_KEY"
_FLAG = "--api-key"
_BLANK = "is blank, which would let everyone in. Give a key, or leave it out to serve without one"


def add_option(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    about = f"a key that the gateway's clients must send; repeatable (or set {VARIABLE})"
    parser.add_argument(_FLAG, metavar="KEY", type=_key, action="append", help=about)


def _key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError(f"the key {_BLANK}")
    return text.strip()


def read_keys(options: argparse.Namespace) -> list[str]:
    """The keys that clients may send. Empty where the server asks for none."""
    if options.api_key:
        return list(options.api_key)
    if VARIABLE not in os.environ:
        return []
    keys = [line.strip() for line in os.environ[VARIABLE].split("\n") if line.strip()]
    if not keys:
        raise TritokError(f"{VARIABLE} {_BLANK}.")
    return keys


def hide_keys(keys: list[str]) -> None:
    """Starts this command again with its keys in the environment, since every account can read a command line."""
    if not keys:
        return
    os.environ[VARIABLE] = "\n".join(keys)
    command = []
    arguments = iter(sys.orig_argv)
    for argument in arguments:
        if argument == _FLAG:
            next(arguments)
        elif not argument.startswith(f"{_FLAG}="):
            command.append(argument)
    if command != sys.orig_argv:
        os.execv(sys.executable, command)
