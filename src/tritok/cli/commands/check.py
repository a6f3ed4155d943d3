from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tritok.cli.options import MODEL_HELP, Subcommands, add_command, positive
from tritok.errors import TritokError

if TYPE_CHECKING:
    from tritok.guard.verdict import Guard

IMAGE_HELP = "the runtime as one of NVIDIA's Triton images: 25.02, or its full name"


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "check", "check that engine, runtime, tokenizer and repository fit", run)
    parser.add_argument("--engine", metavar="DIR", help="a built TensorRT-LLM engine folder")
    parser.add_argument("--model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model-repository", metavar="DIR", type=Path, help="a repository, ours or NVIDIA's")
    runtime = parser.add_mutually_exclusive_group()
    runtime.add_argument("--runtime-version", metavar="V", help="the runtime's TensorRT-LLM, if not the one here")
    runtime.add_argument("--image", metavar="TAG", help=IMAGE_HELP)
    parser.add_argument("--gpus", metavar="N", type=positive(int), help="the GPUs it will have, if not those here")
    parser.add_argument("--skip-version-check", action="store_true", help="report, but exit with 0")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    from tritok.guard.verdict import OVERRIDDEN, skipped_by_environment

    guard = _guard(options)
    print(json.dumps(guard.as_json(), indent=2) if options.json else _report(guard, options), flush=True)
    if guard.errors and (options.skip_version_check or skipped_by_environment()):
        print(f"tritok: {OVERRIDDEN}", file=sys.stderr)
        return 0
    return 1 if guard.errors else 0


def apply_image(options: argparse.Namespace) -> None:
    """For `init` and `serve`, where --image is another way to say --runtime-version."""
    from tritok.guard.releases import parse_image
    from tritok.guard.verdict import VERSION_VARIABLE

    if options.image and options.runtime_version:
        options.parser.error("give --image or --runtime-version, not both")
    if options.image:
        options.runtime_version = str(parse_image(options.image).version)
    options.runtime_version = options.runtime_version or os.environ.get(VERSION_VARIABLE) or None


def _guard(options: argparse.Namespace) -> Guard:
    from tritok.guard.findings import Finding
    from tritok.guard.runtime import Runtime, find_runtime
    from tritok.guard.verdict import VERSION_VARIABLE, Guard

    try:
        runtime = find_runtime(options.runtime_version or os.environ.get(VERSION_VARIABLE, ""), options.image or "")
    except TritokError as error:
        guard = Guard(Runtime())
        fix = "Correct --image or --runtime-version."
        guard.add([Finding("runtime-unknown", str(error), "a runtime to compare with.", fix)])
        return guard
    guard = Guard(runtime, options.gpus or 0)
    if options.model:
        guard.vocabulary(options.model, "error")
    if options.engine is not None:
        guard.check_engine(options.engine, filter(None, [options.model]))
    if options.model_repository:
        guard.check_repository(options.model_repository, model=options.model or "")
    return guard


def _report(guard: Guard, options: argparse.Namespace) -> str:
    runtime = guard.runtime
    lines = [
        f"TensorRT-LLM  {f'{runtime.version} (from {runtime.source})' if runtime.version else 'not found'}",
        f"TensorRT      {runtime.tensorrt or 'unknown'}",
        f"Triton        {runtime.triton or 'unknown'}",
    ]
    for engine in guard.engines.values():
        lines.append(
            f"Engine        {engine.path}: version {engine.version or 'unknown'}, ranks {engine.ranks}, "
            f"vocabulary {engine.vocab_size}, prompts up to {engine.prompt_limit()} tokens"
        )
    for finding in sorted(guard.findings, key=lambda finding: finding.level):
        lines += ["", f"{finding.level}: {finding.found}", f"  needed: {finding.needed}", f"  fix:    {finding.fix}"]
    if errors := len(guard.errors):
        verdict = f"FAILED: {errors} problem{'s' * (errors > 1)}."
    elif options.engine or options.model_repository:
        verdict = "Passed, with warnings." if guard.findings else "Passed."
    else:
        verdict = "No engine was checked. Give --engine or --model-repository."
    return "\n".join([*lines, "", verdict])
