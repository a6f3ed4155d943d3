"""The streaming ensemble's work for one request: preprocessing, then the engine, then the postprocessing library."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tritok import contract
from tritok.checkpoint.tokenizer.token_bytes import Detokenizer
from tritok.errors import FAILURE, REFUSAL, EngineError, RequestError, one_line
from tritok.guard.diagnose import explain
from tritok.postprocessing.reader import Delta, Reader
from tritok.prompt import Prompt
from tritok.serving import tensors
from tritok.serving.client import Loopback, ModelError, ModelInfo, add_scalar, as_type, infer_request, outputs_of
from tritok.serving.tensors import Array

_RELAYED = {t.name: tensors.DTYPES[t.type] for t in contract.RELAYED_OUTPUTS}
# NVIDIA's backend needs each request's id to be unique.
_PROCESS = secrets.token_hex(8)
_REQUEST_IDS = (f"{_PROCESS}-{n}" for n in itertools.count())
_PASSED_THROUGH = frozenset(t.name for t in contract.PASSED_THROUGH)


@dataclass(slots=True)
class Event:
    """News of one sequence of one prompt."""

    delta: Delta
    row: int
    sequence: int
    extras: dict[str, Array] = field(default_factory=dict)


Emit = Callable[[Event], None]


class Driver:
    def __init__(self, loopback: Loopback, vocabulary: Detokenizer, own_engine: bool) -> None:
        self._own_engine = own_engine
        self._loopback = loopback
        self._vocabulary = vocabulary
        self._engine: ModelInfo | None = None

    async def prepare(self, inputs: Mapping[str, Array]) -> list[Prompt]:
        fields = {contract.FIELD_NAMES[name]: array for name, array in inputs.items() if name not in _PASSED_THROUGH}
        if not fields:
            raise RequestError("Give exactly one of text_input and messages; this request has neither.")
        request = infer_request(contract.PREPROCESSING, fields)
        request.outputs.add(name=contract.PACKED_PROMPTS.name)
        try:
            response = await self._loopback.infer(request)
        except ModelError as error:
            message = str(error)
            if not error.refused:
                raise EngineError(f"preprocessing failed: {message.removeprefix(FAILURE)}") from None
            # Preprocessing has counted this refusal.
            raise RequestError(message, cause="") from None
        except OSError as error:
            raise self._unreachable(error) from None
        return tensors.unpack_prompts(response.raw_output_contents[0])

    async def generate(self, prompts: list[Prompt], inputs: Mapping[str, Array], emit: Emit) -> None:
        """Each prompt is its own request to the engine, so it gets the reply that it would get alone."""
        try:
            engine = self._engine = self._engine or await self._loopback.model_info(contract.ENGINE)
            rows = [
                _Row(n, prompt, {k: v[n : n + 1] for k, v in inputs.items() if k in _PASSED_THROUGH}, engine)
                for n, prompt in enumerate(prompts)
            ]
            if len(rows) == 1:
                return await self._run(rows[0], emit)
            tasks = [asyncio.ensure_future(self._run(row, emit)) for row in rows]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        except ModelError as error:
            message = one_line(str(error).partition("\n\nAt:")[0], 400)
            if message.startswith(REFUSAL):
                raise RequestError(message.removeprefix(REFUSAL), "unsupported") from None
            # The engine may have been loaded again, with other tensors.
            self._engine = None
            raise EngineError(f"{message.removeprefix(FAILURE)} {explain(message)}") from None
        except OSError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: OSError) -> EngineError:
        return EngineError(f"ensemble cannot reach its models over gRPC at {self._loopback.address}: {error}")

    async def _run(self, row: _Row, emit: Emit) -> None:
        """An engine that is still running at the end, for whatever reason, is stopped.

        NVIDIA's backend and ours take the `stop` input. Cancelling the gRPC call has races before Triton 2.56, so
        that is kept for other engines, on a stream of their own.
        """
        replies = {n: Reader(self._vocabulary, row.prompt.reply) for n in range(row.sequences)}
        if not row.engine.decoupled:
            row.take(await self._loopback.infer(row.request), True, replies, emit)
            return
        takes_stop = "stop" in row.engine.inputs and (self._own_engine or row.engine.backend == "tensorrtllm")
        line = await (self._loopback.take() if takes_stop else self._loopback.new_line())
        try:
            line.send(row.request)
            while replies:
                row.take(await line.receive(), not line.busy, replies, emit)
        finally:
            if takes_stop:
                if line.busy and not line.call.ended:
                    line.send(row.stop_request())
                self._loopback.give_back(line)
            elif line.busy:
                # Without a stop string or a client that left, the engine is about to end by itself.
                self._loopback.cancel(line, patient=not (replies or row.prompt.reply.stop_strings))
            else:
                line.call.hang_up()


def sequences_of(prompt: Prompt) -> int:
    return int(prompt.options.get("num_return_sequences") or prompt.options.get("beam_width", 1))


def _spelling(name: str, engine: ModelInfo) -> str:
    """What this engine calls an input."""
    spelling = name if name in engine.inputs else contract.OLD_NAMES.get(name, name)
    if spelling not in engine.inputs:
        raise tensors.cannot_honour(name)
    return spelling


class _Row:
    """One prompt's exchange with the engine."""

    def __init__(self, index: int, prompt: Prompt, passed: Mapping[str, Array], engine: ModelInfo) -> None:
        self.index, self.prompt, self.engine = index, prompt, engine
        self.sequences = sequences_of(prompt)
        self._beams = "beam_width" in prompt.options
        self._relays = any(name.startswith("return_") for name in prompt.options)
        # Earlier tokens of a beam can still change. Unstreamed, only a stop string needs the tokens early.
        wanted = prompt.stream or (bool(prompt.reply.stop_strings) and not self._relays)
        streaming = wanted and engine.decoupled and not self._beams

        scalars = {**prompt.options, "input_lengths": len(prompt.ids)}
        arrays = {
            name: tensors.engine_input(name, [prompt]) for name in tensors.needed_inputs(prompt) if name not in scalars
        }
        self._echoed = 0
        if streaming:
            scalars["streaming"] = True
        elif "exclude_input_in_output" in engine.inputs:
            scalars["exclude_input_in_output"] = True
        elif engine.parameters.get("exclude_input_in_output", "").lower() not in ("true", "1"):
            self._echoed = len(prompt.decoder_ids or prompt.ids)

        for name, array in passed.items():
            arrays[name] = as_type(array, engine.inputs.get(name, ""))
        self.request = infer_request(contract.ENGINE, {_spelling(name, engine): a for name, a in arrays.items()})
        for name, value in scalars.items():
            name = _spelling(name, engine)
            add_scalar(self.request, name, engine.inputs[name], value)
        self.request.id = next(_REQUEST_IDS)
        if engine.decoupled:
            self.request.parameters["triton_enable_empty_final_response"].bool_param = True

    def stop_request(self) -> Any:
        """Triton demands the required inputs even here."""
        request = infer_request(contract.ENGINE, {"input_ids": self.prompt.ids[None, :1]})
        request.id = self.request.id
        for name in ("input_lengths", "request_output_len", "stop"):
            add_scalar(request, name, self.engine.inputs[name], 1)
        return request

    def take(self, response: Any, last: bool, running: dict[int, Reader], emit: Emit) -> None:
        """Feeds one response to the replies, and removes those that have ended from `running`."""
        # Once a token, so without numpy.
        raw = {output.name: data for output, data in zip(response.outputs, response.raw_output_contents, strict=False)}
        if "output_ids" in raw:
            first = int.from_bytes(raw.get("sequence_index", b""), "little")
            ids, lengths = memoryview(raw["output_ids"]).cast("i"), memoryview(raw["sequence_length"]).cast("i")
            extras = self._extras(outputs_of(response)) if self._relays else {}
            for beam, length in enumerate(lengths):
                if reply := running.get(sequence := first + beam):
                    start = beam * (len(ids) // len(lengths))
                    delta = reply.feed(ids[start + self._echoed : start + length])
                    if reply.ended or last:
                        delta = delta.join(running.pop(sequence).finish())
                    if delta.text or delta.reasoning or delta.finish_reason or extras:
                        emit(Event(delta, self.index, sequence, extras))
                        extras = {}
        if last:
            for sequence in list(running):
                emit(Event(running.pop(sequence).finish(), self.index, sequence))

    @staticmethod
    def _extras(outputs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array.astype(_RELAYED[name], copy=False) for name, array in outputs.items() if name in _RELAYED}
