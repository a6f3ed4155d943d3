"""Prepares a server's requests: on the calling thread while that is quick, and otherwise in the worker pool."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tritok.checkpoint.model import Checkpoint
from tritok.contract.fields import Row
from tritok.contract.messages import Notices
from tritok.contract.prompt import Prompt
from tritok.errors import EngineError, RequestError, TritokError
from tritok.preprocessing.media.expand import Media
from tritok.preprocessing.media.parts import mentions_media
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request
from tritok.serving.offload.guide_check import GuideChecker
from tritok.serving.offload.pool import POOL, IsAbandoned, WorkerDiedError
from tritok.settings import Settings
from tritok.support.work_budget import SlowWorkError, before_slow_work, quick_work_only

log = logging.getLogger(__name__)

_MEDIA_TRIAL_SECONDS = 600.0


@dataclass(frozen=True)
class _Source:
    """What the workers need to load the host's `Preprocessor` again. They load no plugin."""

    settings: Settings
    repository: Path | None
    folder: Path
    filters_replies: bool
    fingerprint: str


class Preparer:
    """Call `prepare_if_quick`, and if that gives None, call `prepare` on another thread."""

    def __init__(self, preprocessor: Preprocessor, notices: Notices) -> None:
        self._preprocessor, self._notices = preprocessor, notices
        settings, folder = preprocessor.settings, preprocessor.checkpoint.folder.path
        self._guides = GuideChecker(preprocessor.checkpoint, settings)
        filters_replies = preprocessor.validator.filters_replies
        source = _Source(settings, preprocessor.repository, folder, filters_replies, preprocessor.fingerprint)
        self._load_text, self._load_media = partial(_load_text, source), partial(_load_media, source)

    def prepare_if_quick(self, rows: Sequence[Row]) -> list[Prompt] | None:
        """Returns the request's prompts, or None as soon as one of the steps says that it is slow."""
        try:
            with quick_work_only():
                if self._preprocessor.validator.editors:
                    # A plugin may wait for anything, such as a moderation service.
                    before_slow_work()
                prompts = self._preprocessor.prepare(rows, self._notices.window())
                for prompt in prompts:
                    self._guides.check(prompt)
        except SlowWorkError:
            return None
        return prompts

    def prepare(self, rows: Sequence[Row], is_abandoned: IsAbandoned) -> list[Prompt]:
        """Returns the request's prompts, under a time limit."""
        preprocessor, window = self._preprocessor, self._notices.window()
        if preprocessor.validator.editors:
            # A plugin may keep state, so it runs in this process.
            requests = preprocessor.validator.validate(rows)
            try:
                with quick_work_only():
                    prompts = preprocessor.make_prompts(requests, window)
            except SlowWorkError:
                edited = [{"messages": request.messages} for request in requests if request.messages]
                prompts = self._in_worker(requests, edited, window, is_abandoned)
        else:
            prompts = self._in_worker([], rows, window, is_abandoned)
        for prompt in prompts:
            self._guides.check(prompt, is_abandoned)
        return prompts

    def _in_worker(
        self, requests: Sequence[Request], rows: Sequence[Row], window: int, is_abandoned: IsAbandoned
    ) -> list[Prompt]:
        """Prepares the `requests` that plugins have edited, or else the `rows`."""
        settings = self._preprocessor.settings
        loader, seconds = self._load_text, settings.max_prepare_seconds
        if self._preprocessor.encoder.media and mentions_media(rows):
            loader = self._load_media
            if settings.allowed_media_hosts:
                seconds += settings.max_media_items * settings.max_fetch_seconds
        try:
            if requests:
                return POOL.run(loader, Preprocessor.make_prompts, (requests, window), seconds, is_abandoned)
            return POOL.run(loader, Preprocessor.prepare, (rows, window), seconds, is_abandoned)
        except TimeoutError:
            raise RequestError(
                f"The request took over {seconds:g} s to prepare. Send a shorter prompt, less media or a simpler "
                "guide, or raise --max-prepare-seconds.",
                "limit",
            ) from None


@cache
def _load_text(source: _Source) -> Preprocessor:
    try:
        preprocessor = Preprocessor(source.settings, (), source.repository, source.folder)
        is_same = preprocessor.fingerprint == source.fingerprint
    except TritokError:
        is_same = False
    if not is_same:
        raise EngineError("The checkpoint's files have changed or gone since the server loaded them. Restart it.")
    preprocessor.validator.filters_replies = source.filters_replies
    return preprocessor


def _load_media(source: _Source) -> Preprocessor:
    """The media processor brings transformers and torch into memory, so text alone never loads it."""
    preprocessor = _load_text(source)
    if preprocessor.encoder.media and source.settings.backend_row.takes_media:
        preprocessor.encoder.media.refusal()
    return preprocessor


def warn_if_media_is_refused(checkpoint: Checkpoint, settings: Settings) -> None:
    """Tries a checkpoint's media processor before a server starts, in a worker that then ends."""
    if not checkpoint.modality or not settings.backend_row.takes_media:
        return
    log.info("Checking the media processor.")
    try:
        refusal = POOL.run(partial(Checkpoint.load, settings), _media_refusal, (settings,), _MEDIA_TRIAL_SECONDS)
    except (RuntimeError, TimeoutError, WorkerDiedError) as error:
        refusal = " ".join(["Loading the media processor failed.", *str(error).splitlines()[-1:]])
    finally:
        POOL.stop()
    if refusal:
        log.warning("warning: %s", refusal)


def _media_refusal(checkpoint: Checkpoint, settings: Settings) -> str:
    return Media(checkpoint, settings).refusal()
