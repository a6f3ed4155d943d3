"""One request to `LLM.generate_async`: a job as its arguments, and its outputs as NVIDIA's backend would send them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.contract.abilities import FINAL, Abilities
from tritok.contract.media_tensor import llm_inputs
from tritok.contract.tensors import CACHED_TOKENS, CUT_SHORT, SCORE_PROMPT, TOP_COUNT
from tritok.contract.values import INT32_MAX
from tritok.engines.job import Array, Chunk, Job, Sink
from tritok.errors import EngineError, RequestError, show

# Options that `SamplingParams` takes as they are: the engine's name, and its own.
PLAIN_FIELDS = {
    "min_tokens": "min_tokens",
    "min_p": "min_p",
    "len_penalty": "length_penalty",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar", "structural_tag": "structural_tag"}


def prompt_inputs(job: Job, as_text: Tokenizer | None = None, added_bos: int | None = None) -> dict[str, Any]:
    """The argument `inputs`. With the tokenizer `as_text`, a prompt without media goes to LLM as text.

    `added_bos` is the id that LLM's media processor puts before every prompt.
    """
    media, ids = {}, job.ids.tolist()
    if "multimodal_data" in job.options:
        media = llm_inputs(job.options["multimodal_data"])
        if ids[0] == added_bos:
            del ids[0]
    if media or as_text is None:
        return {"prompt_token_ids": ids, **media}
    text = as_text.decode(ids)
    if as_text.encode(text).tolist() != ids:
        raise RequestError(
            "For this model, TensorRT-LLM takes the prompt as text, and would read it as other tokens. Remove the "
            "control strings from the text of messages, or send text in place of prompt_ids.",
            "unsupported",
        )
    return {"prompt": text}


def needs_text(folder: Folder, can: Abilities) -> bool:
    """Whether bare ids would get no mRoPE positions, and so break any batch that also holds an image."""
    rope = folder.model_value("rope_scaling", "rope_parameters")
    return can.stage < (1, 3, FINAL) and isinstance(rope, dict) and "mrope_section" in rope


def sampling_fields(job: Job, sequence: int, default_end_id: int, can: Abilities) -> dict[str, Any]:
    """The plain fields of `SamplingParams`. Sampling is explicit: what unset means differs by release."""
    options = job.options
    fields: dict[str, Any] = {field: options[name] for name, field in PLAIN_FIELDS.items() if name in options}
    fields.update(
        max_tokens=job.max_tokens,
        # It is mandatory, even where it is ignored.
        end_id=default_end_id if job.end_id < 0 else job.end_id,
        ignore_eos=job.end_id < 0,
        detokenize=False,
        include_stop_str_in_output=True,
    )
    if job.pad_id >= 0:
        fields["pad_id"] = job.pad_id
    # LLM's min_tokens holds back only the end id.
    if job.stop_ids and not job.min_tokens:
        fields["stop_token_ids"] = job.stop_ids
    if any(len(word) > 1 for word in job.bad_words):
        raise RequestError(
            "The llmapi backend cannot honour bad_words of several tokens (bad_words_list). "
            "Give words that are one token, both with and without a leading space, or use logit_bias.",
            fields=["bad_words"],
        )
    if job.bad_words:
        fields["bad_token_ids"] = [word[0] for word in job.bad_words]
    if ("presence_penalty" in options or "frequency_penalty" in options) and can.has("penalties_without_prompt"):
        fields["prompt_ignore_length"] = len(job.ids)
        if "multimodal_data" in options:
            # LLM makes such a prompt longer, and clamps this to its length.
            fields["prompt_ignore_length"] = INT32_MAX
    if "return_log_probs" in options:
        fields["logprobs"] = options.get(TOP_COUNT.name, 1)
    if SCORE_PROMPT.name in options:
        fields["prompt_logprobs"] = options.get(TOP_COUNT.name, 0)
    if "seed" in options:
        fields["seed"] = (options["seed"] + sequence) % 2**64
    temperature = options.get("temperature", 1.0)
    if job.beam_width > 1:
        return fields | {
            "use_beam_search": True,
            "best_of": job.beam_width,
            "n": job.sequences,
            "temperature": temperature or 1.0,
        }
    if job.greedy or not temperature:
        return fields | {"top_k": 1, "temperature": 1.0}
    top_k, top_p = options.get("runtime_top_k", 0), options.get("runtime_top_p") or 1.0
    return fields | {"top_k": top_k, "top_p": top_p, "temperature": temperature}


def guide_fields(job: Job) -> dict[str, Any]:
    """The fields of `GuidedDecodingParams`; empty without a guide."""
    kind, guide = (job.options.get(f"guided_decoding_{name}", "") for name in ("guide_type", "guide"))
    if not kind and not guide:
        return {}
    # Preprocessing has refused these already, unless the client calls the engine itself. Each can end LLM's worker.
    for name, is_given in (
        ("beam_width", job.beam_width > 1),
        ("an end_id of -1", job.end_id < 0),
        ("min_tokens", job.options.get("min_tokens")),
        ("bad_words_list", job.bad_words),
    ):
        if is_given:
            raise RequestError(f"The llmapi backend cannot honour guided_decoding_guide_type together with {name}.")
    if kind == "json":
        return {"json_object": True}
    if kind not in _GUIDE_FIELDS or not guide:
        raise RequestError(
            f"guided_decoding_guide_type is {show(kind)}. Use json, or one of {', '.join(_GUIDE_FIELDS)} with a guide."
        )
    return {_GUIDE_FIELDS[kind]: guide}


def bias_of(job: Job, vocab_size: int, with_bad_words: bool) -> Array | None:
    bias: Array | None = job.options.get("embedding_bias")
    if job.bad_words and with_bad_words:
        if bias is None:
            bias = np.zeros(vocab_size, dtype=np.float32)
        bias = bias.copy()
        bias[[word[0] for word in job.bad_words]] = -np.inf
    return bias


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
        self._prompt_scores: dict[str, Array] = {}
        self._cached_tokens: int | None = None
        self._cut_short = [False] * count
        self._sent = 0

    async def follow(self, result: Any, on_progress: Callable[[], None]) -> None:
        if not self.incremental:
            await result.aresult()
            on_progress()
            self.take(result)
        else:
            async for step in result:
                on_progress()
                if self.take(step) or self.sink.cancelled():
                    return
                self.send_new()
        self.engine_done = True

    def take(self, result: Any) -> bool:
        """Appends the new tokens. True when the sequence has ended."""
        outputs = result.outputs
        if not self._sent:
            self._cached_tokens = getattr(result, "cached_tokens", None)
        if SCORE_PROMPT.name in self._job.options and not self._prompt_scores:
            self._prompt_scores = _prompt_scores(outputs[0], self._job.ids[1:].tolist(), self._top_count)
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
                self._log_probs[beam].append(_log_prob(output.logprobs, len(ids), token))
            if self._top_count and beam == 0:
                self._top.append(_likeliest(output.logprobs[len(ids)], self._top_count))
            ids.append(token)
            if self._job.hits_stop_word(ids):
                return True
        return False

    def send_new(self) -> None:
        """Sends a stream the tokens that it has not had."""
        if self._job.streaming and len(self._beams[0]) > self._sent:
            self.send(last=False)

    def send(self, last: bool) -> None:
        start, self._sent = self._sent, len(self._beams[0])
        chunk = Chunk([ids[start:] for ids in self._beams], self._number)
        if "return_log_probs" in self._job.options:
            width = max(map(len, self._log_probs))
            padded = [values[start:] + [0.0] * (width - len(values)) for values in self._log_probs]
            chunk.extras["output_log_probs"] = np.array(padded, dtype=np.float32)
            chunk.extras["cum_log_probs"] = np.array([sum(values) for values in self._log_probs], dtype=np.float32)
        if self._top_count:
            chunk.extras |= _top_arrays("", self._top[start:], self._top_count)
        if not start:
            chunk.extras |= self._prompt_scores
        if self._cached_tokens is not None and not start:
            chunk.extras[CACHED_TOKENS.name] = np.array([self._cached_tokens], dtype=np.int32)
        if any(self._cut_short):
            chunk.extras[CUT_SHORT.name] = np.array(self._cut_short)
        self.sink.send(chunk, last)


def _prompt_scores(output: Any, ids: list[int], top_count: int) -> dict[str, Array]:
    """`ids` is the prompt without its first token, which has no score."""
    entries = output.prompt_logprobs
    values = [_log_prob(entries, position, token) for position, token in enumerate(ids)]
    scores = {"prompt_log_probs": np.array(values, dtype=np.float32)}
    if top_count:
        scores |= _top_arrays("prompt_", [_likeliest(entries[n], top_count) for n in range(len(ids))], top_count)
    return scores


def _top_arrays(prefix: str, places: list[list[tuple[int, float]]], count: int) -> dict[str, Array]:
    top = np.array(places, dtype=np.float64).reshape(-1, count, 2)
    return {
        f"{prefix}top_log_prob_ids": top[..., 0].astype(np.int32),
        f"{prefix}top_log_probs": top[..., 1].astype(np.float32),
    }


def _likeliest(entry: dict[int, Any], count: int) -> list[tuple[int, float]]:
    """An entry may also hold the token that was chosen, however unlikely."""
    pairs = sorted(((token, float(value.logprob)) for token, value in entry.items()), key=lambda pair: -pair[1])
    return (pairs + [(-1, 0.0)] * count)[:count]


def _log_prob(entries: Any, position: int, token: int) -> float:
    """An entry is a number, or maps the likeliest ids to theirs."""
    entry = None
    if position < len(entries or ()):
        entry = entries[position]
    if isinstance(entry, dict):
        entry = entry.get(token)
    if entry is None:
        raise RequestError("This TensorRT-LLM gave no log-probability for a token. Leave out return_log_probs.")
    return float(getattr(entry, "logprob", entry))
