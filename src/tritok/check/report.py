"""The report of `tritok check`, as text and as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tritok.check.files.guard import Guard
    from tritok.check.findings import Finding
    from tritok.check.log import Explanation
    from tritok.check.server.report import Report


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


def describe(finding: Finding) -> list[str]:
    details = {"sent": finding.sent, "got": finding.received, "needed": finding.needed, "fix": finding.fix}
    lines = [f"  {label + ':':<7} {text}" for label, text in details.items() if text]
    return [f"{finding.level}: {finding.found}", *lines]
