"""The Triton behind the gateway, reached through `tritonclient`."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tritok import contract
from tritok.errors import FAILURE
from tritok.gateway.errors import ApiError, from_triton
from tritok.gateway.fields import Order
from tritok.postprocessing.reader import Delta
from tritok.serving.tensors import DTYPES, Array

_INPUT_TYPES = {tensor.name: DTYPES[tensor.type] for tensor in contract.REQUEST_FIELDS}
_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # By default, a Triton that was down for long is not tried again for two minutes.
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_CONTROL_SECONDS = 5
# Triton may come back with another model.
_CONFIG_SECONDS = 5
_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+/?$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Reply tensor -> its place in a `Delta`.
_DELTA_NAMES = {name: name for name in contract.REPLY_NAMES} | {"text_output": "text", "reasoning_output": "reasoning"}


class Piece(NamedTuple):
    """News of one choice. Choices are numbered through all the prompts."""

    choice: int
    delta: Delta


@dataclass(frozen=True)
class Deployment:
    # The parameter `tokenizer_dir`.
    source: str
    streams: bool

    @property
    def name(self) -> str:
        """A Hugging Face id or a folder's name. A path would tell clients about the server's disk."""
        if cached := _HUB_CACHE.search(self.source):
            return cached[1].replace("--", "/")
        return self.source if _HUB_ID.fullmatch(self.source) else PurePosixPath(self.source).name or contract.ENSEMBLE


class Upstream:
    """Make and use it on one event loop."""

    def __init__(self, url: str) -> None:
        self._client = aio.InferenceServerClient(url, channel_args=_CHANNEL)
        self._deployment: Deployment | None = None
        self._read_at = 0.0

    async def close(self) -> None:
        await self._client.close()

    async def check_ready(self) -> None:
        with _translated({}, control=True):
            for model in (contract.PREPROCESSING, contract.ENGINE, contract.ENSEMBLE):
                if not await self._client.is_model_ready(model, client_timeout=_CONTROL_SECONDS):
                    raise ApiError(503, f"Triton's model {model} is not ready. Try again.", code="not_ready")

    async def deployment(self) -> Deployment:
        if self._deployment and time.monotonic() - self._read_at < _CONFIG_SECONDS:
            return self._deployment
        # Other requests go on with what is known meanwhile.
        self._read_at = time.monotonic()
        with _translated({}, control=True):
            first, whole = [
                (await self._client.get_model_config(model, client_timeout=_CONTROL_SECONDS)).config
                for model in (contract.PREPROCESSING, contract.ENSEMBLE)
            ]
        if "finish_reason" not in {output.name for output in whole.output}:
            raise ApiError(500, "Triton's ensemble is not tritok's. Write the repository with `tritok init`.")
        source = first.parameters["tokenizer_dir"].string_value
        self._deployment = Deployment(source, whole.model_transaction_policy.decoupled)
        return self._deployment

    async def tokenize(self, order: Order) -> tuple[list[int], int]:
        """The prompt's ids, and the room left after them."""
        arrays = {contract.FIELD_NAMES[name]: array for name, array in _arrays(order.prompts[0]).items()}
        names = [contract.PREPARED_NAMES[name] for name in ("input_ids", "request_output_len")]
        with _translated(order.fields):
            wanted = [aio.InferRequestedOutput(name) for name in names]
            result = await self._client.infer(contract.PREPROCESSING, _inputs(arrays), outputs=wanted)
        ids, room = map(result.as_numpy, names)
        return ids[0].tolist(), room.item(0)

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        if not ids:
            return ""
        arrays = {"TOKENS_BATCH": np.array([[ids]], np.int32), "SKIP_SPECIAL_TOKENS": np.array([[skip_special_tokens]])}
        with _translated({}):
            result = await self._client.infer(contract.POSTPROCESSING, _inputs(arrays))
        return str(result.as_numpy(contract.REPLY_NAMES["text_output"]).item(0).decode())

    async def generate(self, order: Order, deployment: Deployment) -> AsyncGenerator[list[Piece], None]:
        """Whatever has arrived, from the time that every prompt has been accepted. Closing it cancels the engine.

        Each prompt is its own request, since a tensor cannot hold prompts of ids that differ in length.
        """
        arrived: list[Piece] = []
        unheard = set(range(len(order.prompts)))
        changed = asyncio.Event()

        async def follow(row: int) -> None:
            try:
                async with contextlib.aclosing(self._pieces(order, row, deployment)) as pieces:
                    async for piece in pieces:
                        arrived.append(piece)
                        unheard.discard(row)
                        changed.set()
            finally:
                changed.set()

        tasks = [asyncio.ensure_future(follow(row)) for row in range(len(order.prompts))]
        try:
            while True:
                await changed.wait()
                changed.clear()
                ended = [task for task in tasks if task.done()]
                if arrived and not unheard:
                    news, arrived[:] = arrived[:], []
                    yield news
                for task in ended:
                    task.result()
                if len(ended) == len(tasks):
                    return
        finally:
            for task in tasks:
                if not (task.cancel() or task.cancelled()):
                    task.exception()

    async def _pieces(self, order: Order, row: int, deployment: Deployment) -> AsyncGenerator[Piece, None]:
        prompt = order.prompts[row]
        unfinished = choices = prompt.get("num_return_sequences", 1)
        inputs = _inputs(_arrays(prompt | ({"stream": True} if order.stream and deployment.streams else {})))
        with _translated(order.fields):
            async with contextlib.aclosing(self._results(inputs, deployment.streams)) as results:
                async for result in results:
                    for sequence, delta in _deltas(result):
                        unfinished -= bool(delta.finish_reason)
                        yield Piece(row * choices + sequence, delta)
        if unfinished:
            raise ApiError(500, f"{FAILURE}Triton ended the reply before it was finished.")

    async def _results(self, inputs: list[Any], decoupled: bool) -> AsyncGenerator[Any, None]:
        if not decoupled:
            # Unlike a stream, this gives an error's code. It is never cancelled: that would not reach the engine,
            # and older Tritons have races there.
            call = asyncio.ensure_future(self._client.infer(contract.ENSEMBLE, inputs))
            call.add_done_callback(lambda _: call.cancelled() or call.exception())
            yield await asyncio.shield(call)
            return

        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": contract.ENSEMBLE, "inputs": inputs}

        stream = self._client.stream_infer(requests())
        try:
            async for result, error in stream:
                if error:
                    raise error
                yield result
        finally:
            stream.cancel()


@contextlib.contextmanager
def _translated(fields: Mapping[str, str], control: bool = False) -> Iterator[None]:
    """Whatever fails in a `control` call, it is not the client's mistake: Triton is not there yet."""
    try:
        yield
    except InferenceServerException as error:
        message, code = error.message(), error.status()
    except grpc.RpcError as error:
        message, code = error.details(), str(error.code())
    else:
        return
    raise from_triton(message or "", "StatusCode.UNAVAILABLE" if control else code, fields) from None


def _arrays(prompt: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for name, value in prompt.items():
        row = value if isinstance(value, list) else [value]
        arrays[name] = np.array([[v.encode() for v in row] if isinstance(row[0], str) else row], _INPUT_TYPES[name])
    return arrays


def _inputs(arrays: Mapping[str, Array]) -> list[Any]:
    inputs = []
    for name, array in arrays.items():
        inputs.append(aio.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def _deltas(result: Any) -> Iterator[tuple[int, Delta]]:
    """A whole reply has a value for each sequence. An event in a stream has one, and says whose it is."""
    outputs = {out.name: result.as_numpy(out.name).ravel().tolist() for out in result.get_response().outputs}
    first = outputs.get("sequence_index", [0])[0]
    for n in range(len(outputs.get("text_output", ()))):
        found = {place: outputs[name][n] for name, place in _DELTA_NAMES.items() if name in outputs}
        clean: dict[str, Any] = {k: v.decode() if isinstance(v, bytes) else v for k, v in found.items()}
        yield first + n, Delta(**clean)
