"""Calls Triton's models over gRPC, and turns whatever goes wrong into one of tritok's errors.

Inside Triton, decoupled BLS would need no port. But it deadlocks under load, loses errors in mid-stream and cannot
cancel.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import deserialize_bytes_tensor

from tritok.contract import messages
from tritok.contract.messages import Generate, Question, from_wire
from tritok.errors import FAILURE_PREFIX, EngineError, NotReadyError, RequestError, TritokError, one_line
from tritok.serving import origin
from tritok.serving.engine_client import channel as grpc
from tritok.serving.engine_client.channel import Call, CallError, Channel
from tritok.serving.tensors import DTYPES, Array
from tritok.triton import quirks

_SERVICE = "/inference.GRPCInferenceService/"
_CONNECT_SECONDS = 5.0
# For questions that take no work. A silent connection is found out before that, and so is not used again.
CONTROL_SECONDS = 10.0
_ORDINARY = Generate()
# A Triton that shuts down waits for open streams, so none is kept idle for longer.
_IDLE_SECONDS = 2.0


@dataclass(frozen=True)
class ModelInfo:
    """What a running model's config says. It is the authority on that model's tensors."""

    # Name -> type.
    inputs: dict[str, str]
    outputs: frozenset[str]
    decoupled: bool
    parameters: dict[str, str]
    # Empty for a true ensemble.
    backend: str
    # The models that a true ensemble calls.
    steps: tuple[str, ...] = ()


def _error_of(text: str, status: int = grpc.UNKNOWN) -> TritokError:
    """An error is a refusal only where its sender says so. Any other is a failure."""
    if error := from_wire(text):
        return error
    message = one_line(quirks.bare_error(text).removeprefix(FAILURE_PREFIX), 400)
    if status in (grpc.UNAVAILABLE, grpc.NOT_FOUND) or quirks.means_not_ready(message):
        return NotReadyError(message)
    if status == grpc.INVALID_ARGUMENT and not quirks.means_mismatch(message):
        return RequestError(message)
    return EngineError(message)


async def _receive(call: Call) -> bytes:
    try:
        return await call.receive()
    except CallError as error:
        raise _error_of(str(error), error.status) from None


class Stream:
    """One gRPC stream to a decoupled model. It carries one request at a time."""

    def __init__(self, call: Call) -> None:
        self.call = call
        # A request has been sent, and its last response has not come.
        self.busy = False
        self.idle_since = 0.0
        # Triton reads the trace from a stream's headers, so a stream with one can carry no other request.
        self.is_traced = bool(origin.current.get().traceparent)

    def send(self, request: Any, question: Question = _ORDINARY) -> None:
        self.busy = True
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        request.parameters[messages.PARAMETER].string_param = messages.encode(question)
        self.call.send(request.SerializeToString())

    async def receive(self) -> Any:
        message = service_pb2.ModelStreamInferResponse.FromString(await _receive(self.call))
        if message.error_message:
            raise _error_of(message.error_message)
        self.busy = not message.infer_response.parameters["triton_final_response"].bool_param
        return message.infer_response


class TritonClient:
    """Use it on one event loop. It connects when it is first needed, and again after the connection is lost."""

    def __init__(
        self, address: str, advice: str = "", check_server: Callable[[TritonClient], Awaitable[None]] | None = None
    ) -> None:
        """`advice` ends the error for a server that cannot be reached.

        `check_server` gets a client for each new connection before anything else does, and raises to reject it.
        """
        self.address = address
        self._check_server = check_server
        self._advice = advice
        self._channels: list[Channel] = []
        self._connecting = asyncio.Lock()
        self._version: quirks.Version | None = None
        # Opening a stream costs Triton more than the request that it carries, so streams are used again.
        self._idle: list[Stream] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._cancelling: set[asyncio.Task[None]] = set()

    @property
    def connection(self) -> object:
        """Stands for the connection in use, and is None without one. While it is the same, so is the server."""
        return next((channel for channel in self._channels if channel.usable), None)

    async def infer(self, request: Any, question: Question = _ORDINARY, seconds: float | None = None) -> Any:
        """Calls a model that is not decoupled. A call that outlasts `seconds`, or its caller, is left to finish."""
        request.parameters[messages.PARAMETER].string_param = messages.encode(question)
        try:
            reply = await asyncio.wait_for(self._unary("ModelInfer", request), seconds)
        except asyncio.TimeoutError:
            raise EngineError(f"The model {request.model_name} gave no answer in {seconds:g} s.") from None
        return service_pb2.ModelInferResponse.FromString(reply)

    async def infer_decoupled(self, request: Any, question: Question, seconds: float) -> Any:
        """Calls a decoupled model for its one response."""
        stream = await self.borrow_stream()
        try:
            stream.send(request, question)
            return await asyncio.wait_for(stream.receive(), seconds)
        except asyncio.TimeoutError:
            raise NotReadyError(f"The model {request.model_name} gave no answer in {seconds:g} s.") from None
        finally:
            self.return_stream(stream)

    async def describe(self, model: str) -> ModelInfo:
        reply = await self._ask("ModelConfig", service_pb2.ModelConfigRequest(name=model))
        config = service_pb2.ModelConfigResponse.FromString(reply).config
        type_name = model_config_pb2.DataType.Name
        return ModelInfo(
            inputs={entry.name: type_name(entry.data_type).removeprefix("TYPE_") for entry in config.input},
            outputs=frozenset(entry.name for entry in config.output),
            decoupled=config.model_transaction_policy.decoupled,
            parameters={key: value.string_value for key, value in config.parameters.items()},
            backend=config.backend,
            steps=tuple(step.model_name for step in config.ensemble_scheduling.step),
        )

    async def list_models(self) -> dict[str, bool]:
        """Each model of the repository, and whether it is ready."""
        reply = await self._ask("RepositoryIndex", service_pb2.RepositoryIndexRequest())
        models: dict[str, bool] = {}
        for entry in service_pb2.RepositoryIndexResponse.FromString(reply).models:
            models[entry.name] = models.get(entry.name, False) or entry.state == "READY"
        return models

    async def check_ready(self, model: str) -> None:
        reply = await self._ask("ModelReady", service_pb2.ModelReadyRequest(name=model))
        if not service_pb2.ModelReadyResponse.FromString(reply).ready:
            raise NotReadyError(f"Triton's model {model} is not ready.")

    async def borrow_stream(self) -> Stream:
        """A stream that goes back through `return_stream`, and is never cancelled."""
        while self._idle and not origin.current.get().traceparent:
            stream = self._idle.pop()
            if not stream.call.error:
                return stream
        return Stream(await self._open("ModelStreamInfer"))

    def return_stream(self, stream: Stream) -> None:
        """A request that is still running on it is left to finish unheard."""
        if stream.busy or stream.call.error or stream.is_traced:
            stream.call.hang_up()
            return
        stream.idle_since = time.monotonic()
        self._idle.append(stream)
        if self._idle_timer is None:
            self._close_idle_streams()

    async def cancels_safely(self) -> bool:
        if self._version is None:
            reply = await self._ask("ServerMetadata", service_pb2.ServerMetadataRequest())
            self._version = quirks.parse_version(service_pb2.ServerMetadataResponse.FromString(reply).version)
        return not quirks.CRASHES_ON_CANCEL.affects(self._version)

    async def open_stream(self) -> Stream:
        """A stream for one request, which `close_stream` can cancel."""
        # `close_stream` cannot wait for the answer.
        await self.cancels_safely()
        return Stream(await self._open("ModelStreamInfer"))

    def close_stream(self, stream: Stream, is_ending: bool = False) -> None:
        """Cancels its request, if that is still running. With `is_ending`, the model is about to end it by itself."""
        if not stream.busy:
            stream.call.hang_up()
        elif quirks.CRASHES_ON_CANCEL.affects(self._version):
            task = asyncio.create_task(_cancel_in_a_pause(stream, is_ending))
            self._cancelling.add(task)
            task.add_done_callback(self._cancelling.discard)
        else:
            stream.call.cancel()

    def fail_all(self, reason: str) -> None:
        """Every call that is running raises `EngineError`. Triton is not told."""
        for channel in self._channels:
            for call in list(channel.calls.values()):
                call.end(EngineError(reason))

    def close(self) -> None:
        for stream in self._idle:
            stream.call.hang_up()
        for channel in self._channels:
            channel.close()

    def close_when_idle(self) -> None:
        for channel in self._channels:
            channel.close_when_idle()

    def _close_idle_streams(self) -> None:
        while self._idle and time.monotonic() - self._idle[0].idle_since >= _IDLE_SECONDS:
            self._idle.pop(0).call.hang_up()
        self._idle_timer = None
        if self._idle:
            self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS / 4, self._close_idle_streams)

    async def _ask(self, method: str, request: Any) -> bytes:
        """A question to Triton itself. Whatever fails here, the server is not there yet."""
        try:
            return await asyncio.wait_for(self._unary(method, request), CONTROL_SECONDS)
        except asyncio.TimeoutError:
            raise self._unreachable(f"no answer in {CONTROL_SECONDS:g} s") from None
        except TritokError as error:
            raise NotReadyError(str(error)) from None

    async def _unary(self, method: str, request: Any) -> bytes:
        call = await self._open(method)
        call.send(request.SerializeToString(), last=True)
        return await _receive(call)

    async def _open(self, method: str) -> Call:
        async with self._connecting:
            channel = next((channel for channel in self._channels if channel.has_room), None)
            if channel is None:
                channel = await self._connect()
            return channel.open(_SERVICE + method, origin.current.get().traceparent)

    async def _connect(self) -> Channel:
        self._channels = [channel for channel in self._channels if channel.usable or channel.calls]
        if not self.connection:
            self._version = None
        try:
            channel = await asyncio.wait_for(Channel.connect(self.address), _CONNECT_SECONDS)
        except asyncio.TimeoutError:
            raise self._unreachable(f"no answer in {_CONNECT_SECONDS:g} s") from None
        except OSError as error:
            raise self._unreachable(str(error)) from None
        if self._check_server:
            trial = TritonClient(self.address, self._advice)
            trial._channels.append(channel)
            try:
                await self._check_server(trial)
            except BaseException:
                trial.close()
                raise
        self._channels.append(channel)
        return channel

    def _unreachable(self, why: str) -> NotReadyError:
        return NotReadyError(f"Triton cannot be reached over gRPC at {self.address} ({why}). {self._advice}".strip())


async def _cancel_in_a_pause(stream: Stream, is_ending: bool) -> None:
    """Reads responses until none comes for a moment, and cancels then. See `quirks.CRASHES_ON_CANCEL`."""
    pause, at_most = quirks.PAUSE_SECONDS, quirks.MOST_SECONDS_FOR_A_PAUSE
    if is_ending:
        pause = at_most = quirks.ENDING_SECONDS
    deadline = time.monotonic() + at_most
    while stream.busy and not stream.call.error and time.monotonic() < deadline:
        with contextlib.suppress(TritokError):
            try:
                await asyncio.wait_for(stream.receive(), pause)
            except asyncio.TimeoutError:
                break
    if stream.busy:
        stream.call.cancel()
    else:
        stream.call.hang_up()


# gRPC calls a string BYTES. numpy has no BF16, so its bits travel as uint16.
_WIRE_TYPES = {np.dtype(dtype): name for name, dtype in (DTYPES | {"BF16": np.uint16}).items()}
_WIRE_TYPES[np.dtype(np.object_)] = "BYTES"


def infer_request(model: str, inputs: Mapping[str, Array], outputs: Iterable[str] = ()) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        kind = _WIRE_TYPES[array.dtype]
        request.inputs.add(name=name, datatype=kind, shape=array.shape)
        if kind == "BYTES":
            request.raw_input_contents.append(b"".join(map(_with_length, array.flat)))
        else:
            request.raw_input_contents.append(array.tobytes())
    for name in outputs:
        request.outputs.add(name=name)
    return request


def _with_length(text: bytes) -> bytes:
    return len(text).to_bytes(4, "little") + text


def as_type(array: Array, kind: str) -> Array:
    """An array in the type that a model declares."""
    if kind != "BF16":
        return array.astype(DTYPES.get(kind, array.dtype), copy=False)
    bits = array.astype(np.float32).view(np.uint32)
    # To the nearest, and ties to even.
    rounded: Array = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.astype(np.uint16)


def raw_outputs(response: Any) -> dict[str, bytes]:
    return {output.name: data for output, data in zip(response.outputs, response.raw_output_contents, strict=False)}


def outputs_of(response: Any) -> dict[str, Array]:
    """A response's outputs, but for those of a type that numpy lacks."""
    arrays = {}
    for output, data in zip(response.outputs, response.raw_output_contents, strict=False):
        if output.datatype == "BYTES":
            arrays[output.name] = deserialize_bytes_tensor(data).reshape(output.shape[:])
        elif output.datatype in DTYPES:
            arrays[output.name] = np.frombuffer(data, DTYPES[output.datatype]).reshape(output.shape[:])
    return arrays
