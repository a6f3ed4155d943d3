"""`--capture`: a JSON line for each reply, with the prompt that the model saw and the text that it wrote."""

import json
import logging
import os
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tritok.checkpoint.tokenizer.token_bytes import Detokenizer
from tritok.errors import TritokError
from tritok.postprocessing.tokens import raw_text

log = logging.getLogger(__name__)

VARIABLE = "TRITOK_CAPTURE"
_MOST_WAITING_TOKENS = 1 << 24


class RawReply(NamedTuple):
    # Its number among the replies of its request.
    number: int
    ids: Sequence[int]
    # Empty for one that was cancelled, or that failed.
    finish_reason: str


def turn_on(path: Path) -> None:
    """Has the processes that this one starts capture into `path`. Raises `TritokError`."""
    os.environ[VARIABLE] = str(path.absolute())
    checked_path()
    log.warning("warning: Every prompt and reply is written to %s, which only this account can read.", path)


def checked_path() -> str:
    """The file that the environment names, or "" for none. Raises `TritokError` if it cannot be written in private."""
    path = os.environ.get(VARIABLE, "")
    if not path:
        return ""
    try:
        os.close(_open_private(path))
    except OSError as error:
        raise TritokError(f"Cannot capture to {path}: {error.strerror}. Name a plain file of this account.") from None
    return os.path.abspath(path)


def _open_private(path: str) -> int:
    """Another account may have left a link, a pipe or a file of its own under that name."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(0, "It is not a plain file, or belongs to another account")
        os.fchmod(file, 0o600)
    except OSError:
        os.close(file)
        raise
    return file


def _size(prompt: npt.ArrayLike, replies: Sequence[RawReply]) -> int:
    """In tokens. The objects of a short request take as much memory as a hundred."""
    return 100 + np.size(prompt) + sum(len(reply.ids) for reply in replies)


class Capture:
    """Decodes and writes on a thread of its own. If the disk fails or falls behind, lines are lost, and no request."""

    def __init__(self, path: str, vocabulary: Detokenizer) -> None:
        self.path, self._vocabulary = path, vocabulary
        self._thread = ThreadPoolExecutor(1, "capture")
        # Counts of tokens. Only the caller's thread changes the first, and only its own the second.
        self._added = self._done = 0
        self._last_problem = ""

    def add(self, request_id: str, prompt: npt.ArrayLike, replies: Sequence[RawReply]) -> None:
        if self._added - self._done > _MOST_WAITING_TOKENS:
            self._warn("The disk is too slow")
            return
        self._added += _size(prompt, replies)
        self._thread.submit(self._write, datetime.now(timezone.utc), request_id, prompt, replies)

    def close(self) -> None:
        """Waits for the lines that have not been written yet."""
        self._thread.shutdown()

    def _write(self, time: datetime, request_id: str, prompt: npt.ArrayLike, replies: Sequence[RawReply]) -> None:
        try:
            prompt_text = raw_text(self._vocabulary, np.asarray(prompt).tolist())
            # It is opened each time, so that it can be rotated.
            with open(_open_private(self.path), "ab", buffering=0) as file:
                for reply in replies:
                    line = {
                        "time": time.isoformat(timespec="milliseconds"),
                        "id": request_id,
                        "index": reply.number,
                        "prompt": prompt_text,
                        "raw_reply": raw_text(self._vocabulary, reply.ids, continues_text=True),
                        "finish_reason": reply.finish_reason or None,
                    }
                    # One write a line, so that the lines of several processes do not mix.
                    data = json.dumps(line).encode() + b"\n"
                    if file.write(data) != len(data):
                        raise OSError(0, "The disk is full")
            self._last_problem = ""
        except OSError as error:
            self._warn(str(error.strerror))
        finally:
            self._done += _size(prompt, replies)

    def _warn(self, problem: str) -> None:
        if problem != self._last_problem:
            log.warning("warning: %s is missing some requests: %s.", self.path, problem)
        self._last_problem = problem
