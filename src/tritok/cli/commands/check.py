"""`tritok check`: finds what is wrong with a server, a log, an engine or a repository."""

import argparse
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritok.check.files.guard import OVERRIDDEN, Guard, skipped_by_environment
from tritok.check.findings import Finding
from tritok.check.log import Explanation, explain_log, read_log
from tritok.check.server.client import Report
from tritok.check.server.examine import examine
from tritok.cli.commands.health import address
from tritok.cli.options import MODEL_HELP, positive
from tritok.contract.releases import VERSION_VARIABLE, Runtime, find_runtime
from tritok.errors import TritokError

IMAGE_HELP = "the runtime as one of NVIDIA's images: a tag of Triton's such as 25.02, or a full name"


@dataclass
class CheckReport:
    # It holds every finding, a log's and a server's too.
    guard: Guard
    shows_runtime: bool = True
    has_files: bool = False
    has_log: bool = False
    server: dict[str, Any] | None = None
    examined: dict[str, list[str]] = field(default_factory=dict)
    not_examined: list[str] = field(default_factory=list)

    def add_log(self, explanation: Explanation) -> None:
        self.has_log = True
        self.guard.add(explanation.findings)
        self.not_examined += explanation.unknown

    def add_server(self, address: str, seen: Report) -> None:
        self.server = {"url": address, "triton": seen.triton, "requests": seen.requests, "models": seen.checkpoints}
        self.guard.add(seen.findings)
        self.examined = seen.examined
        self.not_examined += seen.not_examined

    def as_json(self) -> dict[str, Any]:
        more = {"server": self.server, "examined": self.examined, "not_examined": self.not_examined}
        return self.guard.as_json() | more

    def as_text(self, encoding: str) -> str:
        """What `encoding` lacks is escaped."""
        parts = [self._heading()]
        parts += [describe(finding) for finding in sorted(self.guard.findings, key=lambda finding: finding.level)]
        examined = [f"{model}: {'; '.join(subjects)}." for model, subjects in self.examined.items()]
        for title, lines in (("Examined:", examined), ("Not examined:", self.not_examined)):
            if lines:
                parts.append([title, *(f"  {line}" for line in lines)])
        parts.append([self._verdict()])
        text = "\n\n".join("\n".join(lines) for lines in parts if lines)
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _heading(self) -> list[str]:
        lines, runtime = [], self.guard.runtime
        if self.shows_runtime:
            version = "not found"
            if runtime.version:
                version = f"{runtime.version} (from {runtime.source})"
            lines += [
                f"TensorRT-LLM  {version}",
                f"TensorRT      {runtime.tensorrt or 'unknown'}",
                f"Triton        {runtime.triton or 'unknown'}",
            ]
        for engine in self.guard.engines.values():
            lines.append(
                f"Engine        {engine.path}: version {engine.version or 'unknown'}, ranks {engine.ranks}, "
                f"vocabulary {engine.vocab_size}, prompts up to {engine.prompt_limit()} tokens"
            )
        if server := self.server:
            lines.append(f"Server        {server['url']}: Triton {server['triton']}, {server['requests']} requests")
            lines += [f"Checkpoint    {name}" for name in server["models"]]
        return lines

    def _verdict(self) -> str:
        if errors := len(self.guard.errors):
            return f"FAILED: {errors} problem{'s' * (errors > 1)}."
        if self.has_files or self.server:
            if self.not_examined:
                return "No error in what was examined. The rest is not known."
            if self.guard.findings:
                return "Passed, with warnings."
            return "Passed."
        if self.has_log:
            return "No known error is in this log. Wrong replies leave none; `tritok check --url` finds those."
        return "No engine was checked. Give --engine, --model-repository, --url or --log."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", metavar="HOST:PORT", type=address, help="a running Triton's HTTP address")
    parser.add_argument("--log", metavar="FILE", help="a log or an error reply to explain; - is standard input")
    parser.add_argument("--engine", metavar="DIR", help="a built TensorRT-LLM engine folder")
    parser.add_argument("--model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--model-repository", metavar="DIR", type=Path, help="a repository, ours or NVIDIA's")
    runtime = parser.add_mutually_exclusive_group()
    runtime.add_argument("--runtime-version", metavar="V", help="the runtime's TensorRT-LLM, if not the one here")
    runtime.add_argument("--image", metavar="TAG", help=IMAGE_HELP)
    parser.add_argument("--gpus", metavar="N", type=positive(int), help="the GPUs it will have, if not those here")
    parser.add_argument(
        "--only", metavar="NAME", action="append", help="with --url: only this model and its stages; repeatable"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive(float, 3600),
        default=10.0,
        help="with --url: how long to wait for each answer (default: %(default)g)",
    )
    parser.add_argument("--skip-version-check", action="store_true", help="report, but exit with 0")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    if options.only and not options.url:
        options.parser.error("--only chooses among a server's models; give --url too")
    report = _check_files(options)
    try:
        _check_log_and_server(options, report)
    except TritokError as error:
        if not options.json:
            raise
        fix = "Correct --url, --log, --only or --model, as the message says."
        report.guard.add([Finding("cannot-check", str(error), "something to examine.", fix)])
        print(json.dumps(report.as_json(), indent=2), flush=True)
        return 1
    if options.json:
        print(json.dumps(report.as_json(), indent=2), flush=True)
    else:
        print(report.as_text(sys.stdout.encoding or "utf-8"), flush=True)
    if report.guard.errors and (options.skip_version_check or skipped_by_environment()):
        print(f"tritok: {OVERRIDDEN}", file=sys.stderr)
        return 0
    return 1 if report.guard.errors else 0


def apply_image(options: argparse.Namespace) -> None:
    """For `init` and `serve`, where --image is another way to say --runtime-version."""
    if options.image and options.runtime_version:
        options.parser.error("give --image or --runtime-version, not both")
    if options.image:
        options.runtime_version = str(find_runtime(image=options.image).version)
    options.runtime_version = options.runtime_version or os.environ.get(VERSION_VARIABLE) or None


def _check_files(options: argparse.Namespace) -> CheckReport:
    has_files = options.engine is not None or bool(options.model_repository)
    names_runtime = options.image or options.runtime_version
    if not has_files and not names_runtime and (options.url or options.log is not None):
        # What is installed here says nothing about a server or a log.
        return CheckReport(Guard(Runtime()), shows_runtime=False)
    return CheckReport(_guard(options), has_files=has_files)


def _check_log_and_server(options: argparse.Namespace, report: CheckReport) -> None:
    if options.log is not None:
        report.add_log(explain_log(read_log(options.log), options.model or ""))
    if options.url:
        report.add_server(
            options.url.netloc, examine(options.url, options.model or "", options.only or (), options.timeout)
        )


def _guard(options: argparse.Namespace) -> Guard:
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
        if options.engine is None and not options.model_repository:
            guard.check_family(options.model, may_fall_back=True)
    if options.engine is not None:
        guard.check_engine(options.engine, filter(None, [options.model]))
    if options.model_repository:
        guard.check_repository(options.model_repository, model=options.model or "")
        guard.check_loading(options.model_repository)
    return guard


def describe(finding: Finding) -> list[str]:
    details = {"sent": finding.sent, "got": finding.received, "needed": finding.needed, "fix": finding.fix}
    lines = [f"  {label + ':':<7} {text}" for label, text in details.items() if text]
    return [f"{finding.level}: {finding.found}", *lines]
