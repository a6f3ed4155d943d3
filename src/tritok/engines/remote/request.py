"""One sequence as a request to `/v1/completions`, and that route's answers in the form of `LLM`'s results."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tritok.contract.abilities import Abilities
from tritok.engines.job import Job
from tritok.engines.llmapi.request import guide_fields, sampling_fields
from tritok.engines.remote.client import Json
from tritok.errors import EngineError, RequestError

# The server may fill what a request leaves out from the model's generation_config.json, which tritok has applied.
_NEUTRAL = {"top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def completion_body(job: Job, sequence: int, can: Abilities) -> Json:
    """All but the model and the adapter."""
    body = _NEUTRAL | sampling_fields(job, sequence, job.end_id, can) | {"prompt": job.ids.tolist()}
    # The route takes neither. It ends at its own tokenizer's end id, so ours goes as one more stop id.
    del body["end_id"]
    body.pop("pad_id", None)
    if job.end_id >= 0 and not job.min_tokens:
        body["stop_token_ids"] = [*job.stop_ids, job.end_id]
    if (bias := job.options.get("embedding_bias")) is not None and bias.any():
        body["logit_bias"] = {str(token): float(bias[token]) for token in np.flatnonzero(bias)}
    if guide := guide_fields(job):
        body["response_format"] = _response_format(*guide.popitem())
    return body


def _response_format(kind: str, guide: Any) -> Any:
    if kind == "json_object":
        return {"type": "json_object"}
    if kind == "regex":
        return {"type": "regex", "regex": guide}
    if kind == "grammar":
        return {"type": "ebnf", "ebnf": guide}
    try:
        parsed = json.loads(guide)
    except (ValueError, RecursionError):
        raise RequestError("guided_decoding_guide is not JSON. Correct it.", fields=["guided_decoding_guide"]) from None
    if kind == "json":
        # Releases disagree on where the type json_schema has its schema.
        return {"type": "json", "schema": parsed}
    return parsed


@dataclass
class Output:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Result:
    """A sequence so far."""

    job: Job
    # The server stops at these, whatever the request says.
    model_stop_ids: Collection[int]
    output: Output = field(default_factory=Output)
    cached_tokens: int | None = None
    # The server has ended it at a stop id that is none for this request, or that min_tokens holds back.
    ended_early: bool = False

    @property
    def outputs(self) -> list[Output]:
        return [self.output]

    def add(self, event: Json) -> None:
        details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
        if not self.output.token_ids:
            self.cached_tokens = details.get("cached_tokens")
        for choice in event["choices"]:
            ids, reason = choice.get("token_ids"), choice.get("finish_reason")
            if ids is None and (choice.get("text") or not reason):
                raise EngineError("The engine answered without token ids. Give the address of trtllm-serve itself.")
            if reason not in (None, "stop", "length"):
                raise EngineError(f"TensorRT-LLM ended the request early, with the reason {reason}.")
            self.output.token_ids += ids or ()
            self.output.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or ()
            self.ended_early = reason == "stop" and bool(ids) and self._should_go_on()
            if self.ended_early and len(self.output.token_ids) == self.job.max_tokens:
                self.ended_early, reason = False, "length"
            if not self.ended_early:
                self.output.finish_reason = reason

    def _should_go_on(self) -> bool:
        """A guide cannot be taken up again in the middle."""
        ids = self.output.token_ids
        if ids[-1] not in self.model_stop_ids or "guided_decoding_guide_type" in self.job.options:
            return False
        return ids[-1] != self.job.end_id and not self.job.hits_stop_word(ids)

    def continuation(self, body: Json) -> Json:
        """The request that goes on from here."""
        done = self.output.token_ids
        rest = {"max_tokens": self.job.max_tokens - len(done), "min_tokens": max(self.job.min_tokens - len(done), 0)}
        return body | rest | {"prompt": body["prompt"] + done}
