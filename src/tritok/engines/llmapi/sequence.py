"""LLM's outputs for one request -> chunks as NVIDIA's engine backend sends them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tritok.contract.tensors import CACHED_TOKENS, CUT_SHORT, TOP_COUNT
from tritok.engines.job import Chunk, Job, Sink
from tritok.errors import EngineError, RequestError


class Sequence:
    def __init__(self, job: Job, sink: Sink, number: int) -> None:
        self.sink, self._job, self._number = sink, job, number
        self._searches = job.beam_width > 1
        # LLM matches stop words of one token only, and none with ignore_eos or min_tokens. The rest are matched here.
        watches = any(len(word) > 1 or job.end_id < 0 or job.min_tokens for word in job.stop_words)
        self.incremental = (job.streaming or watches) and not self._searches
        self.engine_done = False
        count = 1
        if self._searches:
            count = job.sequences
        self._beams: list[list[int]] = [[] for _ in range(count)]
        self._log_probs: list[list[float]] = [[] for _ in range(count)]
        self._top_count = job.options.get(TOP_COUNT.name, 0)
        # The likeliest ids in each place of the first beam, with their log-probabilities.
        self._top: list[list[tuple[int, float]]] = []
        self._cached_tokens: int | None = None
        self._cut_short = [False] * count
        self._sent = 0

    async def follow(self, result: Any, on_progress: Callable[[], None]) -> None:
        if not self.incremental:
            await result.aresult()
            on_progress()
            self._take(result)
        else:
            async for step in result:
                on_progress()
                if self._take(step) or self.sink.cancelled():
                    return
                if self._job.streaming and len(self._beams[0]) > self._sent:
                    self.send(last=False)
        self.engine_done = True

    def _take(self, result: Any) -> bool:
        """Appends the new tokens. True when the sequence has ended."""
        outputs = result.outputs
        if not self._sent:
            self._cached_tokens = getattr(result, "cached_tokens", None)
        self.engine_done = all(output.finish_reason for output in outputs)
        stopped = False
        for beam, output in enumerate(outputs[: len(self._beams)]):
            if output.finish_reason in ("timeout", "cancelled"):
                raise EngineError(f"TensorRT-LLM ended the request early, with the reason {output.finish_reason}.")
            stopped = self._take_tokens(beam, output)
            if output.finish_reason == "length" and not stopped:
                self._cut_short[beam] = len(self._beams[beam]) < self._job.max_tokens
        return stopped or self.engine_done

    def _take_tokens(self, beam: int, output: Any) -> bool:
        """True at the end id or a stop word."""
        ids = self._beams[beam]
        for token in map(int, output.token_ids[len(ids) :]):
            if token == self._job.end_id:
                return True
            if "return_log_probs" in self._job.options:
                self._log_probs[beam].append(_log_prob(output, len(ids), token))
            if self._top_count and beam == 0:
                self._top.append(_likeliest(output.logprobs[len(ids)], self._top_count))
            ids.append(token)
            if self._job.hits_stop_word(ids):
                return True
        return False

    def send(self, last: bool) -> None:
        start, self._sent = self._sent, len(self._beams[0])
        chunk = Chunk([ids[start:] for ids in self._beams], self._number)
        if "return_log_probs" in self._job.options:
            width = max(map(len, self._log_probs))
            padded = [values[start:] + [0.0] * (width - len(values)) for values in self._log_probs]
            chunk.extras["output_log_probs"] = np.array(padded, dtype=np.float32)
            chunk.extras["cum_log_probs"] = np.array([sum(values) for values in self._log_probs], dtype=np.float32)
        if self._top_count:
            top = np.array(self._top[start:], dtype=np.float64).reshape(-1, self._top_count, 2)
            chunk.extras["top_log_prob_ids"] = top[..., 0].astype(np.int32)
            chunk.extras["top_log_probs"] = top[..., 1].astype(np.float32)
        if self._cached_tokens is not None and not start:
            chunk.extras[CACHED_TOKENS.name] = np.array([self._cached_tokens], dtype=np.int32)
        if any(self._cut_short):
            chunk.extras[CUT_SHORT.name] = np.array(self._cut_short)
        self.sink.send(chunk, last)


def _likeliest(entry: dict[int, Any], count: int) -> list[tuple[int, float]]:
    """An entry may also hold the token that was chosen, however unlikely."""
    pairs = sorted(((token, float(value.logprob)) for token, value in entry.items()), key=lambda pair: -pair[1])
    return (pairs + [(-1, 0.0)] * count)[:count]


def _log_prob(output: Any, position: int, token: int) -> float:
    """An entry is a number, or maps the likeliest ids to theirs."""
    entry = None
    if position < len(output.logprobs or ()):
        entry = output.logprobs[position]
    if isinstance(entry, dict):
        entry = entry.get(token)
    if entry is None:
        raise RequestError(
            "This TensorRT-LLM gave no log-probability for a token it chose. Leave out return_log_probs."
        )
    return float(getattr(entry, "logprob", entry))
