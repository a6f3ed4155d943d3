"""A job -> the arguments of `LLM.generate_async`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.contract.abilities import Abilities
from tritok.contract.media_tensor import llm_inputs
from tritok.contract.tensors import TOP_COUNT
from tritok.contract.values import INT32_MAX
from tritok.engines.job import Array, Job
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
_GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar", "structural_tag": "structural_tag"}


def prompt_inputs(job: Job, as_text: Tokenizer | None = None) -> dict[str, Any]:
    """The argument `inputs`. With the tokenizer `as_text`, a prompt without media goes to LLM as text."""
    media = {}
    if "multimodal_data" in job.options:
        media = llm_inputs(job.options["multimodal_data"])
    ids = job.ids.tolist()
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
    return can.stage < (1, 4) and isinstance(rope, dict) and "mrope_section" in rope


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
