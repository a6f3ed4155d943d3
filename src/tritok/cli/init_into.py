"""`tritok init --into`: replaces the stages, says what it did, and checks the result."""

from __future__ import annotations

import argparse
from collections.abc import Collection

from tritok.check.report import describe
from tritok.cli.options import given_settings


def init_into(options: argparse.Namespace, passed_over: Collection[str]) -> int:
    """1 if the repository still has an error. Findings with a code in `passed_over` are left out."""
    from tritok.check.files.guard import Guard
    from tritok.contract.runtime import find_runtime
    from tritok.repository.into import replace_stages
    from tritok.repository.stages import plan_stages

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
