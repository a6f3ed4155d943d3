"""Arrays <-> the messages of Triton's gRPC service."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor

from tritok.serving.tensors import DTYPES, Array

# gRPC calls a string BYTES. numpy has no BF16, so its bits travel as uint16.
_WIRE_TYPES = {np.dtype(dtype): name for name, dtype in (DTYPES | {"BF16": np.uint16}).items()}
_WIRE_TYPES[np.dtype(np.object_)] = "BYTES"
_SCALAR_FORMATS = {"BOOL": "<?", "INT32": "<i", "UINT32": "<I", "INT64": "<q", "UINT64": "<Q", "FP32": "<f"}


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


def add_scalar(request: Any, name: str, kind: str, value: Any) -> None:
    """An input of the shape [1, 1]. `kind` is its type in the model's config."""
    if kind == "STRING":
        kind, data = "BYTES", _with_length(value.encode())
    else:
        data = struct.pack(_SCALAR_FORMATS[kind], value)
    request.inputs.add(name=name, datatype=kind, shape=(1, 1))
    request.raw_input_contents.append(data)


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
