"""The engine's outputs -> a `Score` for each token."""

from collections.abc import Mapping, Sequence

import numpy as np

from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.errors import EngineError
from tritok.postprocessing.tokens import Score
from tritok.serving.tensors import Array


def reply_scores(ids: Sequence[int], outputs: Mapping[str, Array], plan: ReplyPlan) -> list[Score]:
    """For one response's new ids. Its `output_log_probs` hold only theirs."""
    if not len(ids):
        return []
    if "generation_logits" in outputs and plan.top_logprobs:
        return _from_logits(ids, outputs["generation_logits"][0, 0], plan.top_logprobs)
    values = _output(outputs, "output_log_probs", len(ids), axis=2)[0, 0].tolist()
    if plan.chooses_likeliest:
        return [Score(value, [(token, value)]) for token, value in zip(ids, values, strict=False)]
    return _with_top(values[: len(ids)], outputs, "", plan)


def prompt_scores(prompt: Prompt, outputs: Mapping[str, Array]) -> list[Score]:
    """A token is scored by the logits of the place before it."""
    following = prompt.ids[1:].tolist()
    if "prompt_log_probs" in outputs:
        scores = _with_top(outputs["prompt_log_probs"][0].tolist(), outputs, "prompt_", prompt.reply)
    else:
        logits = _output(outputs, "context_logits", len(prompt.ids), axis=1)[0]
        scores = _from_logits(following, logits, prompt.reply.top_logprobs)
    return [Score(None), *scores]


def _with_top(values: list[float], outputs: Mapping[str, Array], prefix: str, plan: ReplyPlan) -> list[Score]:
    if not plan.top_logprobs or not values:
        return [Score(value) for value in values]
    top_ids = _output(outputs, f"{prefix}top_log_prob_ids", len(values), axis=1)[0].tolist()
    top_values = outputs[f"{prefix}top_log_probs"][0].tolist()
    scores = []
    for value, ids, own_values in zip(values, top_ids, top_values, strict=False):
        top = [(token, own) for token, own in zip(ids, own_values, strict=True) if token >= 0]
        scores.append(Score(value, top))
    return scores


def _from_logits(ids: Sequence[int], logits: Array, count: int) -> list[Score]:
    if len(logits) < len(ids):
        raise EngineError(f"The engine gave logits for {len(logits)} of {len(ids)} tokens.")
    scores = []
    for token, row in zip(ids, logits, strict=False):
        shifted = row.astype(np.float32) - row.max()
        values = shifted - np.log(np.exp(shifted).sum())
        likeliest = np.argpartition(-values, count)[:count].tolist()
        top = sorted(((other, float(values[other])) for other in likeliest), key=lambda pair: -pair[1])
        scores.append(Score(float(values[token]), top))
    return scores


def _output(outputs: Mapping[str, Array], name: str, tokens: int, axis: int) -> Array:
    if name not in outputs or outputs[name].shape[axis] < tokens:
        raise EngineError(f"The engine's {name} do not cover all {tokens} tokens, so logprobs cannot be given.")
    return outputs[name]
