"""Prints each result as it comes, and keeps them for a report in Markdown."""

from __future__ import annotations

import platform
import subprocess
from importlib import metadata
from typing import Any, TextIO

_PACKAGES = ("tritok", "tensorrt_llm", "tensorrt", "torch", "transformers", "xgrammar", "numpy")
_LOG_LINES = 80


class Report:
    def __init__(self, progress: TextIO) -> None:
        self._progress = progress
        self._lines: list[str] = []
        self._logs: list[str] = []
        self.failures = 0

    def add(self, name: str, held: bool, seen: Any = "") -> bool:
        line = f"ok     {name}"
        if not held:
            self.failures += 1
            line = f"FAILED {name}: {str(seen)[:2000]}"
        self._lines.append(line)
        print(line, file=self._progress, flush=True)
        return held

    def add_log(self, name: str, text: str) -> None:
        self._logs += [f"## The end of the log: {name}", _block(text.splitlines()[-_LOG_LINES:])]

    def summary(self) -> str:
        return f"{len(self._lines) - self.failures} of {len(self._lines)} checks passed."

    def text(self, model: str) -> str:
        machine = [f"model: {model}", f"Python: {platform.python_version()}", *map(_version, _PACKAGES), _gpus()]
        parts = ["# tritok on a GPU", self.summary(), _block(machine), _block(self._lines), *self._logs]
        return "\n\n".join(parts) + "\n"


def _block(lines: list[str]) -> str:
    return "\n".join(["````", *lines, "````"])


def _version(package: str) -> str:
    try:
        return f"{package}: {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package}: not installed"


def _gpus() -> str:
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return "GPU: there is no nvidia-smi"
