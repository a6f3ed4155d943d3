"""One request's whole trip: admit, prepare, generate, read. `ensemble` and the gateway are both hosts of this."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritok import contract
from tritok.checkpoint.tokenizer.fast import QUIET_SECONDS
from tritok.errors import EngineError, TritokError
from tritok.fields import Row
from tritok.memory import trim_heap
from tritok.postprocessing.reader import Delta, Postprocessor
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.size import check_row_count
from tritok.prompt import Prompt
from tritok.serving import cost, origin, tensors
from tritok.serving.admission import Admission
from tritok.serving.client import CONTROL_SECONDS, TritonClient
from tritok.serving.events import Emit, Event, merge
from tritok.serving.messages import infer_request, raw_outputs
from tritok.serving.metrics import Metrics
from tritok.serving.slot import Generation, Slot
from tritok.serving.tensors import Array
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Beyond the time for fetching media. It ends only a call whose answer was lost, so a long queue must fit in it.
PREPARE_SECONDS = 300.0


class Service:
    """Use it on one event loop."""

    def __init__(
        self,
        settings: Settings,
        slot: Slot,
        admission: Admission,
        postprocessor: Postprocessor,
        preprocessor: Preprocessor | None,
    ) -> None:
        """Without a `preprocessor`, even short requests go to the model `preprocessing`."""
        self.metrics = Metrics()
        self.admission = admission
        self._settings = settings
        self._slot = slot
        self._postprocessor = postprocessor
        self._preprocessor = preprocessor
        self._busy_at = time.monotonic()
        self._fast_encoder = None
        if preprocessor and preprocessor.tokenizer.fast_encoder:
            self._fast_encoder = preprocessor.tokenizer.fast_encoder
            self._fast_encoder.restarts_by_itself = False
            # The few requests that need it go to the model `preprocessing`.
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
        arrived = self._busy_at = time.monotonic()
        with self.metrics.counting_errors():
            check_row_count(rows, self._settings)
            with self.admission.holding(len(rows)):
                prompts = await self._prepare(rows)
                # Each prompt is its own request to the engine, so it gets the reply that it would get alone.
                generations = []
                for row, prompt in enumerate(prompts):
                    own = {name: array[row : row + 1] for name, array in (passed or {}).items()}
                    generations.append(await self._slot.generation(prompt, own))
                if announce and prompts[0].stream:
                    for row, prompt in enumerate(prompts):
                        emit(Event(Delta(), row, 0, prompt.sequences, input_tokens=prompt.reply.num_input_tokens))
                delivery = _Delivery(prompts, emit, self.metrics, arrived)
                await _run_all([self._read(row, one, delivery.add) for row, one in enumerate(generations)])
                return delivery.closing_events()

    def uncounted(self) -> Service:
        """The same service, with metrics that nobody publishes."""
        twin = copy.copy(self)
        twin.metrics = Metrics()
        return twin

    def do_chores(self, fault_file: str = "") -> None:
        """The host calls this several times a second. For `fault_file`, see `quirks.LETS_REQUESTS_HANG`."""
        if self.admission.own:
            self._busy_at = time.monotonic()
            if fault_file and Path(fault_file).exists():
                self._slot.client.fail_all(Path(fault_file).read_text())
        elif self._fast_encoder and time.monotonic() - self._busy_at >= QUIET_SECONDS:
            self._fast_encoder.restart_if_full()

    async def _prepare(self, rows: Sequence[Row]) -> list[Prompt]:
        """Short work is done here. Any other would hold up the streams, so it goes to another process."""
        started = time.monotonic()
        prompts = None
        if self._preprocessor and cost.fits_between_tokens(rows, self._preprocessor):
            prompts = cost.prepare_if_quick(rows, self._preprocessor)
        if prompts is None:
            prompts = await call_preprocessing(self._slot.client, rows, self._settings, self._slot.names.preprocessing)
        self.metrics.prepared(prompts, time.monotonic() - started)
        return prompts

    async def _read(self, row: int, generation: Generation, deliver: Emit) -> None:
        """Feeds the engine's ids to a reader for each sequence, until all have ended."""
        plan, sequences = generation.prompt.reply, generation.prompt.sequences
        readers = {sequence: self._postprocessor.reader(plan) for sequence in range(sequences)}
        self.metrics.engine_call("opened")
        try:
            while readers:
                step = await generation.next_step()
                extras = step.extras
                for sequence, reader in list(readers.items()):
                    if sequence not in step.ids and not step.last:
                        continue
                    if step.prompt_scores and sequence in step.ids:
                        reader.score_prompt(generation.prompt.ids.tolist(), step.prompt_scores)
                    delta = reader.feed(step.ids.get(sequence, ()), step.scores)
                    if reader.ended or step.last:
                        delta = delta.followed_by(readers.pop(sequence).finish(cut=sequence in step.cut_short))
                    event = Event(delta, row, sequence, sequences, plan.omit)
                    event.input_tokens, event.output_tokens = plan.num_input_tokens, reader.count
                    event.cached_tokens = generation.cached_tokens
                    if sequence in step.ids:
                        # They cover all beams, so they go with the first.
                        event.extras, extras = extras, {}
                    if not event.is_empty:
                        deliver(event)
        finally:
            self.metrics.engine_call("closed")
            generation.close(is_ending=not readers)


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
    """Has the model `preprocessing` prepare a request. If this is cancelled, it ends when that work has."""
    inputs = {contract.FIELD_NAMES[name]: array for name, array in tensors.arrays_of(rows).items()}
    request = infer_request(model, inputs or _no_fields(), [contract.PACKED_PROMPTS.name])
    request.id = origin.current.get().request_id
    ticket = request.parameters[contract.TICKET].string_param = secrets.token_hex(8)
    seconds = PREPARE_SECONDS + settings.max_media_items * settings.max_fetch_seconds
    call = asyncio.create_task(client.infer(request, seconds))
    try:
        response = await asyncio.shield(call)
    except asyncio.CancelledError:
        await asyncio.gather(call, tell_preprocessing(client, model, contract.DROP, ticket), return_exceptions=True)
        raise
    packed = raw_outputs(response).get(contract.PACKED_PROMPTS.name)
    if packed is None:
        raise EngineError(f"The model {model} is not tritok's. Write the repository again with `tritok init`.")
    return tensors.unpack_prompts(packed)


async def tell_preprocessing(client: TritonClient, model: str, parameter: str, value: str) -> None:
    request = infer_request(model, _no_fields(), [contract.PACKED_PROMPTS.name])
    request.parameters[parameter].string_param = value
    with contextlib.suppress(TritokError):
        await client.infer(request, CONTROL_SECONDS)


def _no_fields() -> dict[str, Array]:
    """Triton takes no request without inputs."""
    return {contract.FIELD_NAMES["stream"]: tensors.arrays_of([{"stream": False}])["stream"]}


async def _run_all(coroutines: Sequence[Coroutine[Any, Any, None]]) -> None:
    """The first that fails ends the others."""
    if len(coroutines) == 1:
        await coroutines[0]
        return
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def repeat(seconds: float, action: Callable[[], None]) -> None:
    """A host's chores, for as long as its loop runs. One that fails is logged, and tried again the next time."""
    has_failed = False
    while True:
        await asyncio.sleep(seconds)
        try:
            action()
        except Exception:
            if not has_failed:
                log.exception("A background task failed, and will be tried again.")
            has_failed = True
