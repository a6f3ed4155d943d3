import asyncio
from dataclasses import dataclass, field

from .._double import record


@dataclass
class CompletionOutput:
    index: int
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None


class RequestOutput:
    """The executor's thread changes `state`. `outputs` shows what has reached the event loop."""

    def __init__(self, state, streaming):
        # A result can be awaited only in the event loop that was running when it was made.
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue()
        self._state, self._streaming = state, streaming
        self.outputs = []

    def deliver(self, outputs_or_error, is_last):
        if self._streaming or is_last:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (outputs_or_error, is_last))

    def abort(self):
        self._state.aborted = True
        record("abort")

    async def aresult(self):
        async for _ in self:
            pass
        return self

    async def __aiter__(self):
        assert asyncio.get_running_loop() is self._loop
        is_last = False
        while not is_last:
            outputs, is_last = await self._queue.get()
            if isinstance(outputs, Exception):
                raise outputs
            self.outputs = outputs
            yield self
