"""The gateway's two ways to a reply: it hosts `serving` itself, or it goes through Triton's `ensemble`."""

from __future__ import annotations

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from tritok import contract
from tritok.errors import EngineError, TritokError, one_line
from tritok.fields import Row
from tritok.memory import settle_after_loading
from tritok.model_sets import ModelSet
from tritok.postprocessing.call_stream import parts_of
from tritok.postprocessing.reader import Delta
from tritok.processor import Processor
from tritok.serving import origin
from tritok.serving.admission import Admission
from tritok.serving.client import ModelInfo, TritonClient
from tritok.serving.events import Emit, Event
from tritok.serving.messages import infer_request, outputs_of
from tritok.serving.metrics import FLUSH_SECONDS
from tritok.serving.service import Service, repeat, tell_preprocessing
from tritok.serving.sharing import SharedFolder, fingerprint, identify
from tritok.serving.slot import Slot
from tritok.serving.tensors import Array, arrays_of
from tritok.settings import Settings

log = logging.getLogger(__name__)

_OF_A_SEQUENCE = frozenset((*contract.REPLY_NAMES, contract.LOGPROBS.name))


class Way(Protocol):
    async def generate(self, row: Row, emit: Emit) -> None:
        """Answers one prompt. Cancelling this stops the engine, where Triton allows that."""

    def count_refusal(self, cause: str) -> None:
        """For a request that the gateway itself has refused."""

    def is_current(self) -> bool:
        """False once the way must be chosen again."""

    def close(self) -> None: ...


class _ObstacleError(Exception):
    """Why the gateway cannot answer exactly as `ensemble` would."""


async def choose_way(client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> tuple[Way, str]:
    """The way, and why it is not the direct one. Raises `NotReadyError`."""
    try:
        return await _join_ensemble(client, names, ensemble), ""
    except _ObstacleError as obstacle:
        return ThroughEnsemble(client, names, ensemble), str(obstacle)


async def _join_ensemble(client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> Direct:
    if not ensemble.decoupled:
        raise _ObstacleError("the repository was written with --no-streaming")
    identity = await identify(client, names.ensemble, decoupled=True)
    if identity is None:
        raise _ObstacleError("ensemble has been edited, or is of another release of tritok")
    if not identity.folder:
        raise _ObstacleError("ensemble has no temporary folder to share")
    try:
        shared = SharedFolder(Path(identity.folder))
    except (OSError, TypeError, ValueError):
        raise _ObstacleError("Triton runs on another machine, in another container or as another user") from None
    try:
        return Direct(client, names, shared, await asyncio.to_thread(_load_processor, shared))
    except (OSError, TritokError) as error:
        shared.close()
        raise _ObstacleError(f"it cannot load what they loaded: {one_line(str(error), 300).rstrip('.')}") from None
    except _ObstacleError:
        shared.close()
        raise


def _load_processor(shared: SharedFolder) -> Processor:
    facts = shared.facts
    if facts.edited:
        raise _ObstacleError(f"the repository has edits in {' and '.join(facts.edited)}")
    processor = Processor(Settings.from_parameters(facts.parameters), Path(facts.repository))
    if fingerprint(processor) != facts.fingerprint:
        raise _ObstacleError("the checkpoint, a plugin or tritok here is not the one that they loaded")
    processor.preprocessor.engine.follow_server(facts.fault_file)
    settle_after_loading()
    return processor


class Direct:
    """Runs the same `Service` as `ensemble`, so each token crosses Triton only once."""

    def __init__(self, client: TritonClient, names: ModelSet, shared: SharedFolder, processor: Processor) -> None:
        settings = processor.preprocessor.settings
        self._shared = shared
        self._service = Service(
            settings,
            Slot(client, shared.facts.runs_our_engine, settings.lora, names),
            Admission(settings.max_requests, shared.in_flight),
            processor.postprocessor,
            processor.preprocessor,
        )
        self._chores = asyncio.create_task(repeat(FLUSH_SECONDS, self._do_chores))

    async def generate(self, row: Row, emit: Emit) -> None:
        for event in await self._service.serve([row], emit, announce=True):
            emit(event)

    def count_refusal(self, cause: str) -> None:
        self._service.metrics.count_refusals(cause, 1)

    def is_current(self) -> bool:
        return self._shared.maker_lives()

    def close(self) -> None:
        self._chores.cancel()
        self._pass_on_metrics()
        self._service.admission.close()
        self._shared.close()

    def _do_chores(self) -> None:
        self._service.do_chores(self._shared.facts.fault_file)
        self._pass_on_metrics()

    def _pass_on_metrics(self) -> None:
        amounts = self._service.metrics.take()
        if not amounts:
            return
        try:
            self._shared.leave_metrics(amounts)
        except OSError:
            # The disk may have room again later.
            self._service.metrics.add(amounts)


class ThroughEnsemble:
    """Needs nothing on this machine."""

    def __init__(self, client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> None:
        self._client = client
        self._decoupled = ensemble.decoupled
        self._names = names
        self._connection_number = client.connection_number
        self._refusals: Counter[str] = Counter()
        self._reporting: asyncio.Task[None] | None = None

    async def generate(self, row: Row, emit: Emit) -> None:
        if not self._decoupled:
            whole = {name: value for name, value in row.items() if name != "stream"}
            response = await self._client.infer(self._request(whole))
            for event in _events_in(outputs_of(response)):
                emit(event)
            return
        finished: dict[int, bool] = {}
        stream = await self._client.open_stream()
        try:
            stream.send(self._request(row))
            while stream.busy:
                for event in _events_in(outputs_of(await stream.receive())):
                    finished[event.sequence] = bool(event.delta.finish_reason)
                    emit(event)
        finally:
            self._client.close_stream(stream)
        if not finished or not all(finished.values()):
            raise EngineError("Triton ended the reply before it was finished.")

    def count_refusal(self, cause: str) -> None:
        self._refusals[cause] += 1
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._report_refusals())

    def is_current(self) -> bool:
        return self._connection_number == self._client.connection_number

    def close(self) -> None:
        """It holds nothing."""

    def _request(self, row: Row) -> Any:
        request = infer_request(self._names.ensemble, arrays_of([row]))
        request.id = origin.current.get().request_id
        if self._decoupled:
            request.parameters[contract.DETAILS].bool_param = True
        return request

    async def _report_refusals(self) -> None:
        """A true ensemble has no code that could count them, so `preprocessing` does, for both forms."""
        while self._refusals:
            counts, self._refusals = self._refusals, Counter()
            await tell_preprocessing(self._client, self._names.preprocessing, contract.REFUSALS, json.dumps(counts))
            await asyncio.sleep(FLUSH_SECONDS)


def _events_in(outputs: Mapping[str, Array]) -> Iterator[Event]:
    """A whole reply has a value for each sequence. An event of a stream has one, and says whose it is."""
    columns = {name: array.ravel().tolist() for name, array in outputs.items()}
    [first] = columns.get("sequence_index", [0])
    for number in range(len(columns.get("text_output", ()))):
        values = {name: column[number] for name, column in columns.items() if name in _OF_A_SEQUENCE}
        yield _event_of(values, first + number)


def _event_of(values: Mapping[str, Any], sequence: int) -> Event:
    delta = Delta(
        text=values["text_output"].decode(),
        reasoning=values.get("reasoning_output", b"").decode(),
        finish_reason=values.get("finish_reason", b"").decode(),
        logprobs=json.loads(values.get(contract.LOGPROBS.name) or "[]"),
    )
    event = Event(delta, sequence=sequence)
    calls = json.loads(values.get("tool_calls") or "[]")
    if isinstance(calls, dict):
        event.take_details(calls)
    else:
        delta.tool_calls, delta.call_parts = calls, parts_of(calls)
        event.input_tokens, event.output_tokens = values.get("num_input_tokens", 0), values.get("num_output_tokens", 0)
    return event
