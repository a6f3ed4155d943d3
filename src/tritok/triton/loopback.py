"""Calls other models of the same Triton over gRPC.

Decoupled BLS would be the obvious way, but it deadlocks under load, loses errors in mid-stream and cannot cancel.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tritok.errors import TritokError
from tritok.triton.tensors import DTYPES, Array

_WIRE_TYPES = {np.dtype(dtype): "BYTES" if name == "STRING" else name for name, dtype in DTYPES.items()}
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
# Newer Tritons wait for open streams when they shut down.
_IDLE_SECONDS = 2.0


class ModelError(Exception):
    """The model that was called answered with an error."""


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


class Line:
    """One gRPC stream. It carries one request at a time, so that cancelling the stream cancels only that."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self.busy = False
        self.idle_since = 0.0

    async def send(self, request: Any) -> None:
        self.busy = True
        try:
            await self._call.write(request)
        except asyncio.InvalidStateError:
            raise ConnectionError(await self._call.details()) from None

    async def receive(self, single: bool = False) -> Any:
        """The next response. `busy` turns false with the last; `single` says that there is only one."""
        message = await self._call.read()
        if message is grpc.aio.EOF:
            raise ConnectionError("the stream ended")
        response = message.infer_response
        self.busy = not (single or response.parameters["triton_final_response"].bool_param)
        if message.error_message:
            self.busy = not single
            raise ModelError(message.error_message)
        return response

    def close(self) -> None:
        self._call.cancel()


class Loopback:
    """A pool of lines: opening a stream costs more than the request that it carries. Use it on one event loop."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, options=_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._idle: deque[Line] = deque()

    def take(self) -> Line:
        return self._idle.pop() if self._idle else Line(self._stub.ModelStreamInfer())

    def give_back(self, line: Line) -> None:
        """Cancels the line's request, if that is still running."""
        if line.busy:
            line.close()
        else:
            line.idle_since = time.monotonic()
            self._idle.append(line)

    def close_idle(self) -> None:
        while self._idle and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS:
            self._idle.popleft().close()

    async def model_info(self, model: str) -> ModelInfo:
        reply = await self._stub.ModelConfig(service_pb2.ModelConfigRequest(name=model), wait_for_ready=True, timeout=5)
        config = reply.config
        types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
        return ModelInfo(
            {entry.name: types[entry.data_type].name.removeprefix("TYPE_") for entry in config.input},
            config.model_transaction_policy.decoupled,
            {key: value.string_value for key, value in config.parameters.items()},
        )

    async def close(self) -> None:
        await self._channel.close()
