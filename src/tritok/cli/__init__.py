"""The `tritok` command. Each module under `commands` adds one subcommand, and imports what is heavy only to run."""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from tritok import __version__
from tritok.cli import commands
from tritok.cli.suggestions import suggestion
from tritok.errors import TritokError


class _CommandParser(argparse.ArgumentParser):
    """Takes options between positionals, as in `encode MODEL --json TEXT`."""

    _inside = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._inside or "--" in args:
            return super().parse_known_args(args, namespace)
        self._inside = True
        return self.parse_known_intermixed_args(args, namespace)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for success and 1 for a refusal or a failed check. Wrong usage exits with 2."""
    parser = argparse.ArgumentParser(prog="tritok", description="The text front end for Triton + TensorRT-LLM.")
    parser.add_argument("--version", action="version", version=f"tritok {__version__}")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_CommandParser)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subcommands)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        advice = suggestion(unknown, options.parser._option_string_actions)
        message = f"unrecognized arguments: {' '.join(unknown)}. {advice or f'See {options.parser.prog} --help.'}"
        options.parser.exit(2, f"{options.parser.prog}: error: {message}\n")

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A token or a reply may hold any character, and the locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("tritok")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tritok: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return int(options.run(options) or 0)
    except TritokError as error:
        print(f"tritok: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        log.removeHandler(handler)
