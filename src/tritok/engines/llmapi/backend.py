"""Runs jobs on `tensorrt_llm.LLM`, from one asyncio thread."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tritok.backends import LLMAPI
from tritok.checkpoint.model import Checkpoint
from tritok.engines.job import SAMPLING_OPTIONS, Chunk, Job, Sink
from tritok.engines.llmapi import request
from tritok.engines.llmapi.arguments import llm_arguments
from tritok.errors import EngineError, RequestError, TritokError, one_line
from tritok.guard.runtime import find_runtime
from tritok.parsing import add_pythonpath
from tritok.settings import Settings

_POLL_SECONDS = 0.05
# If Triton was started by mpirun, these would make LLM's own workers take themselves for ranks of that job.
_MPI_JOB_VARIABLE = re.compile(r"OMPI_(?!MCA_|ALLOW_|VERSION)|OMPI_MCA_orte_|ORTE_|PMIX_(?!MCA_)|PMI_")
# Until some time in 1.3's previews, the PyTorch sampler accepted bad_token_ids and ignored them.
_HEEDS_BAD_WORDS = (1, 4)


def start(settings: Settings) -> LlmApiBackend:
    return LlmApiBackend(settings)


class LlmApiBackend:
    name = LLMAPI.name
    encoder_decoder = False

    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint.load(settings)
        arguments = llm_arguments(settings, checkpoint)
        self.vocab_size = checkpoint.vocab_size
        self.window = arguments.get("max_seq_len") or 0
        self._end_id = checkpoint.ids.end.value
        self._max_beam_width = arguments.get("max_beam_width") or 1
        self._api = _import_api()
        release = find_runtime().release
        self._bans_by_bias = release is None or release < _HEEDS_BAD_WORDS
        self.honours = SAMPLING_OPTIONS.union(request.PLAIN_FIELDS, ["return_log_probs"])
        self.honours -= LLMAPI.ignored_inputs(release)
        if arguments.get("guided_decoding_backend"):
            self.honours |= {"guided_decoding_guide_type", "guided_decoding_guide"}
        # LLM runs the media processor again, which takes its tokenizer.
        if not arguments.get("skip_tokenizer_init"):
            self.honours |= {"multimodal_data"}
        try:
            self._llm = self._api.LLM(**arguments)
        except Exception as error:
            raise TritokError(
                f"tensorrt_llm.LLM did not start ({type(error).__name__}: {one_line(str(error), 400)}). "
                f"Check the checkpoint {arguments['model']}, and --llm-args."
            ) from error
        self._running: dict[asyncio.Task[None], Sink] = {}
        self._loop = asyncio.new_event_loop()
        # `generate_async` runs the media processor, so it must not run on the loop that streams. But a result belongs
        # to the loop that was running when it was made, and LLM wakes only one loop. So one thread makes every call
        # into LLM, and passes for a part of the streaming loop.
        self._caller = ThreadPoolExecutor(1, "llmapi-calls", asyncio._set_running_loop, (self._loop,))
        self._watcher = self._loop.create_task(self._watch())
        self._thread = threading.Thread(target=self._loop.run_forever, name="llmapi", daemon=True)
        self._thread.start()

    def submit(self, job: Job, sink: Sink) -> None:
        if job.beam_width > self._max_beam_width:
            raise RequestError(
                f"beam_width is {job.beam_width}, over the limit of {self._max_beam_width}. "
                "Set max_beam_width in --llm-args."
            )
        inputs = request.prompt_inputs(job)
        # Each sequence is its own request: LLM refuses several greedy ones, and cannot abort one of several.
        sampling = [self._sampling(job, number) for number in range(job.separate_sequences)]
        for number, params in enumerate(sampling):
            self._caller.submit(self._generate, dict(inputs), params, _Sequence(job, sink, number))

    def close(self) -> None:
        # Calls that are waiting hand their results to the loop first.
        self._caller.submit(lambda: None).result()
        asyncio.run_coroutine_threadsafe(self._end_all(), self._loop).result()
        self._caller.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._llm.shutdown()

    def _sampling(self, job: Job, sequence: int) -> Any:
        fields = request.sampling_fields(job, sequence, self._end_id)
        if (bias := request.bias_of(job, self.vocab_size, self._bans_by_bias)) is not None:
            import torch

            fields["embedding_bias"] = torch.tensor(bias, dtype=torch.float32)
        try:
            if guide := request.guide_fields(job):
                fields["guided_decoding"] = _guide_class()(**guide)
            return self._api.SamplingParams(**fields)
        except ValueError as error:
            raise RequestError(f"TensorRT-LLM refused the request: {error}") from None

    def _generate(self, inputs: dict[str, Any], params: Any, sequence: _Sequence) -> None:
        if sequence.sink.cancelled():
            sequence.send(last=True)
            return
        try:
            result = self._llm.generate_async(inputs, sampling_params=params, streaming=sequence.incremental)
        except Exception as error:
            # LLM has a RequestError of its own.
            if isinstance(error, ValueError) or type(error).__name__ == "RequestError":
                error = RequestError(f"TensorRT-LLM refused the request: {error}")
            sequence.sink.fail(error)
            return
        self._loop.call_soon_threadsafe(self._follow, result, sequence)

    def _follow(self, result: Any, sequence: _Sequence) -> None:
        task = self._loop.create_task(sequence.follow(result))
        self._running[task] = sequence.sink
        task.add_done_callback(lambda _: self._finish(task, result, sequence))

    def _finish(self, task: asyncio.Task[None], result: Any, sequence: _Sequence) -> None:
        """Every task ends here, even one that was cancelled before it began."""
        del self._running[task]
        if not sequence.engine_done:
            self._caller.submit(result.abort)
        try:
            if not task.cancelled():
                task.result()
            sequence.send(last=True)
        except Exception as error:
            sequence.sink.fail(error)

    async def _watch(self) -> None:
        """A request that waits in LLM's queue, or does not stream, has no step at which to notice a cancellation."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for task, sink in list(self._running.items()):
                if sink.cancelled():
                    task.cancel()

    async def _end_all(self) -> None:
        tasks = [self._watcher, *self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Sequence:
    """LLM's outputs for one request -> chunks as NVIDIA's engine backend sends them."""

    def __init__(self, job: Job, sink: Sink, number: int) -> None:
        self.sink, self._job, self._number = sink, job, number
        self._searches = job.beam_width > 1
        # LLM matches stop words of one token only, and none with ignore_eos. The rest are matched here.
        watches = any(len(word) > 1 or job.end_id < 0 for word in job.stop_words)
        self.incremental = (job.streaming or watches) and not self._searches
        self.engine_done = False
        count = job.sequences if self._searches else 1
        self._beams: list[list[int]] = [[] for _ in range(count)]
        self._log_probs: list[list[float]] = [[] for _ in range(count)]
        self._sent = 0

    async def follow(self, result: Any) -> None:
        if not self.incremental:
            await result.aresult()
            self._take(result.outputs)
        else:
            async for step in result:
                if self._take(step.outputs) or self.sink.cancelled():
                    return
                if self._job.streaming and len(self._beams[0]) > self._sent:
                    self.send(last=False)
        self.engine_done = True

    def _take(self, outputs: list[Any]) -> bool:
        """Appends the new tokens. True when the sequence has ended."""
        self.engine_done = all(output.finish_reason for output in outputs)
        stopped = False
        for ids, log_probs, output in zip(self._beams, self._log_probs, outputs, strict=False):
            if output.finish_reason == "timeout":
                raise EngineError("TensorRT-LLM timed out on the request.")
            for token in map(int, output.token_ids[len(ids) :]):
                if stopped := token == self._job.end_id:
                    break
                if "return_log_probs" in self._job.options:
                    log_probs.append(_log_prob(output, len(ids), token))
                ids.append(token)
                if stopped := self._job.hits_stop_word(ids):
                    break
        return stopped or self.engine_done

    def send(self, last: bool) -> None:
        start, self._sent = self._sent, len(self._beams[0])
        chunk = Chunk([ids[start:] for ids in self._beams], self._number)
        if "return_log_probs" in self._job.options:
            width = max(map(len, self._log_probs))
            padded = [values[start:] + [0.0] * (width - len(values)) for values in self._log_probs]
            chunk.extras["output_log_probs"] = np.array(padded, dtype=np.float32)
            chunk.extras["cum_log_probs"] = np.array([sum(values) for values in self._log_probs], dtype=np.float32)
        self.sink.send(chunk, last)


def _log_prob(output: Any, position: int, token: int) -> float:
    """An entry is a number, or maps the likeliest ids to theirs."""
    entries = output.logprobs or ()
    entry = entries[position] if position < len(entries) else None
    entry = entry.get(token) if isinstance(entry, dict) else entry
    if entry is None:
        raise RequestError(
            "This TensorRT-LLM gave no log-probability for a token it chose. Leave out return_log_probs."
        )
    return float(getattr(entry, "logprob", entry))


def _import_api() -> Any:
    for name in list(filter(_MPI_JOB_VARIABLE.match, os.environ)):
        del os.environ[name]
    # `serve` may have found a build from source there.
    add_pythonpath()
    try:
        return importlib.import_module("tensorrt_llm")
    except ImportError as error:
        raise TritokError(
            f"The llmapi backend cannot import tensorrt_llm ({error}). "
            "Serve in NVIDIA's TensorRT-LLM image with a GPU, or install tritok's `llmapi` extra."
        ) from None


def _guide_class() -> Any:
    try:
        return importlib.import_module("tensorrt_llm.llmapi").GuidedDecodingParams
    except (AttributeError, ImportError):
        return importlib.import_module("tensorrt_llm.sampling_params").GuidedDecodingParams
