"""The gateway's two transports: it runs `serving` itself, or it goes through Triton's `ensemble`."""

from __future__ import annotations

import asyncio
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tritok.contract.fields import Row
from tritok.contract.messages import AskLoad, EngineLoad, EventDetails, Generate, Identity, Notices, ReportMetrics
from tritok.contract.prompt import Prompt
from tritok.contract.tensors import LOGPROBS, REPLY_NAMES
from tritok.errors import EngineError, NotReadyError, TritokError, one_line
from tritok.postprocessing.call_stream import parts_of
from tritok.postprocessing.reader import Delta
from tritok.processor import Processor
from tritok.repository.read import ModelSet
from tritok.serving import origin
from tritok.serving.engine_client.engine import EngineClient
from tritok.serving.engine_client.triton import CONTROL_SECONDS, ModelInfo, TritonClient, infer_request, outputs_of
from tritok.serving.events import Emit, Event
from tritok.serving.metrics import FLUSH_SECONDS, Metrics
from tritok.serving.offload.pool import POOL
from tritok.serving.service import Service, call_preprocessing, repeat
from tritok.serving.sharing import Admission, SharedFolder, fingerprint, identify
from tritok.serving.tensors import Array, arrays_of, carried_in
from tritok.settings import Settings
from tritok.support.memory import settle_after_loading

_OF_A_SEQUENCE = frozenset((*REPLY_NAMES, LOGPROBS.name))
# Each report costs Triton a round trip for every series in it.
_REPORT_SECONDS = 0.5


class Transport(ABC):
    """How the gateway reaches one set of models. It sends what it counts to Triton, which publishes it."""

    def __init__(self, client: TritonClient, names: ModelSet, metrics: Metrics) -> None:
        self.metrics = metrics
        self.is_closed = False
        self._client, self._names = client, names
        self._periodic_tasks = [asyncio.create_task(self._keep_reporting())]

    @abstractmethod
    async def generate(self, row: Row, emit: Emit) -> None:
        """Answers one prompt. Cancelling this stops the engine, where Triton allows that."""

    @abstractmethod
    async def prepare(self, row: Row) -> Prompt: ...

    def is_current(self) -> bool:
        """False once the transport must be chosen again."""
        return not self.is_closed

    async def engine_load(self) -> EngineLoad | None:
        """None where Triton does not tell it."""
        try:
            outputs = await self._ask_postprocessing(AskLoad())
        except TritokError:
            return None
        return EngineLoad(**json.loads(outputs[REPLY_NAMES["text_output"]].item()))

    async def close(self) -> None:
        """Requests that are running go on to their end."""
        self.is_closed = True
        for task in self._periodic_tasks:
            task.cancel()
        await self._report_metrics()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report_metrics()

    async def _report_metrics(self) -> None:
        amounts = self.metrics.take()
        if not amounts:
            return
        question = ReportMetrics([(*series, amount) for series, amount in amounts.items()])
        try:
            await self._ask_postprocessing(question)
        except NotReadyError:
            self.metrics.add(amounts)
        except TritokError:
            # It may have arrived, and must not count twice.
            pass

    async def _ask_postprocessing(self, question: AskLoad | ReportMetrics) -> Mapping[str, Array]:
        """Both forms of repository have that model, and it has little else to do."""
        request = infer_request(self._names.postprocessing, {"TOKENS_BATCH": np.zeros((1, 1, 1), np.int32)})
        return outputs_of(await self._client.infer(request, question, CONTROL_SECONDS))


class _CannotJoinError(Exception):
    """Says why the gateway cannot answer exactly as `ensemble` would."""


async def choose_transport(client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> tuple[Transport, str]:
    """Returns the transport, and why it is not the direct one. Raises `NotReadyError`."""
    try:
        return await _join_ensemble(client, names, ensemble), ""
    except _CannotJoinError as reason:
        return ThroughEnsemble(client, names, ensemble), str(reason)


async def _join_ensemble(client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> Direct:
    if not ensemble.decoupled:
        raise _CannotJoinError("the repository was written with --no-streaming")
    identity = await identify(client, names.ensemble, decoupled=True)
    if identity is None:
        raise _CannotJoinError("ensemble has been edited, or is of another release of tritok")
    if not identity.folder:
        raise _CannotJoinError("ensemble has no temporary folder to share")
    try:
        shared = SharedFolder(Path(identity.folder))
    except (OSError, TypeError, ValueError):
        raise _CannotJoinError("Triton runs on another machine, in another container or as another user") from None
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shared.close)
        processor = await asyncio.to_thread(_load_processor, shared)
        on_failure.pop_all()
    return Direct(client, names, identity, shared, processor)


def _load_processor(shared: SharedFolder) -> Processor:
    state = shared.state
    if state.edited:
        raise _CannotJoinError(f"the repository has edits in {' and '.join(state.edited)}")
    try:
        processor = Processor(Settings.from_parameters(state.parameters), Path(state.repository))
    except (OSError, TritokError) as error:
        raise _CannotJoinError(f"it cannot load what they loaded: {one_line(str(error), 300).rstrip('.')}") from None
    if fingerprint(processor.preprocessor, processor.plugins) != state.fingerprint:
        raise _CannotJoinError("the checkpoint, a plugin or tritok here is not the one that they loaded")
    settle_after_loading()
    return processor


class Direct(Transport):
    """Runs the same `Service` as `ensemble`, so each token crosses Triton only once."""

    def __init__(
        self, client: TritonClient, names: ModelSet, identity: Identity, shared: SharedFolder, processor: Processor
    ) -> None:
        settings, state = processor.preprocessor.settings, shared.state
        self._identity, self._shared = identity, shared
        self._is_same_server = True
        # Token ids mean something only to the engine that they were made for, so they get a connection of their own.
        self._own_client = TritonClient(client.address, check_server=self._check_server)
        self._service = Service(
            settings,
            EngineClient(self._own_client, state.runs_our_engine, settings.lora, names, state.triton_pid),
            Admission(settings.max_requests, shared.in_flight),
            processor.postprocessor,
            processor.preprocessor,
            Notices(state.notices_folder),
            state.capture,
        )
        super().__init__(client, names, self._service.metrics)
        self._periodic_tasks.append(asyncio.create_task(repeat(FLUSH_SECONDS, self._service.fail_on_fault)))

    @property
    def engine(self) -> EngineClient:
        return self._service.engine

    async def generate(self, row: Row, emit: Emit) -> None:
        for event in await self._service.serve([row], emit, announce=True):
            emit(event)

    async def prepare(self, row: Row) -> Prompt:
        [prompt] = await self._service.prepare([row])
        return prompt

    def is_current(self) -> bool:
        return not self.is_closed and self._is_same_server and self._shared.maker_lives()

    async def close(self) -> None:
        self._service.admission.close()
        self._shared.close()
        self._own_client.close_when_idle()
        # This frees the vocabulary, of which the workers have a copy too.
        self._service.forget_checkpoint()
        POOL.stop()
        await super().close()

    async def _check_server(self, client: TritonClient) -> None:
        if await identify(client, self._names.ensemble, decoupled=True) != self._identity:
            self._is_same_server = False
            raise NotReadyError(f"Another server than before answers at {client.address}.")


class ThroughEnsemble(Transport):
    """Sends text, and so needs nothing on this machine."""

    def __init__(self, client: TritonClient, names: ModelSet, ensemble: ModelInfo) -> None:
        super().__init__(client, names, Metrics())
        self._decoupled = ensemble.decoupled

    async def generate(self, row: Row, emit: Emit) -> None:
        question = Generate(wants_details=True, carried=carried_in([row]), key_name=origin.api_key_name())
        if not self._decoupled:
            whole = {name: value for name, value in row.items() if name != "stream"}
            response = await self._client.infer(self._request(whole), question)
            for event in _events_in(outputs_of(response)):
                emit(event)
            return

        finished: dict[int, bool] = {}
        stream = await self._client.open_stream()
        try:
            stream.send(self._request(row), question)
            while stream.busy:
                for event in _events_in(outputs_of(await stream.receive())):
                    finished[event.sequence] = bool(event.delta.finish_reason)
                    emit(event)
        finally:
            self._client.close_stream(stream)
        if not finished or not all(finished.values()):
            raise EngineError("Triton ended the reply before it was finished.")

    async def prepare(self, row: Row) -> Prompt:
        [prompt] = await call_preprocessing(self._client, [row], Settings(), self._names.preprocessing)
        return prompt

    def _request(self, row: Row) -> Any:
        request = infer_request(self._names.ensemble, arrays_of([row]))
        request.id = origin.current.get().request_id
        return request


def _events_in(outputs: Mapping[str, Array]) -> Iterator[Event]:
    """Reads a response. A whole reply has a value for each sequence; an event of a stream has one, and says whose."""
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
        logprobs=json.loads(values.get(LOGPROBS.name) or "[]"),
    )
    event = Event(delta, sequence=sequence)
    calls = json.loads(values.get("tool_calls") or "[]")
    if isinstance(calls, dict):
        event.take_details(EventDetails(**calls))
    else:
        delta.tool_calls, delta.call_parts = calls, parts_of(calls)
        event.input_tokens, event.output_tokens = values.get("num_input_tokens", 0), values.get("num_output_tokens", 0)
        event.reasoning_tokens = values.get("num_reasoning_tokens", 0)
    return event
