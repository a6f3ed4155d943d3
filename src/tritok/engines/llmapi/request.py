"""A job -> the arguments of `LLM.generate_async`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tritok.engines.job import Array, Job
from tritok.engines.media import llm_inputs
from tritok.errors import RequestError, show

# Options that `SamplingParams` takes as they are: the engine's name, and its own.
PLAIN_FIELDS = {
    "min_tokens": "min_tokens",
    "min_p": "min_p",
    "len_penalty": "length_penalty",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}


def prompt_inputs(job: Job) -> dict[str, Any]:
    """The argument `inputs`."""
    media = llm_inputs(job.options["multimodal_data"]) if "multimodal_data" in job.options else {}
    return {"prompt_token_ids": job.ids.tolist(), **media}


def sampling_fields(job: Job, sequence: int, default_end_id: int) -> dict[str, Any]:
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
    if stops := [word[0] for word in job.stop_words if len(word) == 1]:
        fields["stop_token_ids"] = stops
    if any(len(word) > 1 for word in job.bad_words):
        raise RequestError(
            "The llmapi backend cannot honour bad_words of several tokens (bad_words_list). "
            "Give words that are one token, both with and without a leading space, or use logit_bias.",
            fields=["bad_words"],
        )
    if job.bad_words:
        fields["bad_token_ids"] = [word[0] for word in job.bad_words]
    if "return_log_probs" in options:
        fields["logprobs"] = 1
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
    if job.beam_width > 1:
        raise RequestError("The llmapi backend cannot honour guided_decoding_guide_type together with beam_width.")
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
        bias = np.zeros(vocab_size, dtype=np.float32) if bias is None else bias.copy()
        bias[[word[0] for word in job.bad_words]] = -np.inf
    return bias
