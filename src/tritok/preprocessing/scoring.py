"""Decides what the engine is asked for, so that `logprobs` and `top_logprobs` can be answered."""

from __future__ import annotations

from dataclasses import dataclass

from tritok.contract.prompt import Prompt
from tritok.contract.tensors import SCORE_PROMPT, TOP_COUNT
from tritok.errors import RequestError
from tritok.preprocessing.request import Request
from tritok.settings import MIB

_MOST_LOGITS_BYTES = 512 * MIB
# With any of these, the token that a greedy request gets need not be the model's likeliest.
_STEERING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "guided_decoding_guide_type")


@dataclass(frozen=True)
class Scorer:
    """What an engine can say beyond the log-probability of each token that it chooses."""

    # How to get the likeliest tokens at each place, and the prompt's own log-probabilities; empty where it has them.
    lacks_top: str = ""
    lacks_prompt: str = ""
    # It gives only logits, from which `serving` works both out.
    by_logits: bool = False


def plan_scores(request: Request, prompt: Prompt, scorer: Scorer) -> None:
    """Raises `RequestError`."""
    if not request.logprobs:
        return
    if request.beam_width > 1:
        raise _refusal("logprobs", "logprobs cannot be used with beam_width. Use return_log_probs.")
    plan = prompt.reply
    plan.logprobs, plan.top_logprobs = True, request.top_logprobs
    wanted: dict[str, int] = {"return_log_probs": True}
    if not request.exclude_input_in_output:
        wanted |= _for_prompt(prompt, scorer)
    if request.top_logprobs:
        wanted |= _for_top(prompt, scorer)
    prompt.scoring_options = [name for name in wanted if name not in prompt.options]
    prompt.options |= wanted


def _for_prompt(prompt: Prompt, scorer: Scorer) -> dict[str, int]:
    if scorer.lacks_prompt:
        message = "This engine cannot give logprobs for the prompt, which exclude_input_in_output asks for."
        message += f" Leave one out, or {scorer.lacks_prompt}."
        raise RequestError(message, "unsupported", fields=["exclude_input_in_output", "logprobs"])
    if prompt.media or prompt.decoder_ids or prompt.ids.max() >= prompt.vocab_size:
        raise _refusal("logprobs", "logprobs for the prompt need a prompt of plain text, for a decoder-only model.")
    prompt.reply.scores_prompt = True
    # Clients that score a prompt drop the last token listed, so even a reply that ends at once must list one. An
    # engine leaves its end id out, and a stop word in.
    if prompt.end_id >= 0 and not prompt.options.keys() & {"min_tokens", "guided_decoding_guide_type"}:
        prompt.stop_words = [*prompt.stop_words, [prompt.end_id]]
        prompt.options["end_id"] = -1
    if scorer.by_logits:
        _check_logits("logprobs", len(prompt.ids), prompt)
        return {"return_context_logits": True}
    return {SCORE_PROMPT.name: True}


def _for_top(prompt: Prompt, scorer: Scorer) -> dict[str, int]:
    if not scorer.lacks_top and not scorer.by_logits:
        return {TOP_COUNT.name: prompt.reply.top_logprobs}
    is_steered = prompt.biases or prompt.bad_words or prompt.options.keys() & _STEERING
    if prompt.reply.top_logprobs == 1 and prompt.options.get("runtime_top_k") == 1 and not is_steered:
        prompt.reply.chooses_likeliest = True
        return {}
    if scorer.lacks_top:
        raise _refusal(
            "top_logprobs",
            "This engine cannot honour top_logprobs, but for 1 in a greedy request without penalties. "
            f"Set it to 0, or {scorer.lacks_top}.",
        )
    _check_logits("top_logprobs", prompt.reply.max_tokens, prompt)
    return {"return_generation_logits": True}


def _check_logits(name: str, tokens: int, prompt: Prompt) -> None:
    most = _MOST_LOGITS_BYTES // (4 * prompt.vocab_size * prompt.sequences)
    if tokens > most:
        message = f"For {name}, this engine sends all logits: those of at most {most} tokens, and this needs {tokens}."
        raise RequestError(f"{message} Ask about fewer tokens.", "limit", fields=[name])


def _refusal(name: str, message: str) -> RequestError:
    return RequestError(message, "unsupported", fields=[name])
