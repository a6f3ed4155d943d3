"""The base of the two backends on TensorRT-LLM's Python: an event loop with a task for each running sequence."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from tritok.engines.job import Load, Sink
from tritok.engines.llmapi.request import Sequence
from tritok.errors import RequestError

_POLL_SECONDS = 0.05

Work = Coroutine[Any, Any, None]


class AsyncRunner:
    def __init__(self) -> None:
        self.after_step: Callable[[], None] = lambda: None
        self._is_in_step = False
        self._steps = 0
        # TensorRT-LLM's latest statistics of an iteration.
        self._record: Mapping[str, Any] = {}
        self._running: dict[asyncio.Task[None], Sink] = {}
        self._periodic_tasks: list[asyncio.Task[None]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sequences", daemon=True)
        self._thread.start()
        self._repeat(self._watch())

    def load(self) -> Load:
        """Any thread may call it."""
        open_requests, record = len(self._running), self._record
        # An idle engine writes no record, so its last one is out of date.
        if not open_requests:
            return Load(steps=self._steps)
        active = record.get("numActiveRequests", open_requests) or 0
        # An active request is not scheduled while the KV cache has no room for it.
        running = (record.get("inflightBatchingStats") or {}).get("numScheduledRequests", active)
        waiting = (record.get("numQueuedRequests") or 0) + max(active - running, 0)
        cache = record.get("kvCacheStats") or {}
        cache_use = (cache.get("usedNumBlocks") or 0) / (cache.get("maxNumBlocks") or 1)
        return Load(self._steps, open_requests, running, waiting, cache_use)

    def _repeat(self, work: Work) -> None:
        """Runs a task until the backend closes. Any thread may call it."""
        self._loop.call_soon_threadsafe(lambda: self._periodic_tasks.append(self._loop.create_task(work)))

    def _start_sequence(self, work: Work, sequence: Sequence, on_end: Callable[[], None] = lambda: None) -> None:
        """Call it on the loop. However the work ends, even before it began, the sequence gets its end or an error."""

        def finish(task: asyncio.Task[None]) -> None:
            del self._running[task]
            on_end()
            try:
                if not task.cancelled():
                    task.result()
                sequence.send(last=True)
            except Exception as error:
                sequence.sink.fail(_as_refusal(error))

        task = self._loop.create_task(work)
        self._running[task] = sequence.sink
        task.add_done_callback(finish)

    def _note_record(self, record: Mapping[str, Any]) -> None:
        self._record = record
        self._steps += 1

    def _note_progress(self) -> None:
        """The results of one step wake together, so the step is over on the loop's next turn."""
        self._steps += 1
        if not self._is_in_step:
            self._is_in_step = True
            self._loop.call_soon(self._end_step)

    def _end_step(self) -> None:
        self._is_in_step = False
        self.after_step()

    async def _watch(self) -> None:
        """A request that waits in a queue, or does not stream, has no step at which to notice a cancellation."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for task, sink in list(self._running.items()):
                if sink.cancelled():
                    task.cancel()

    def _end_tasks(self) -> None:
        async def end() -> None:
            tasks = [*self._periodic_tasks, *self._running]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


def _as_refusal(error: Exception) -> Exception:
    """A guide that LLM cannot compile is the request's fault. It is found only once the request runs."""
    if "Guided decoding error" in str(error):
        return RequestError(f"TensorRT-LLM refused the guide: {error}", fields=["guided_decoding_guide"])
    return error
