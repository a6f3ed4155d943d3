from __future__ import annotations

import argparse
from pathlib import Path

from tritok.cli.options import MODEL_HELP, Subcommands, add_command, add_settings, settings_of


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "init", "write a Triton model repository", run)
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="where to write it")
    parser.add_argument("--force", action="store_true", help="replace models that are already there")
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    from tritok.triton.deployment import deployment_files, resolve
    from tritok.triton.repository import write_repository

    settings = resolve(settings_of(options), serving=False)
    write_repository(options.output, deployment_files(settings), options.force)
    print(f"Wrote {options.output}, with the backend {settings.backend}. To serve it:")
    print(f"  tritok serve --model-repository {options.output}")
