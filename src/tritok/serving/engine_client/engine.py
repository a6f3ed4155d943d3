"""The client of the model `tensorrt_llm`. It speaks NVIDIA's tensor contract, whichever backend runs there."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tritok.check.known_errors import explain
from tritok.contract.backends import REMOTE, TENSORRTLLM
from tritok.contract.messages import CheckHealth
from tritok.contract.prompt import Prompt
from tritok.contract.tensors import CACHED_TOKENS, CUT_SHORT, MEDIA, OLD_NAMES, PYTHON_ENGINE_INPUTS, RELAYED_OUTPUTS
from tritok.errors import EngineError, NotReadyError, RequestError, TritokError
from tritok.postprocessing import tokens
from tritok.postprocessing.tokens import Score
from tritok.repository.read import USUAL, ModelSet
from tritok.serving import origin, tensors
from tritok.serving.engine_client import triton
from tritok.serving.engine_client.feed import Feed, FeedSubscription
from tritok.serving.engine_client.lora import EngineAdapters, is_not_cached
from tritok.serving.tensors import Array
from tritok.support.parsing import parse_boolean
from tritok.triton.processes import ModelProcesses

_MOST_PAUSE_SECONDS, _POLL_SECONDS = 30.0, 0.05
# For so long, a remote engine that was ready is not asked again.
_READY_SECONDS = 0.1
_RELAYED_TYPES = {tensor.name: tensors.DTYPES[tensor.type] for tensor in RELAYED_OUTPUTS}
_RETURN_OPTIONS = frozenset(tensor.name for tensor in PYTHON_ENGINE_INPUTS if tensor.name.startswith("return_"))
# An option that `logprobs` may need -> the outputs that it brings.
_SCORING_OUTPUTS = {
    "return_log_probs": ("output_log_probs", "cum_log_probs"),
    "return_context_logits": ("context_logits",),
    "return_generation_logits": ("generation_logits",),
}


@dataclass(slots=True)
class Step:
    """One response of the engine."""

    # The new ids of each sequence that has some.
    ids: dict[int, Sequence[int]]
    last: bool
    # Outputs that go to the client as they are, such as log-probabilities.
    extras: dict[str, Array] = field(default_factory=dict)
    # The sequences that the engine says it ended for want of room.
    cut_short: Sequence[int] = ()
    # For `logprobs`, where a step has one sequence. The prompt's come with the sequence's first step.
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()


class EngineClient:
    def __init__(
        self,
        client: triton.TritonClient,
        runs_our_engine: bool,
        lora: Sequence[str] = (),
        names: ModelSet = USUAL,
        triton_pid: int = 0,
    ) -> None:
        """`lora` is the setting of that name."""
        self.client = client
        self.names = names
        self.adapters = EngineAdapters(lora)
        self.runs_our_engine = runs_our_engine
        self.processes = ModelProcesses(triton_pid, names.engine)
        self._engine: triton.ModelInfo | None = None
        # Only tritok's own engines have one.
        self._feed: Feed | None = None
        self._ready_at = 0.0

    async def generation(self, prompt: Prompt, passed: Mapping[str, Array]) -> Generation:
        """Builds a request, and sends nothing yet. `passed` are the client's own tensors for the engine."""
        if self._engine is None:
            self._engine = await self.client.describe(self.names.engine)
        engine = self._engine
        # A stream's status is sent before its first token, so this is the last chance for a 503.
        is_remote = engine.parameters.get("backend") == REMOTE.name
        if is_remote and prompt.stream and time.monotonic() - self._ready_at > _READY_SECONDS:
            await self._ask_health(engine)
        takes_stop = await self._takes_stop(engine)
        has_feed = self._feed is not None and not self._feed.is_full
        if not has_feed and takes_stop and engine.backend != TENSORRTLLM.name:
            self._feed = Feed(self.client, partial(_stop_request, self.names.engine, engine))
        return Generation(self, engine, takes_stop, self._feed, prompt, passed)

    async def check_health(self) -> None:
        """Raises `EngineError` unless the engine's model answers. It waits behind none of the engine's requests."""
        await self.client.check_ready(self.names.engine)
        await self.wait_while_paused(seconds=2)
        engine = await self.client.describe(self.names.engine)
        if self.runs_our_engine:
            await self._ask_health(engine)

    async def _ask_health(self, engine: triton.ModelInfo) -> None:
        request = _stop_request(self.names.engine, engine)
        request.id = origin.current.get().call_id()
        ask = self.client.infer_decoupled if engine.decoupled else self.client.infer
        await ask(request, CheckHealth(), triton.CONTROL_SECONDS)
        self._ready_at = time.monotonic()

    async def wait_while_paused(self, seconds: float = _MOST_PAUSE_SECONDS) -> None:
        """Call it before sending the engine anything. See `quirks.GIVES_UP_ON_A_PAUSE`."""
        deadline = time.monotonic() + seconds
        while self.processes.is_paused():
            if time.monotonic() > deadline:
                raise NotReadyError(f"The process of {self.names.engine} has been paused for {seconds:g} s.")
            await asyncio.sleep(_POLL_SECONDS)

    async def _takes_stop(self, engine: triton.ModelInfo) -> bool:
        """Whether to end a request by sending `stop`, and not by cancelling it."""
        if "stop" not in engine.inputs:
            return False
        if engine.backend == TENSORRTLLM.name:
            # Each `stop` leaks a reference to NVIDIA's model, which can then never be unloaded.
            return not await self.client.cancels_safely()
        # Any other model may declare `stop` only because it was put into a config of ours.
        return self.runs_our_engine

    def forget_config(self) -> None:
        self._engine = self._feed = None


def _stop_request(model: str, engine: triton.ModelInfo) -> Any:
    """Triton demands the required inputs even here."""
    inputs = {name: _scalar(1, engine.inputs[name]) for name in ("input_lengths", "request_output_len", "stop")}
    return triton.infer_request(model, inputs | {"input_ids": np.zeros((1, 1), np.int32)})


def _scalar(value: Any, kind: str) -> Array:
    """An input of the shape [1, 1], in the type that the model declares."""
    if kind == "STRING":
        value = value.encode()
    return np.array([[value]], tensors.DTYPES[kind])


class Generation:
    """One prompt's request to the engine. Call `next_step` until one is the last, and `close` in any case."""

    def __init__(
        self,
        owner: EngineClient,
        engine: triton.ModelInfo,
        takes_stop: bool,
        feed: Feed | None,
        prompt: Prompt,
        passed: Mapping[str, Array],
    ) -> None:
        self.prompt = prompt
        self._owner, self._client = owner, owner.client
        self._engine, self._takes_stop = engine, takes_stop
        self._stream: triton.Stream | None = None
        self.cached_tokens: int | None = None
        self._relays = bool(_RETURN_OPTIONS.intersection(prompt.options).difference(prompt.scoring_options))
        self._hidden = {output for name in prompt.scoring_options for output in _SCORING_OUTPUTS.get(name, ())}
        # Unstreamed, only a stop that the engine does not know needs the tokens early.
        # A beam's earlier tokens can still change.
        wants_steps = prompt.stream or (prompt.may_end_before_engine and not self._relays)
        streaming = wants_steps and engine.decoupled and "beam_width" not in prompt.options
        if not self._hidden.isdisjoint(("context_logits", "generation_logits")):
            # The layout of streamed logits differs by release.
            streaming = False

        scalars = {**prompt.options, "input_lengths": len(prompt.ids)}
        # How many ids of the prompt the engine puts before the reply.
        self._echoed = 0
        if streaming:
            scalars["streaming"] = True
        elif "exclude_input_in_output" in engine.inputs:
            scalars["exclude_input_in_output"] = True
        elif not parse_boolean(engine.parameters.get("exclude_input_in_output", "")):
            self._echoed = len(prompt.decoder_ids or prompt.ids)
        # The adapter whose weights the engine may still ask for.
        self._adapter = ""
        if "lora_name" in scalars and "lora_name" not in engine.inputs:
            if "lora_task_id" in passed:
                raise RequestError("lora_name and lora_task_id each choose an adapter. Give only one.")
            self._adapter = scalars.pop("lora_name")
            scalars["lora_task_id"] = owner.adapters.task_id(self._adapter)
        self._streaming = streaming
        # Whether its steps are nothing but the ids of one sequence.
        is_plain = streaming and prompt.sequences == 1 and not self._relays and not prompt.reply.logprobs
        # A reply's last token never goes by the feed.
        self._feed = feed if is_plain and prompt.reply.max_tokens > 1 else None
        self._subscription: FeedSubscription | None = None
        # How many ids of each sequence have come.
        self._counts: dict[int, int] = defaultdict(int)
        # The sequences whose prompt has been scored.
        self._scored: set[int] = set()
        self._request = self._build_request(scalars, passed)

    async def next_step(self) -> Step:
        """Waits for the engine's next ids.

        The rule: each id is given out once and in order, whether it came by the feed or in the request's own response.
        """
        # 1. Ids from the feed, which has them first.
        if ids := await self._ids_from_feed():
            return Step({0: ids}, last=False)
        # 2. The request's own next response. The first call also sends the request.
        try:
            return await self._receive_with_adapter()
        except EngineError as error:
            # The engine may have been loaded again, with other tensors.
            self._owner.forget_config()
            raise type(error)(f"{error} {explain(str(error))}".strip()) from None

    def close(self, is_ending: bool) -> None:
        """Stops the engine if it is still running. `is_ending` says that the reply has reached its end."""
        if self._feed and self._subscription:
            self._feed.leave(self._subscription)
        stream, self._stream = self._stream, None
        if stream is None:
            return
        if not self._takes_stop:
            self._client.close_stream(stream, is_ending and not self.prompt.may_end_before_engine)
            return
        self._stop_and_return(stream)

    def _stop_and_return(self, stream: triton.Stream) -> None:
        if stream.busy and not stream.call.error:
            if self._owner.processes.is_paused():
                asyncio.get_running_loop().call_later(_POLL_SECONDS, self._stop_and_return, stream)
                return
            request = _stop_request(self._owner.names.engine, self._engine)
            request.id = self._request.id
            stream.send(request)
        self._client.return_stream(stream)

    async def _ids_from_feed(self) -> Sequence[int]:
        """Waits for ids in the feed. It returns none without a feed, and once the call has a response or is over."""
        if not self._subscription or not self._stream:
            return ()
        call = self._stream.call
        while not (ids := self._subscription.take()) and not call.messages and not call.error:
            call.changed.clear()
            await call.changed.wait()
        return ids

    async def _receive_with_adapter(self) -> Step:
        """An adapter's weights are large, so they are sent only when the engine says that it lacks them."""
        adapter, self._adapter = self._adapter, ""
        try:
            return await self._receive()
        except TritokError as error:
            if not adapter or not is_not_cached(error):
                raise
        if self._stream:
            self._stream.call.hang_up()
            self._stream = None
        weights = await self._owner.adapters.tensors(adapter, self._engine.inputs["lora_weights"])
        self._request.MergeFrom(triton.infer_request(self._owner.names.engine, weights))
        self._request.id = origin.current.get().call_id()
        return await self._receive()

    async def _receive(self) -> Step:
        if self._stream is None:
            await self._owner.wait_while_paused()
        if not self._engine.decoupled:
            return await self._read(await self._client.infer(self._request), last=True)
        if self._stream is None:
            self._stream = await self._start()
            if ids := await self._ids_from_feed():
                return Step({0: ids}, last=False)
        stream = self._stream
        step = await self._read(await stream.receive(), last=not stream.busy)
        if self._subscription and step.ids:
            step.ids[0] = self._subscription.new_among(step.ids[0])
        return step

    async def _start(self) -> triton.Stream:
        if self._feed:
            self._subscription = await self._feed.join()
        if self._takes_stop:
            stream = await self._client.borrow_stream()
        else:
            stream = await self._client.open_stream()
        if self._subscription:
            self._subscription.on_token = stream.call.changed.set
            stream.send(self._request, self._subscription.question)
        else:
            stream.send(self._request)
        return stream

    def _build_request(self, scalars: Mapping[str, Any], passed: Mapping[str, Array]) -> Any:
        arrays = {}
        for name in tensors.needed_inputs(self.prompt):
            if name not in scalars and name not in self.prompt.options:
                arrays[self._spelling(name)] = tensors.engine_input(name, [self.prompt])
        for name, array in passed.items():
            arrays[name] = triton.as_type(array, self._engine.inputs[self._spelling(name)])
        for name, value in scalars.items():
            spelling = self._spelling(name)
            arrays[spelling] = _scalar(value, self._engine.inputs[spelling])
            # NVIDIA's backend in the 25.05 image reads one of two names, and its config then has both.
            old = OLD_NAMES.get(name, spelling)
            if old != spelling and old in self._engine.inputs and MEDIA.name not in self._engine.inputs:
                arrays[old] = _scalar(value, self._engine.inputs[old])
        request = triton.infer_request(self._owner.names.engine, arrays)
        request.id = origin.current.get().call_id()
        return request

    def _spelling(self, name: str) -> str:
        """What this engine calls an input."""
        if name in self._engine.inputs:
            return name
        if OLD_NAMES.get(name) in self._engine.inputs:
            return OLD_NAMES[name]
        raise tensors.cannot_honour(name)

    async def _read(self, response: Any, last: bool) -> Step:
        # This runs for every token, where numpy would cost more than decoding does.
        raw = triton.raw_outputs(response)
        step = Step({}, last)
        if "output_ids" not in raw:
            return step
        first_sequence = int.from_bytes(raw.get("sequence_index", b""), "little")
        ids, lengths = memoryview(raw["output_ids"]).cast("i"), memoryview(raw["sequence_length"]).cast("i")
        for beam, length in enumerate(lengths):
            start = beam * (len(ids) // len(lengths))
            step.ids[first_sequence + beam] = ids[start + self._echoed : start + length]
        if CUT_SHORT.name in raw:
            step.cut_short = [first_sequence + beam for beam, cut in enumerate(raw[CUT_SHORT.name]) if cut]
        if CACHED_TOKENS.name in raw:
            self.cached_tokens = int.from_bytes(raw[CACHED_TOKENS.name], "little")
        if self._relays or self.prompt.reply.logprobs:
            await self._read_arrays(step, triton.outputs_of(response), first_sequence)
        return step

    async def _read_arrays(self, step: Step, outputs: dict[str, Array], sequence: int) -> None:
        if self._streaming and "output_log_probs" in outputs:
            # In each response, NVIDIA's backend repeats those of all earlier tokens.
            values, new, earlier = outputs["output_log_probs"], len(step.ids[sequence]), self._counts[sequence]
            if values.shape[-1] >= earlier + new:
                outputs["output_log_probs"] = values[..., earlier : earlier + new]
            self._counts[sequence] += new
        for name, array in outputs.items():
            if self._relays and name in _RELAYED_TYPES and name not in self._hidden:
                step.extras[name] = array.astype(_RELAYED_TYPES[name], copy=False)
        plan = self.prompt.reply
        if plan.scores_prompt and sequence not in self._scored:
            self._scored.add(sequence)
            step.prompt_scores = await asyncio.to_thread(tokens.prompt_scores, self.prompt, outputs)
        if plan.logprobs and "generation_logits" in outputs:
            step.scores = await asyncio.to_thread(tokens.reply_scores, step.ids[sequence], outputs, plan)
        elif plan.logprobs:
            step.scores = tokens.reply_scores(step.ids[sequence], outputs, plan)
