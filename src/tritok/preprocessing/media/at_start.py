"""Says before a server starts that a checkpoint's media will be refused."""

from __future__ import annotations

import json
import logging
import subprocess
import sys

from tritok.checkpoint.model import Checkpoint
from tritok.errors import one_line
from tritok.preprocessing.media.expand import Media
from tritok.settings import Settings

log = logging.getLogger(__name__)

# It takes this process's import path, so that no module is found in the working folder.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import print_refusal; print_refusal()"


def warn_if_media_is_refused(checkpoint: Checkpoint, settings: Settings) -> None:
    """The processor brings transformers and torch into memory, so it is tried in a process that then ends."""
    if not checkpoint.modality or not settings.backend_row.takes_media:
        return
    log.info("Checking the media processor.")
    parameters = json.dumps(settings.to_parameters())
    trial = subprocess.run(
        [sys.executable, "-c", _PROGRAM, *sys.path], input=parameters, capture_output=True, text=True, errors="replace"
    )
    if trial.returncode:
        last_words = one_line(trial.stderr.strip().rpartition("\n")[2], 300)
        log.warning("warning: Loading the media processor failed with status %d. %s", trial.returncode, last_words)
    # A checkpoint's own code may print too.
    elif refusal := json.loads(trial.stdout.splitlines()[-1]):
        log.warning("warning: %s", refusal)


def print_refusal() -> None:
    """Reads a model's parameters from standard input."""
    settings = Settings.from_parameters(json.load(sys.stdin))
    refusal = Media(Checkpoint.load(settings), settings).refusal()
    print("\n" + json.dumps(refusal))
