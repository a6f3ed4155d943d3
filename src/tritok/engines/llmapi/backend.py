"""Runs jobs on `tensorrt_llm.LLM`, from one asyncio thread."""

import asyncio
import importlib
import logging
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.model import Checkpoint
from tritok.contract.backends import LLMAPI
from tritok.contract.llm_args import fixed_beam_width, llm_abilities, wrong_beam_width
from tritok.contract.tensors import TOP_COUNT
from tritok.engines.job import SAMPLING_OPTIONS, Job, Load, Sink, adapter_of
from tritok.engines.llmapi import request
from tritok.engines.llmapi.arguments import llm_arguments
from tritok.engines.llmapi.request import Sequence
from tritok.errors import RequestError, TritokError, one_line
from tritok.settings import Settings
from tritok.support.parsing import add_pythonpath

_POLL_SECONDS = 0.05
# Until some time in 1.3's previews, the PyTorch sampler accepted bad_token_ids and ignored them.
_HEEDS_BAD_WORDS = (1, 4)
# These come with every request, whether or not its client asked for them. Preprocessing can tell, and refuses them.
_ALWAYS_SENT = frozenset(("seed", "runtime_top_k"))

# If Triton was started by mpirun, these would make LLM's own workers take themselves for ranks of that job.
_MPI_JOB_VARIABLE = re.compile(r"OMPI_(?!MCA_|ALLOW_|VERSION)|OMPI_MCA_orte_|ORTE_|PMIX_(?!MCA_)|PMI_")
_ENVIRONMENT = {
    # Open MPI would bind each worker to one core.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_inherit": "1",
    # Only its log says that it has lowered the window. `serve` reads that.
    "TLLM_LOG_LEVEL": "INFO",
}

log = logging.getLogger(__name__)

# How long LLM waits for the next record, and the pause before it is asked again.
_WAIT_SECONDS, _PAUSE_SECONDS = 2.0, 0.2


class LlmApiBackend:
    name = LLMAPI.name
    encoder_decoder = False

    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint.load(settings)
        arguments = llm_arguments(settings, checkpoint)
        self.vocab_size = checkpoint.vocab_size
        self.window = arguments.get("max_seq_len") or 0
        self._end_id = checkpoint.ids.end.value
        self._beam_width = fixed_beam_width(settings.llm_args)
        self._can = llm_abilities(settings)
        self.honours = self._honoured(arguments)
        self._as_text = None
        if "multimodal_data" in self.honours and request.needs_text(checkpoint.folder, self._can):
            self._as_text = checkpoint.tokenizer
        self._api = import_api()
        self._adapters = {}
        for number, adapter in enumerate(read_adapters(settings.lora).values(), 1):
            self._adapters[adapter.name] = lora_request_class()(adapter.name, number, str(adapter.path))
        self._llm = start_llm(self._api, arguments)
        self._statistics = Statistics()
        self.after_step: Callable[[], None] = lambda: None
        self._is_in_step = False
        self._running: dict[asyncio.Task[None], Sink] = {}
        self._loop = asyncio.new_event_loop()
        # `generate_async` runs the media processor, so it must not run on the loop that streams. But a result belongs
        # to the loop that was running when it was made, and LLM wakes only one loop. So one thread makes every call
        # into LLM, and passes for a part of the streaming loop.
        self._caller = ThreadPoolExecutor(1, "llmapi-calls", asyncio._set_running_loop, (self._loop,))
        self._periodic_tasks = [self._loop.create_task(self._watch())]
        if arguments["enable_iter_perf_stats"]:
            self._periodic_tasks.append(self._loop.create_task(self._statistics.follow(self._llm)))
        self._thread = threading.Thread(target=self._loop.run_forever, name="llmapi", daemon=True)
        self._thread.start()

    def submit(self, job: Job, sink: Sink) -> None:
        if job.beam_width != self._beam_width:
            raise wrong_beam_width(job.beam_width, self._beam_width)
        keywords = {}
        if adapter := adapter_of(job, self._adapters):
            keywords["lora_request"] = self._adapters[adapter]
        if "cache_salt" in job.options:
            keywords["cache_salt"] = job.options["cache_salt"]
        inputs = request.prompt_inputs(job, self._as_text)
        # Each sequence is its own request: LLM refuses several greedy ones, and cannot abort one of several.
        sampling = [self._sampling(job, number, "prompt" in inputs) for number in range(job.separate_sequences)]
        for number, params in enumerate(sampling):
            sequence = Sequence(job, sink, number)
            self._caller.submit(self._generate, dict(inputs), keywords | {"sampling_params": params}, sequence)

    def load(self) -> Load:
        return self._statistics.load(len(self._running))

    def close(self) -> None:
        # Calls that are waiting hand their results to the loop first.
        self._caller.submit(lambda: None).result()
        asyncio.run_coroutine_threadsafe(self._end_all(), self._loop).result()
        self._caller.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._llm.shutdown()

    def _honoured(self, arguments: dict[str, Any]) -> frozenset[str]:
        names = SAMPLING_OPTIONS.union(request.PLAIN_FIELDS, ["return_log_probs", "lora_name", "cache_salt"])
        names |= {TOP_COUNT.name}
        if arguments.get("guided_decoding_backend"):
            names |= {"guided_decoding_guide_type", "guided_decoding_guide"}
        # LLM runs the media processor again, which takes its tokenizer.
        if not arguments.get("skip_tokenizer_init"):
            names |= {"multimodal_data"}
        return _ALWAYS_SENT.union(filter(self._can.has, names))

    def _sampling(self, job: Job, sequence: int, prompt_is_text: bool) -> Any:
        fields = request.sampling_fields(job, sequence, self._end_id, self._can)
        if prompt_is_text:
            fields["add_special_tokens"] = False
        bias = request.bias_of(job, self.vocab_size, with_bad_words=self._can.stage < _HEEDS_BAD_WORDS)
        if bias is not None:
            import torch

            fields["embedding_bias"] = torch.tensor(bias, dtype=torch.float32)
        try:
            if guide := request.guide_fields(job):
                fields["guided_decoding"] = guide_class()(**guide)
            return self._api.SamplingParams(**fields)
        except ValueError as error:
            raise RequestError(f"TensorRT-LLM refused the request: {error}") from None

    def _generate(self, inputs: dict[str, Any], keywords: dict[str, Any], sequence: Sequence) -> None:
        if sequence.sink.cancelled():
            sequence.send(last=True)
            return
        try:
            result = self._llm.generate_async(inputs, streaming=sequence.incremental, **keywords)
        except Exception as error:
            # LLM has a RequestError of its own.
            if isinstance(error, ValueError) or type(error).__name__ == "RequestError":
                error = RequestError(f"TensorRT-LLM refused the request: {error}")
            sequence.sink.fail(error)
            return
        self._loop.call_soon_threadsafe(self._follow, result, sequence)

    def _follow(self, result: Any, sequence: Sequence) -> None:
        task = self._loop.create_task(sequence.follow(result, self._note_progress))
        self._running[task] = sequence.sink
        task.add_done_callback(lambda _: self._finish(task, result, sequence))

    def _note_progress(self) -> None:
        """LLM wakes all the results of one step at once, so the step is over on the loop's next turn."""
        self._statistics.count_step()
        if not self._is_in_step:
            self._is_in_step = True
            self._loop.call_soon(self._end_step)

    def _end_step(self) -> None:
        self._is_in_step = False
        self.after_step()

    def _finish(self, task: asyncio.Task[None], result: Any, sequence: Sequence) -> None:
        """Every task ends here, even one that was cancelled before it began."""
        del self._running[task]
        if not sequence.engine_done:
            self._caller.submit(result.abort)
        try:
            if not task.cancelled():
                task.result()
            sequence.send(last=True)
        except Exception as error:
            sequence.sink.fail(_as_refusal(error))

    async def _watch(self) -> None:
        """A request that waits in LLM's queue, or does not stream, has no step at which to notice a cancellation."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for task, sink in list(self._running.items()):
                if sink.cancelled():
                    task.cancel()

    async def _end_all(self) -> None:
        tasks = [*self._periodic_tasks, *self._running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _as_refusal(error: Exception) -> Exception:
    """A guide that LLM cannot compile is the request's fault. It is found only once the request runs."""
    if "Guided decoding error" in str(error):
        return RequestError(f"TensorRT-LLM refused the guide: {error}", fields=["guided_decoding_guide"])
    return error


def import_api() -> Any:
    for name in list(filter(_MPI_JOB_VARIABLE.match, os.environ)):
        del os.environ[name]
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # `serve` may have found a build from source there.
    add_pythonpath()
    try:
        return importlib.import_module("tensorrt_llm")
    except ImportError as error:
        raise TritokError(
            f"The llmapi backend cannot import tensorrt_llm ({error}). "
            "Serve in NVIDIA's TensorRT-LLM image with a GPU, or install tritok's `llmapi` extra."
        ) from None


def start_llm(api: Any, arguments: dict[str, Any]) -> Any:
    model = arguments["model"]
    try:
        # It turns dictionaries, such as `speculative_config`, into the classes that LLM insists on.
        if convert := _find("llmapi.llm_utils", "update_llm_args_with_extra_dict"):
            arguments = convert({}, dict(arguments))
        return api.LLM(**arguments)
    except Exception as error:
        raise TritokError(
            f"tensorrt_llm.LLM did not start ({type(error).__name__}: {one_line(str(error), 400)}). "
            f"Check the checkpoint {model}, and --llm-args."
        ) from error


def guide_class() -> Any:
    return _find("llmapi", "GuidedDecodingParams") or _find("sampling_params", "GuidedDecodingParams")


def lora_request_class() -> Any:
    return importlib.import_module("tensorrt_llm.executor.request").LoRARequest


def _find(module: str, name: str) -> Any:
    """None on a release that lacks it."""
    try:
        return getattr(importlib.import_module(f"tensorrt_llm.{module}"), name, None)
    except ImportError:
        return None


class Statistics:
    """Use it on one event loop. `load` may be called from any thread."""

    def __init__(self) -> None:
        self._steps = 0
        self._latest: Mapping[str, Any] = {}

    def count_step(self) -> None:
        self._steps += 1

    def load(self, open_requests: int) -> Load:
        # An idle LLM writes no record, so its last one is out of date.
        if not open_requests:
            return Load(steps=self._steps)
        record = self._latest
        active = record.get("numActiveRequests") or 0
        # An active request is not scheduled while the KV cache has no room for it.
        running = (record.get("inflightBatchingStats") or {}).get("numScheduledRequests", active)
        waiting = (record.get("numQueuedRequests") or 0) + max(active - running, 0)
        cache = record.get("kvCacheStats") or {}
        cache_use = (cache.get("usedNumBlocks") or 0) / (cache.get("maxNumBlocks") or 1)
        return Load(self._steps, open_requests, running, waiting, cache_use)

    async def follow(self, llm: Any) -> None:
        loop = asyncio.get_running_loop()
        # On some releases the call blocks, and on others it makes a queue for the loop that seems to be running.
        caller = ThreadPoolExecutor(1, "llmapi-statistics", asyncio._set_running_loop, (loop,))
        has_warned = False
        try:
            while True:
                try:
                    records = await loop.run_in_executor(caller, lambda: llm.get_stats_async(timeout=_WAIT_SECONDS))
                    async for record in records:
                        self._latest = record
                        self.count_step()
                except Exception as error:
                    if not has_warned:
                        log.warning("warning: LLM's statistics cannot be read, so its load is not known: %r", error)
                    has_warned = True
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            caller.shutdown(wait=False)
