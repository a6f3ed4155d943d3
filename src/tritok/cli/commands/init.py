from __future__ import annotations

import argparse
import logging
from pathlib import Path

from tritok.cli.commands.check import IMAGE_HELP, apply_image
from tritok.cli.init_into import init_into
from tritok.cli.options import MODEL_HELP, Subcommands, add_command, add_settings, settings_of

log = logging.getLogger(__name__)

# These are about the machine that serves, which need not be this one.
_ELSEWHERE = ("no-runtime", "gpus-unknown", "too-few-gpus")


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "init", "write a Triton model repository", run)
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--name", default="", help="write NAME_ensemble and so on, beside the repository's others")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("-o", "--output", metavar="DIR", type=Path, help="where to write it")
    where.add_argument("--into", metavar="REPOSITORY", type=Path, help="replace the two text stages in NVIDIA's")
    parser.add_argument("--backup", metavar="DIR", type=Path, help="with --into: where to keep the old stages")
    parser.add_argument("--force", action="store_true", help="replace models that are already there")
    parser.add_argument("--image", metavar="TAG", help=IMAGE_HELP)
    add_settings(parser)


def run(options: argparse.Namespace) -> int:
    from tritok.check.files.guard import Guard
    from tritok.contract.runtime import find_runtime
    from tritok.repository.deployment import deployment_files, resolve
    from tritok.repository.model_sets import named_set
    from tritok.repository.writer import write_repository

    apply_image(options)
    names = named_set(options.name)
    if options.into and options.name:
        options.parser.error("--name is for -o, which also adds a model to a repository that has others")
    if options.into:
        return init_into(options, _ELSEWHERE)
    if options.backup:
        options.parser.error("--backup is for --into")
    settings = resolve(settings_of(options), serving=False)
    write_repository(options.output, deployment_files(settings, options.output, names), options.force, names)
    guard = Guard(find_runtime(settings.runtime_version))
    guard.check_repository(options.output)
    for finding in guard.findings:
        if finding.code not in _ELSEWHERE:
            log.warning("warning: %s%s", "As it is, this will not serve. " * (finding.level == "error"), finding)
    print(f"Wrote {options.output}, with the backend {settings.backend}. To serve it:")
    print(f"  tritok serve --model-repository {options.output}")
    return 0
