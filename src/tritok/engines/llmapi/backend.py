"""Runs jobs on `tensorrt_llm.LLM`, from one asyncio thread."""

import asyncio
import contextlib
import importlib
import logging
import os
import re
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.model import Checkpoint
from tritok.contract.abilities import FINAL
from tritok.contract.backends import LLMAPI
from tritok.contract.llm_args import check_beam_log_probs, fixed_beam_width, llm_abilities, wrong_beam_width
from tritok.contract.llm_families import llm_family
from tritok.contract.tensors import SCORE_PROMPT, TOP_COUNT
from tritok.engines.async_runner import AsyncRunner
from tritok.engines.job import SAMPLING_OPTIONS, Job, Sink, adapter_of
from tritok.engines.llmapi import request
from tritok.engines.llmapi.arguments import llm_arguments
from tritok.engines.llmapi.request import Sequence
from tritok.errors import RequestError, TritokError, one_line
from tritok.settings import Settings
from tritok.support.parsing import add_pythonpath

# Until some time in 1.3's previews, the PyTorch sampler accepted bad_token_ids and ignored them.
_HEEDS_BAD_WORDS = (1, 3, FINAL)
# These come with every request, whether or not its client asked for them. Preprocessing can tell, and refuses them.
_ALWAYS_SENT = frozenset(("seed", "runtime_top_k"))

# If Triton was started by mpirun, these would make LLM's own workers take themselves for ranks of that job. Those
# that say where Open MPI is installed, or what to call this host, must stay.
_MPI_JOB_VARIABLE = re.compile(
    r"(?!\w*PREFIX$)(OMPI_(?!MCA_|ALLOW_|VERSION)|OMPI_MCA_orte_|ORTE_|PMIX_(?!MCA_|HOSTNAME$)|PMI_)"
)
_ENVIRONMENT = {
    # Open MPI would bind each worker to one core.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_inherit": "1",
    # Only its log says that it has lowered the window. `serve` reads that.
    "TLLM_LOG_LEVEL": "INFO",
    # Open MPI 5 cannot start workers on a host whose name is longer than 32 characters, as many pods' are.
    "PMIX_HOSTNAME": socket.gethostname().partition(".")[0][:31],
    # From 1.3, LLM would report its usage to NVIDIA.
    "TRTLLM_NO_USAGE_STATS": "1",
}

log = logging.getLogger(__name__)

# How long LLM waits for the next record, and the pause before it is asked again.
_WAIT_SECONDS, _PAUSE_SECONDS = 2.0, 0.2


class LlmApiBackend(AsyncRunner):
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
        self._added_bos = None
        if llm_family(checkpoint.folder.config).processor_adds_bos:
            self._added_bos = next(iter(checkpoint.tokenizer.prefix), None)
        self._llm_args = settings.llm_args
        self._api = import_api()
        self._adapters = {}
        for number, adapter in enumerate(read_adapters(settings.lora).values(), 1):
            self._adapters[adapter.name] = lora_request_class()(adapter.name, number, str(adapter.path))
        self._llm = start_llm(self._api, arguments)
        super().__init__()
        # `generate_async` runs the media processor, so it must not run on the loop that streams. But a result belongs
        # to the loop that was running when it was made, and LLM wakes only one loop. So one thread makes every call
        # into LLM, and passes for a part of the streaming loop.
        self._caller = ThreadPoolExecutor(1, "llmapi-calls", asyncio._set_running_loop, (self._loop,))
        self._to_abort: deque[Any] = deque()
        if arguments["enable_iter_perf_stats"]:
            self._repeat(self._follow_statistics())

    def submit(self, job: Job, sink: Sink) -> None:
        if job.beam_width != self._beam_width:
            raise wrong_beam_width(job.beam_width, self._beam_width)
        if job.beam_width > 1 and "return_log_probs" in job.options:
            check_beam_log_probs(self._can, self._llm_args)
        keywords = {}
        if adapter := adapter_of(job, self._adapters):
            keywords["lora_request"] = self._adapters[adapter]
        if "cache_salt" in job.options:
            keywords["cache_salt"] = job.options["cache_salt"]
        inputs = request.prompt_inputs(job, self._as_text, self._added_bos)
        # Each sequence is its own request: LLM refuses several greedy ones, and cannot abort one of several.
        sampling = [self._sampling(job, number, "prompt" in inputs) for number in range(job.separate_sequences)]
        for number, params in enumerate(sampling):
            sequence = Sequence(job, sink, number)
            self._caller.submit(self._generate, dict(inputs), keywords | {"sampling_params": params}, sequence)

    def close(self) -> None:
        # Calls that are waiting hand their results to the loop first.
        self._caller.submit(lambda: None).result()
        self._end_tasks()
        self._caller.shutdown()
        self._stop_loop()
        self._llm.shutdown()

    def _honoured(self, arguments: dict[str, Any]) -> frozenset[str]:
        names = SAMPLING_OPTIONS.union(request.PLAIN_FIELDS, ["return_log_probs", "lora_name", "cache_salt"])
        names |= {TOP_COUNT.name, SCORE_PROMPT.name}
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
        self._abort_waiting()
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

    def _abort_waiting(self) -> None:
        """An abort goes ahead of waiting requests. It has no thread of its own, since LLM's socket is not for two."""
        while self._to_abort:
            with contextlib.suppress(Exception):
                self._to_abort.popleft().abort()

    def _follow(self, result: Any, sequence: Sequence) -> None:
        def abort_if_running() -> None:
            if not sequence.engine_done:
                self._to_abort.append(result)
                self._caller.submit(self._abort_waiting)

        self._start_sequence(sequence.follow(result, self._note_progress), sequence, abort_if_running)

    async def _follow_statistics(self) -> None:
        # On some releases the call blocks, and on others it makes a queue for the loop that seems to be running.
        caller = ThreadPoolExecutor(1, "llmapi-statistics", asyncio._set_running_loop, (self._loop,))
        ask = partial(self._llm.get_stats_async, timeout=_WAIT_SECONDS)
        has_warned = False
        try:
            while True:
                try:
                    async for record in await self._loop.run_in_executor(caller, ask):
                        self._note_record(record)
                except Exception as error:
                    if not has_warned:
                        log.warning("warning: LLM's statistics cannot be read, so its load is not known: %r", error)
                    has_warned = True
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            caller.shutdown(wait=False)


def import_api() -> Any:
    for name in list(filter(_MPI_JOB_VARIABLE.match, os.environ)):
        del os.environ[name]
    for name, value in _ENVIRONMENT.items():
        os.environ[name] = os.environ.get(name) or value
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
