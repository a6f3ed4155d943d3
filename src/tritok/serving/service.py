"""The steps of one request: admit, prepare, generate, read. `ensemble` and the gateway both run them."""

from __future__ import annotations

import asyncio
import copy
import logging
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tritok.contract.fields import Row
from tritok.contract.messages import Notices, Prepare
from tritok.contract.prompt import Prompt
from tritok.contract.tensors import FIELD_NAMES, PACKED_PROMPTS
from tritok.errors import EngineError
from tritok.postprocessing.reader import Delta, Postprocessor, Reader
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.validate import check_row_count
from tritok.serving import origin, tensors
from tritok.serving.capture import Capture, RawReply
from tritok.serving.engine_client.engine import EngineClient, Generation
from tritok.serving.engine_client.triton import TritonClient, infer_request, raw_outputs
from tritok.serving.events import Emit, Event, merge
from tritok.serving.metrics import Metrics
from tritok.serving.offload.pool import POOL
from tritok.serving.offload.preparer import Preparer
from tritok.serving.sharing import Admission
from tritok.serving.tensors import Array
from tritok.settings import Settings
from tritok.support.memory import trim_heap

log = logging.getLogger(__name__)

# Beyond the time for fetching media. It ends only a call whose answer was lost, so a long queue must fit in it.
PREPARE_SECONDS = 300.0
# A socket of such a name has no file, and ends with its process.
_TICKET_PREFIX = "\0tritok-ticket-"


class Service:
    """Use it on one event loop."""

    def __init__(
        self,
        settings: Settings,
        engine: EngineClient,
        admission: Admission,
        postprocessor: Postprocessor,
        preprocessor: Preprocessor | None,
        notices: Notices,
        capture_path: str = "",
    ) -> None:
        """Without a `preprocessor`, every request goes to the model `preprocessing`."""
        self.metrics = Metrics()
        self.admission = admission
        self.engine = engine
        self._settings, self._notices = settings, notices
        self._postprocessor = postprocessor
        self.capture = Capture(capture_path, postprocessor.vocabulary) if capture_path else None
        self._preparer = None
        # Plugins that edit requests run in `preprocessing`: there they see every request, and hold up no stream.
        if preprocessor and not preprocessor.validator.editors:
            self._preparer = Preparer(preprocessor, notices)
            # The few requests that need it go to a worker.
            preprocessor.tokenizer.drop_reference()
            trim_heap()

    async def serve(
        self, rows: Sequence[Row], emit: Emit, passed: Mapping[str, Array] | None = None, announce: bool = False
    ) -> list[Event]:
        """Answers one request, which has a row of fields for each prompt, and `passed` tensors for the engine.

        A stream's events go to `emit` as they come, but for the very last, which is returned. Otherwise one whole
        event is returned for each sequence, in order. However this ends, cancellation included, the engine is stopped.
        With `announce`, a stream starts with an empty event for each prompt, once all are accepted.
        """
        arrived = time.monotonic()
        with self.metrics.counting_errors():
            check_row_count(rows, self._settings)
            with self.admission.holding(len(rows)):
                prompts = await self.prepare(rows)
                self.metrics.prepared(prompts, time.monotonic() - arrived)
                # Each prompt is its own request to the engine, so it gets the reply that it would get alone.
                generations, own_tensors = [], []
                for row, prompt in enumerate(prompts):
                    own_tensors.append({name: array[row : row + 1] for name, array in (passed or {}).items()})
                    generations.append(await self.engine.generation(prompt, own_tensors[row]))
                if announce and prompts[0].stream:
                    for row, prompt in enumerate(prompts):
                        emit(Event(Delta(), row, 0, prompt.sequences, input_tokens=prompt.reply.num_input_tokens))
                delivery = _Delivery(prompts, emit, self.metrics, arrived)
                await run_all(
                    lambda row: self._answer(row, generations[row], own_tensors[row], delivery.add), len(generations)
                )
                return delivery.closing_events()

    def uncounted(self) -> Service:
        """The same service, with metrics that nobody publishes, and no capture."""
        twin = copy.copy(self)
        twin.metrics, twin.capture = Metrics(), None
        return twin

    def forget_checkpoint(self) -> None:
        """Frees the tokenizer. A request that still comes goes to the model `preprocessing`."""
        self._preparer = None

    def fail_on_fault(self) -> None:
        """Fails every running request once `serve` has posted a fault. Call it several times a second."""
        if self.admission.own and (fault := self._notices.fault()):
            self.engine.client.fail_all(fault)

    async def prepare(self, rows: Sequence[Row]) -> list[Prompt]:
        """Makes a request's prompts: here while that is quick, and otherwise in a worker."""
        if self._preparer is None:
            return await call_preprocessing(self.engine.client, rows, self._settings, self.engine.names.preprocessing)
        if prompts := self._preparer.prepare_if_quick(rows):
            return prompts
        with self.metrics.counting_as_slow():
            return await POOL.in_thread(partial(self._preparer.prepare, rows))

    async def _answer(self, row: int, generation: Generation, passed: Mapping[str, Array], deliver: Emit) -> None:
        """Reads one prompt's replies. Each whose reasoning reaches its budget goes on in a request of its own."""
        prompt = generation.prompt
        replies = [_Reply(prompt, row, n, self._postprocessor.reader(prompt.reply)) for n in range(prompt.sequences)]
        try:
            await self._read(generation, replies, deliver)
            if paused := [reply for reply in replies if reply.reader.is_at_budget]:
                await run_all(lambda number: self._resume(paused[number], passed, deliver), len(paused))
        finally:
            if self.capture:
                first = row * prompt.sequences
                raw = [RawReply(first + reply.sequence, reply.reader.ids, reply.finish_reason) for reply in replies]
                self.capture.add(origin.current.get().request_id, prompt.ids, raw)

    async def _resume(self, reply: _Reply, passed: Mapping[str, Array], deliver: Emit) -> None:
        while reply.reader.is_at_budget:
            generation = await self.engine.generation(reply.prompt.continued(reply.reader.ids, reply.sequence), passed)
            reply.reader.resume()
            await self._read(generation, [reply], deliver)

    async def _read(self, generation: Generation, replies: Sequence[_Reply], deliver: Emit) -> None:
        """Feeds each of the engine's sequences to its reader, until all have ended or reached their budget."""
        running = dict(enumerate(replies))
        is_first_request = generation.prompt is replies[0].prompt
        self.metrics.engine_call("opened")
        try:
            while running:
                step = await generation.next_step()
                extras = step.extras
                for sequence, reply in list(running.items()):
                    if sequence not in step.ids and not step.last:
                        continue
                    reader = reply.reader
                    if step.prompt_scores and sequence in step.ids:
                        reader.score_prompt(generation.prompt.ids.tolist(), step.prompt_scores)
                    delta = reader.feed(step.ids.get(sequence, ()), step.scores)
                    if reader.ended or step.last:
                        del running[sequence]
                        if not reader.is_at_budget:
                            delta = delta.followed_by(reader.finish(cut=sequence in step.cut_short))
                            reply.finish_reason = delta.finish_reason
                    if is_first_request:
                        reply.cached_tokens = generation.cached_tokens
                    event = reply.event(delta)
                    if sequence in step.ids:
                        # They cover all beams, so they go with the first.
                        event.extras, extras = extras, {}
                    if not event.is_empty:
                        deliver(event)
        finally:
            self.metrics.engine_call("closed")
            generation.close(is_ending=not running)


@dataclass(slots=True)
class _Reply:
    """One sequence of one prompt, over however many requests to the engine it takes."""

    prompt: Prompt
    row: int
    sequence: int
    reader: Reader
    cached_tokens: int | None = None
    reasoning_tokens: int = 0
    finish_reason: str = ""

    def event(self, delta: Delta) -> Event:
        plan, reader = self.prompt.reply, self.reader
        if delta.reasoning or delta.finish_reason:
            self.reasoning_tokens = reader.reasoning_count
        event = Event(delta, self.row, self.sequence, self.prompt.sequences, plan.omit)
        event.input_tokens, event.cached_tokens = plan.num_input_tokens, self.cached_tokens
        event.output_tokens, event.reasoning_tokens = reader.count, self.reasoning_tokens
        return event


class _Delivery:
    """Passes a stream's events on, and keeps those that close the request."""

    def __init__(self, prompts: Sequence[Prompt], emit: Emit, metrics: Metrics, arrived: float) -> None:
        self._streams = prompts[0].stream
        self._unfinished = sum(prompt.sequences for prompt in prompts)
        self._emit, self._metrics, self._arrived = emit, metrics, arrived
        self._has_answered = False
        self._kept: dict[tuple[int, int], list[Event]] = defaultdict(list)

    def add(self, event: Event) -> None:
        if event.delta.finish_reason:
            self._unfinished -= 1
            self._metrics.finished(event.delta)
        if self._streams and self._unfinished:
            self._count_first_answer()
            self._emit(event)
        else:
            self._kept[event.row, event.sequence].append(event)

    def closing_events(self) -> list[Event]:
        self._count_first_answer()
        return [merge(self._kept[key]) for key in sorted(self._kept)]

    def _count_first_answer(self) -> None:
        if not self._has_answered:
            self._has_answered = True
            self._metrics.first_text(time.monotonic() - self._arrived)


async def call_preprocessing(client: TritonClient, rows: Sequence[Row], settings: Settings, model: str) -> list[Prompt]:
    """Has the model `preprocessing` prepare a request. Cancelling this ends that work."""
    # Triton takes no request without inputs.
    arrays = tensors.arrays_of(rows) or tensors.arrays_of([{"stream": False}])
    request = infer_request(model, {FIELD_NAMES[name]: array for name, array in arrays.items()}, [PACKED_PROMPTS.name])
    request.id = origin.current.get().request_id
    seconds = PREPARE_SECONDS + settings.max_media_items * settings.max_fetch_seconds
    ticket = secrets.token_hex(8)
    # Triton cannot cancel this call safely, and a second call might reach another instance of the model.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as still_wanted:
        still_wanted.bind(_TICKET_PREFIX + ticket)
        response = await client.infer(
            request, Prepare(ticket, tensors.carried_in(rows), origin.api_key_name()), seconds
        )
    packed = raw_outputs(response).get(PACKED_PROMPTS.name)
    if packed is None:
        raise EngineError(f"The model {model} is not tritok's. Write the repository again with `tritok init`.")
    return tensors.unpack_prompts(packed)


def is_held(ticket: str) -> bool:
    """Whether a caller of `call_preprocessing` on this machine still waits for this ticket's answer."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial:
        return trial.connect_ex(_TICKET_PREFIX + ticket) == 0


async def run_all(run: Callable[[int], Coroutine[Any, Any, None]], count: int) -> None:
    """Calls `run` for each prompt's number, all at once. The first that fails ends the others."""
    if count == 1:
        await run(0)
        return
    tasks = [asyncio.create_task(run(number)) for number in range(count)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def repeat(seconds: float, action: Callable[[], None]) -> None:
    """Runs a periodic task for as long as its loop runs. A failure is logged unless it repeats the one before."""
    last_failure = ""
    while True:
        await asyncio.sleep(seconds)
        try:
            action()
            last_failure = ""
        except Exception as error:
            if repr(error) != last_failure:
                log.exception("A periodic task failed, and will be tried again.")
            last_failure = repr(error)
