"""A double of TensorRT-LLM's LLM API, with its documented signatures and refusals.

It "generates" the prompt without its first token, two tokens a step, and leaves the end token in. With the seed
SLOW it takes its time, and with BROKEN it fails after one step. With SLOW_TO_SUBMIT, `generate_async` blocks, as it
does while it processes media, until every earlier request has ended. Calls are appended to the file in $LLM_DOUBLE_LOG.
"""

import asyncio
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .llmapi import GuidedDecodingParams

__version__ = "1.2.1"
SLOW, BROKEN, SLOW_TO_SUBMIT = 1001, 1002, 1003


class RequestError(RuntimeError):
    pass


def record(event, **values):
    with open(os.environ["LLM_DOUBLE_LOG"], "a") as log:
        log.write(json.dumps({"event": event, **values}) + "\n")


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    pad_id: int | None = None
    stop: Any = None
    bad: Any = None
    stop_token_ids: list | None = None
    bad_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    exclude_input_from_output: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    length_penalty: float | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    embedding_bias: Any = None
    logprobs: int | None = None
    ignore_eos: bool = False
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        if self.best_of < self.n:
            raise ValueError("best_of cannot be less than n")
        if self.best_of > 1 and not self.use_beam_search and self.top_k in (None, 1) and not self.top_p:
            raise ValueError("Greedy decoding in the LLM API does not allow multiple returns.")


@dataclass
class CompletionOutput:
    index: int
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None


class RequestOutput:
    def __init__(self, prompt, params, streaming):
        # A result can be awaited only in the event loop that was running when it was made.
        self._loop = asyncio.get_running_loop()
        self.outputs = [CompletionOutput(n) for n in range(params.n)]
        self._prompt, self._params, self._streaming = prompt, params, streaming
        self._aborted = False

    def abort(self):
        self._aborted = True
        record("abort")

    async def aresult(self):
        async for _ in self:
            pass
        return self

    async def __aiter__(self):
        assert asyncio.get_running_loop() is self._loop
        while not all(output.finish_reason for output in self.outputs):
            await asyncio.sleep(0.2 if self._params.seed == SLOW_TO_SUBMIT else 0)
            await asyncio.sleep(60 if self._params.seed == SLOW and self.outputs[0].token_ids else 0)
            if self._params.seed == BROKEN and self.outputs[0].token_ids:
                raise RequestError("the executor failed")
            for output in self.outputs * 2:
                if not output.finish_reason:
                    self._step(output)
            if self._streaming or all(output.finish_reason for output in self.outputs):
                yield self

    def _step(self, output):
        params = self._params
        rest = self._prompt[1 + output.index + len(output.token_ids) :]
        token = rest[0] if rest else params.end_id
        stops = not params.ignore_eos and token in (params.stop_token_ids or ())
        if not stops or params.include_stop_str_in_output:
            output.token_ids.append(token)
            if params.logprobs:
                output.logprobs.append({token: SimpleNamespace(logprob=-0.25, rank=1)})
        if self._aborted:
            output.finish_reason = "cancelled"
        elif stops or (token == params.end_id and not params.ignore_eos):
            output.finish_reason = "stop"
        elif len(output.token_ids) == params.max_tokens:
            output.finish_reason = "length"


class LLM:
    def __init__(
        self,
        model,
        *,
        skip_tokenizer_init=False,
        trust_remote_code=False,
        tensor_parallel_size=1,
        guided_decoding_backend=None,
        max_seq_len=None,
        max_num_tokens=8192,
        max_beam_width=1,
        enable_chunked_prefill=False,
        kv_cache_config=None,
    ):
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        self._earlier = None
        assert Path(model).is_dir()
        assert not (guided_decoding_backend and skip_tokenizer_init), "guided decoding needs a tokenizer"
        record("start", **self._arguments)

    def generate_async(self, inputs, *, sampling_params=None, streaming=False):
        arguments, params = SimpleNamespace(**self._arguments), sampling_params
        prompt = inputs["prompt_token_ids"] if isinstance(inputs, dict) else inputs
        if type(prompt) is not list or {type(token) for token in prompt} != {int}:
            raise TypeError("The inputs must be type str or list of int")
        if params.end_id is None and arguments.skip_tokenizer_init:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if params.end_id is not None and (params.stop or params.bad):
            raise RuntimeError("stop and bad are not processed by tokenizer")
        if len(prompt) > arguments.max_num_tokens and not arguments.enable_chunked_prefill:
            raise RequestError(f"The prompt length ({len(prompt)}) should not exceed max_num_tokens")
        if params.guided_decoding and not arguments.guided_decoding_backend:
            raise ValueError("guided decoding is not enabled")
        if params.use_beam_search and params.best_of > arguments.max_beam_width:
            raise ValueError("best_of is over max_beam_width")
        fields = asdict(params)
        if (bias := params.embedding_bias) is not None:
            assert str(bias.dtype) == "torch.float32"
            fields["embedding_bias"] = {"size": len(bias), **{n: v for n, v in enumerate(bias.tolist()) if v}}
        if isinstance(inputs, dict) and "multi_modal_data" in inputs:
            assert not arguments.skip_tokenizer_init, "media needs a tokenizer"
            fields["images"] = [[*image.size, *image.getpixel((0, 0))] for image in inputs["multi_modal_data"]["image"]]
            fields["mm_processor_kwargs"] = inputs.get("mm_processor_kwargs")
        record("generate", prompt=prompt, streaming=streaming, **fields)
        result = RequestOutput(prompt, params, streaming)
        if params.seed == SLOW_TO_SUBMIT:
            self._wait_for_earlier(result)
        return result

    def _wait_for_earlier(self, result):
        deadline = time.monotonic() + 10
        while self._earlier and not self._earlier.outputs[0].finish_reason:
            if time.monotonic() > deadline:
                raise RuntimeError("running requests stood still during generate_async")
            time.sleep(0.01)
        self._earlier = result

    def shutdown(self):
        record("shutdown")
