"""Asks a helper process, which has the xgrammar of this environment."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from importlib.util import find_spec
from typing import Any

from tritok.errors import EngineError
from tritok.parsing import add_pythonpath
from tritok.preprocessing.xgrammar_check import known_faults
from tritok.settings import Settings

log = logging.getLogger(__name__)

_HELPER = "tritok.preprocessing.xgrammar_check.helper"
_MOST_REMEMBERED = 4096


class GuideChecker:
    """Safe to use from any thread. The helper imports torch, so it starts only with the first guide."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._helper: subprocess.Popen[str] | None = None
        # The digests of the guides that have passed, oldest first.
        self._passed: dict[bytes, None] = {}
        add_pythonpath()
        self._has_xgrammar = find_spec("xgrammar") is not None

    def problem_with(self, kind: str, text: str) -> str:
        """What is wrong and what to do about it; empty for a guide that the engine will take."""
        digest = hashlib.sha256(f"{kind} {text}".encode()).digest()
        if kind == "json" or digest in self._passed:
            return ""
        with self._lock:
            if self._has_xgrammar and self._helper is None:
                self._start()
            if not self._has_xgrammar:
                return known_faults.find(kind, text)
            problem = str(self._ask([kind, text]))
            if not problem:
                self._passed[digest] = None
                if len(self._passed) > _MOST_REMEMBERED:
                    del self._passed[next(iter(self._passed))]
            return problem

    def _start(self) -> None:
        self._helper = subprocess.Popen(
            [sys.executable, "-m", _HELPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            # A Ctrl-C is for its parent. It ends when its input does.
            start_new_session=True,
        )
        self._end_helper = weakref.finalize(self, _end, self._helper)
        if failure := self._ask(self._settings.to_parameters()):
            log.warning("warning: xgrammar does not load (%s), so guides are checked only for known faults.", failure)
            self._has_xgrammar = False
            self._end_helper()

    def _ask(self, question: Any) -> Any:
        """One line of JSON each way."""
        assert self._helper and self._helper.stdin and self._helper.stdout
        try:
            print(json.dumps(question), file=self._helper.stdin, flush=True)
            return json.loads(self._helper.stdout.readline())
        except (OSError, ValueError):
            self._end_helper()
            self._helper = None
            raise EngineError("The process that checks guides has died. Send the request again.") from None


def _end(helper: subprocess.Popen[str]) -> None:
    helper.kill()
    helper.communicate()
