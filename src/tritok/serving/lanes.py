"""Where `preprocessing` does work that may be slow, so that it holds up no short request."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tritok.errors import RequestError
from tritok.fields import Row
from tritok.preprocessing.guides import check_schema
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request
from tritok.preprocessing.size import size_of
from tritok.prompt import Prompt
from tritok.serving import cost
from tritok.workers import Workers

_URL = re.compile(rb'"\s*https?:', re.IGNORECASE)


@dataclass(frozen=True)
class Lane:
    threads: ThreadPoolExecutor
    # Whether each thread only waits for a worker process.
    uses_workers: bool = False


class Lanes:
    """Make it before any thread starts."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        # Otherwise each worker would import the library for schemas.
        check_schema("", {})
        self._workers = Workers(self._make_prompts)
        # Few, so that the memory of large requests does not add up.
        self.large = Lane(ThreadPoolExecutor(2, "large-lane"), uses_workers=True)
        self._guides = Lane(ThreadPoolExecutor(4, "guide-lane"), uses_workers=True)
        self._media = Lane(ThreadPoolExecutor(2, "media-lane"))
        # These mostly wait, for a URL or in a plugin. Whatever the lane, one media item is decoded at a time.
        self._waiting = Lane(ThreadPoolExecutor(32, "waiting-lane"))

    def choose(self, rows: Sequence[Row]) -> Lane | None:
        """None for a request that is likely to be quick."""
        preprocessor, size = self._preprocessor, size_of(rows)
        if cost.has_media(rows, size, preprocessor):
            may_fetch = bool(preprocessor.settings.allowed_media_hosts)
            if may_fetch and any(_URL.search(row.get("messages", b"")) for row in rows):
                return self._waiting
            return self._media
        if cost.is_large(size, preprocessor):
            return self.large
        if cost.has_guide(rows, preprocessor):
            return self._guides
        if cost.runs_plugins(preprocessor):
            return self._waiting
        return None

    def prepare(self, lane: Lane, rows: Sequence[Row], is_abandoned: Callable[[], bool]) -> list[Prompt]:
        """Call it on one of the lane's threads."""
        preprocessor = self._preprocessor
        if not lane.uses_workers:
            return preprocessor.prepare(rows)
        requests: list[Request] = []
        if cost.runs_plugins(preprocessor):
            # A plugin may keep state, so it runs in this process, and so do the images that it may add.
            requests, rows = preprocessor.validator.validate(rows), []
            if preprocessor.encoder.media:
                return preprocessor.checked(preprocessor.make_prompts(requests))
        seconds = preprocessor.settings.max_prepare_seconds
        try:
            prompts = self._workers.run((rows, requests), seconds, is_abandoned)
        except TimeoutError:
            raise RequestError(
                f"The request took over {seconds:g} s to prepare. Send a shorter prompt or a simpler guide, or raise "
                "--max-prepare-seconds.",
                "limit",
            ) from None
        return preprocessor.checked(prompts)

    def close(self) -> None:
        for lane in (self.large, self._guides, self._media, self._waiting):
            lane.threads.shutdown()
        self._workers.close()

    def _make_prompts(self, rows: Sequence[Row], requests: Sequence[Request]) -> list[Prompt]:
        """Runs in a worker."""
        return self._preprocessor.make_prompts(requests or self._preprocessor.validator.validate(rows))
