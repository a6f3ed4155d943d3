"""Calls other models of the same Triton over gRPC.

Decoupled BLS would be the obvious way, but it deadlocks under load, loses errors in mid-stream and cannot cancel.
"""

from __future__ import annotations

import asyncio
import os
import struct
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from tritonclient.grpc import service_pb2

from tritok.errors import TritokError
from tritok.serving.channel import Call, Channel
from tritok.serving.tensors import DTYPES, Array

_WIRE_TYPES = {np.dtype(dtype): "BYTES" if name == "STRING" else name for name, dtype in DTYPES.items()}
_WIRE_TYPES[np.dtype(np.uint16)] = "BF16"
_SCALARS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in {"BOOL": "?", "INT32": "i", "UINT32": "I", "INT64": "q", "UINT64": "Q", "FP32": "f"}.items()
}
_INVALID_ARGUMENT = 3
_SERVICE = "/inference.GRPCInferenceService/"
# Newer Tritons wait for open streams when they shut down.
_IDLE_SECONDS = 2.0


class ModelError(Exception):
    """The model that was called answered with an error."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        # The request was at fault. A stream does not say.
        self.refused = refused


def own_grpc_address() -> str:
    """Where the Triton that started this process listens, from its command line."""
    try:
        arguments = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        arguments = []
    flags = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        flags[name] = value if equals else following
    if flags.get("--allow-grpc", "").lower() in ("false", "0", "off"):
        raise TritokError("ensemble reaches the engine over gRPC. Remove --allow-grpc=false, or use --no-streaming.")
    host = flags.get("--grpc-address", "0.0.0.0")
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{flags.get('--grpc-port', '8001')}"


def infer_request(model: str, inputs: Mapping[str, Array]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    add, contents = request.inputs.add, request.raw_input_contents
    for name, array in inputs.items():
        kind = _WIRE_TYPES[array.dtype]
        add(name=name, datatype=kind, shape=array.shape)
        if kind == "BYTES":
            contents.append(b"".join([part for item in array.flat for part in (len(item).to_bytes(4, "little"), item)]))
        else:
            contents.append(array.tobytes())
    return request


def as_type(array: Array, kind: str) -> Array:
    """An array in the type that a model declares. numpy has no BF16, so its bits travel as uint16."""
    if kind != "BF16":
        return array.astype(DTYPES.get(kind, array.dtype), copy=False)
    bits = array.astype(np.float32).view(np.uint32)
    # To the nearest, and ties to even.
    rounded: Array = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.astype(np.uint16)


def add_scalar(request: Any, name: str, kind: str, value: Any) -> None:
    """An input of shape [1, 1], at a fraction of an array's cost. `kind` is its type in the model's config."""
    if kind == "STRING":
        kind, data = "BYTES", len(text := value.encode()).to_bytes(4, "little") + text
    else:
        data = _SCALARS[kind].pack(value)
    request.inputs.add(name=name, datatype=kind, shape=(1, 1))
    request.raw_input_contents.append(data)


def outputs_of(response: Any) -> dict[str, Array]:
    """A response's numeric outputs."""
    return {
        output.name: np.frombuffer(data, dtype=DTYPES[output.datatype]).reshape(output.shape[:])
        for output, data in zip(response.outputs, response.raw_output_contents, strict=False)
        if output.datatype in DTYPES
    }


@dataclass(frozen=True)
class ModelInfo:
    """What a running model's config says. It is the authority on the engine's tensor names."""

    # Name -> type.
    inputs: dict[str, str]
    decoupled: bool
    parameters: dict[str, str]
    backend: str


class Line:
    """One gRPC stream to a decoupled model. It carries one request at a time."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.busy = False
        self.idle_since = 0.0

    def send(self, request: Any) -> None:
        self.busy = True
        self.call.send(request.SerializeToString())

    async def receive(self) -> Any:
        """The next response. `busy` turns false with the last."""
        message = service_pb2.ModelStreamInferResponse.FromString(await self.call.receive())
        if message.error_message:
            raise ModelError(message.error_message)
        self.busy = not message.infer_response.parameters["triton_final_response"].bool_param
        return message.infer_response


async def _cancel_in_a_pause(line: Line, pause: float, at_most: float) -> None:
    deadline = time.monotonic() + at_most
    try:
        while line.busy and time.monotonic() < deadline:
            await asyncio.wait_for(line.receive(), pause)
    except asyncio.TimeoutError:
        pass
    except (ModelError, ConnectionError):
        line.busy = False
    line.call.cancel() if line.busy else line.call.hang_up()


class Loopback:
    """A pool of lines: opening a stream costs Triton more than the request that it carries.

    Use it on one event loop. A server that cannot be reached gives `OSError`.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()
        self._idle: deque[Line] = deque()
        self._cancelling: set[asyncio.Task[None]] = set()

    async def take(self) -> Line:
        while self._idle:
            if not (line := self._idle.pop()).call.ended:
                return line
        return await self.new_line()

    async def new_line(self) -> Line:
        return Line(await self._open("ModelStreamInfer"))

    def give_back(self, line: Line) -> None:
        """A request that is still running is left to finish unheard.

        A pooled stream is never cancelled. Triton can keep a finished request on the stream's list, and then cancels
        whichever request has taken over its memory, and crashes.
        """
        if line.busy:
            line.call.hang_up()
        else:
            line.idle_since = time.monotonic()
            self._idle.append(line)

    def cancel(self, line: Line, patient: bool) -> None:
        """Cancels a line from `new_line`, in a pause: a cancellation that meets a response can crash Triton."""
        task = asyncio.ensure_future(_cancel_in_a_pause(line, *((0.1, 0.1) if patient else (0.004, 0.25))))
        self._cancelling.add(task)
        task.add_done_callback(self._cancelling.discard)

    def close_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        while self._idle and time.monotonic() - self._idle[0].idle_since >= seconds:
            self._idle.popleft().call.hang_up()

    async def _open(self, method: str) -> Call:
        async with self._connecting:
            if not (self._channel and self._channel.usable):
                self._channel = await Channel.connect(self.address)
            return self._channel.open(_SERVICE + method)

    async def _unary(self, method: str, request: Any) -> bytes:
        call = await self._open(method)
        call.send(request.SerializeToString(), last=True)
        try:
            return await call.receive()
        except ConnectionError as error:
            if call.status:
                raise ModelError(str(error), refused=call.status == _INVALID_ARGUMENT) from None
            raise

    async def infer(self, request: Any) -> Any:
        """For a model that is not decoupled. On a stream, Triton 2.51 can mark the wrong request done, and crash."""
        return service_pb2.ModelInferResponse.FromString(await self._unary("ModelInfer", request))

    async def model_info(self, model: str) -> ModelInfo:
        reply = await self._unary("ModelConfig", service_pb2.ModelConfigRequest(name=model))
        config = service_pb2.ModelConfigResponse.FromString(reply).config
        types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
        return ModelInfo(
            {entry.name: types[entry.data_type].name.removeprefix("TYPE_") for entry in config.input},
            config.model_transaction_policy.decoupled,
            {key: value.string_value for key, value in config.parameters.items()},
            config.backend,
        )

    def close(self) -> None:
        self.close_idle(0)
        if self._channel:
            self._channel.close()
