"""`tritok init`: writes a model repository, or puts our two stages into NVIDIA's."""

import argparse
import logging
from collections.abc import Collection
from pathlib import Path

from tritok.check.files.guard import Guard
from tritok.cli.commands.check import IMAGE_HELP, apply_image, describe
from tritok.cli.options import MODEL_HELP, add_settings, given_settings, settings_of
from tritok.contract.releases import find_runtime
from tritok.repository.deployment import deployment_files, resolve
from tritok.repository.into import plan_stages, replace_stages
from tritok.repository.read import named_set
from tritok.repository.writer import write_repository

log = logging.getLogger(__name__)

# These are about the machine that serves, which need not be this one.
_ELSEWHERE = ("no-runtime", "gpus-unknown", "too-few-gpus")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def init_into(options: argparse.Namespace, passed_over: Collection[str]) -> int:
    """1 if the repository still has an error. Findings with a code in `passed_over` are left out."""
    repository = options.into
    guard = Guard(find_runtime(options.runtime_version or ""))
    replacements = plan_stages(repository, given_settings(options))
    backup = replace_stages(repository, replacements, options.backup)
    names = " and ".join(replacement.old.name for replacement in replacements)
    print(f"Replaced {names} in {repository}. The old folders are in {backup}.")
    print("If you had patched their model.py, move what you still need to a --plugin.")

    guard.check_repository(repository)
    guard.check_loading(repository)
    guard.findings = [finding for finding in guard.findings if finding.code not in passed_over]
    for finding in sorted(guard.findings, key=lambda finding: finding.level):
        print("", *describe(finding), sep="\n")
    if guard.errors and not options.skip_version_check:
        print("\nFAILED: the stages are in place, but the repository will not serve until that is mended.")
        return 1
    print("\nWith tritok installed in Triton's Python, restart Triton. Then run `tritok check --url HOST:PORT`.")
    return 0
