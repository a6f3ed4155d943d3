"""One loop steps every request, two tokens at a time. It needs its worker, and notices nothing when that is gone."""

import copy
import os
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

from .._double import BROKEN, SLOW, SLOW_TO_SUBMIT, STALLS, record, since
from .._sampler import Sampler
from . import RequestError
from .result import CompletionOutput, RequestOutput

TOKENS_A_BLOCK = 4
VARIABLES = ("OMPI", "PMIX", "TRTLLM")


class Request:
    def __init__(self, prompt, params, sampler, has_positions, streaming, breaks_forward=False):
        self.breaks_forward = breaks_forward
        self.prompt, self.params, self.has_positions = prompt, params, has_positions
        self.outputs = [CompletionOutput(n) for n in range(params.n)]
        if params.prompt_logprobs is not None and since("1.4.0rc0"):
            # Each place scores the token that follows it, and so the last one scores the first of the reply.
            self.outputs[0].prompt_logprobs = [
                {token + n: SimpleNamespace(logprob=-0.5 - n) for n in range(params.prompt_logprobs or 1)}
                for token in [*prompt[1:], prompt[1]]
            ]
        self.read = [0] * params.n
        self.generator = sampler.generator_for(params)
        self.aborted = False
        self.due = time.monotonic()
        self.result = RequestOutput(self, streaming)

    @property
    def ended(self):
        return all(output.finish_reason for output in self.outputs)


class Executor:
    def __init__(self, arguments, window, cache_tokens):
        self.sampler = Sampler(arguments)
        self.records = deque(maxlen=1000)
        self._arguments, self._window, self._cache_tokens = arguments, window, cache_tokens
        self._queued, self._active = deque(), []
        self._woken = threading.Event()
        # The model runs in a process that MPI spawns, even on one GPU.
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-m", "mpi4py.futures.server"]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        record(
            "worker", pid=self._worker.pid, environment={k: v for k, v in os.environ.items() if k.startswith(VARIABLES)}
        )
        self._forward()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, request):
        self._queued.append(request)
        self._woken.set()

    def shutdown(self):
        self._worker.kill()

    def _forward(self):
        try:
            os.write(self._worker.stdin.fileno(), b".")
            alive = os.read(self._worker.stdout.fileno(), 1)
        except OSError:
            alive = False
        if not alive:
            threading.Event().wait()

    def _run(self):
        """An exception ends the loop, and nobody is told."""
        while True:
            if not self._active and not self._queued:
                self._woken.wait()
            self._woken.clear()
            self._admit()
            self._forward()
            if message := self._exception_of_step():
                for request in list(self._active):
                    self._fail(request, message)
                return
            if len({request.has_positions for request in self._active}) > 1:
                for request in list(self._active):
                    self._fail(request, "The size of tensor a must match the size of tensor b")
            for request in list(self._active):
                self._step(request)
            self._write_record()
            if all(request.due > time.monotonic() for request in self._active):
                time.sleep(0.02)

    def _exception_of_step(self):
        """One in the forward pass or the sampler fails every active request, and ends the loop."""
        if any(request.breaks_forward for request in self._active):
            return "layer_idx is required for lora"
        scores_beams = any(request.params.use_beam_search and request.params.logprobs for request in self._active)
        if self.sampler.is_cpp and scores_beams and len(self._active) > 1:
            return "Beam search is not supported for multiple prompts and logprobs"
        return ""

    def _reserved(self, requests):
        return sum(min(len(request.prompt) + request.params.max_tokens, self._window) for request in requests)

    def _admit(self):
        """The default scheduler takes a request only if its prompt and all its max_tokens fit."""
        while self._queued and self._reserved([*self._active, self._queued[0]]) <= self._cache_tokens:
            if len(self._active) == self._arguments.max_batch_size:
                return
            request = self._queued.popleft()
            self._active.append(request)
            try:
                self._validate(request.params)
            except ValueError as error:
                if not since("1.2.0rc4"):
                    raise
                self._fail(request, str(error))

    def _validate(self, params):
        self.sampler.validate(params)
        width = 1
        if params.use_beam_search:
            width = params.best_of
        if width != self._arguments.max_beam_width:
            raise ValueError(f"Request beam width {width} is not equal to max_beam_width")
        if guide := params.guided_decoding:
            try:
                _compile(guide)
            except RuntimeError as error:
                raise ValueError(f"Guided decoding error: {error}") from None
            # With every token banned, the sampler asserts on the device. Past its end, a guide throws.
            if params.min_tokens or params.bad_token_ids or params.ignore_eos:
                self._worker.kill()

    def _fail(self, request, message):
        self._active.remove(request)
        request.result.deliver(RequestError(message), True)

    def _step(self, request):
        params = request.params
        if request.due > time.monotonic() and not request.aborted:
            return
        if params.seed == BROKEN and request.outputs[0].token_ids:
            self._fail(request, "the executor failed")
            return
        request.due = time.monotonic() + {SLOW: 60, SLOW_TO_SUBMIT: 0.2}.get(params.seed, 0)
        for output in request.outputs * 2:
            if not output.finish_reason:
                self._add_token(request, output)
        if params.seed == STALLS and len(request.outputs[0].token_ids) >= 10:
            request.due = time.monotonic() + 60
        if request.ended:
            self._active.remove(request)
        request.result.deliver(copy.deepcopy(request.outputs), request.ended)

    def _add_token(self, request, output):
        params = request.params
        token, log_probs = self.sampler.choose(request, output.index)
        stops = not params.ignore_eos and token in (params.stop_token_ids or ())
        if not stops or params.include_stop_str_in_output:
            output.token_ids.append(token)
            if log_probs:
                output.logprobs.append(log_probs)
        if request.aborted:
            output.finish_reason = "cancelled"
        elif stops or (token == params.end_id and not params.ignore_eos):
            output.finish_reason = "stop"
        elif len(output.token_ids) >= min(params.max_tokens, self._window - len(request.prompt)):
            output.finish_reason = "length"

    def _write_record(self):
        if self._arguments.enable_iter_perf_stats:
            blocks = {"usedNumBlocks": self._reserved(self._active), "maxNumBlocks": self._cache_tokens}
            self.records.append(
                {
                    "numQueuedRequests": len(self._queued),
                    "numActiveRequests": len(self._active),
                    "kvCacheStats": {name: tokens // TOKENS_A_BLOCK for name, tokens in blocks.items()},
                }
            )


def _compile(guide):
    import xgrammar

    if guide.regex:
        xgrammar.Grammar.from_regex(guide.regex)
    if guide.json:
        xgrammar.Grammar.from_json_schema(guide.json)
    if guide.grammar:
        xgrammar.Grammar.from_ebnf(guide.grammar)
    if guide.structural_tag:
        xgrammar.Grammar.from_structural_tag(guide.structural_tag)
