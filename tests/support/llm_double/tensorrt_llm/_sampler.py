"""Chooses tokens. An option that a sampler lacks is accepted, and has no effect.

The likeliest reply is the prompt without its first token, and then the end token. Beam n starts n tokens further on.
A penalty passes over each token that it counts as seen. Above a temperature of 1.5, tokens are drawn from the prompt.
"""

import random
from types import SimpleNamespace

from ._double import since

HOT = 1.5


class Sampler:
    def __init__(self, arguments):
        asked = arguments.sampler_type == "TRTLLMSampler" or arguments.enable_trtllm_sampler
        for_beams = arguments.sampler_type == "auto" and arguments.max_beam_width > 1 and since("1.1.0rc0")
        self.is_cpp = bool(asked or for_beams) and not since("1.3.0rc26")
        self.is_complete = self.is_cpp or since("1.3.0rc26")
        kind = getattr(arguments.speculative_config, "kind", None)
        self.drafts = since("1.3.0rc26") and kind in ("MTP", "Eagle3", "SA", "DraftTarget", "PARD", "DFlash", "DSpark")
        self._takes_penalties = self.drafts and arguments.speculative_config.enable_penalty
        self.samples = self.is_cpp or since("1.1.0rc0") or arguments.enable_mixed_sampler
        self._shared = random.Random(42)

    def validate(self, params):
        """The sampler of one-model speculation is the only one that refuses what it lacks."""
        if not self.drafts:
            return
        if params.min_tokens or params.bad_token_ids or params.embedding_bias is not None or params.logprobs:
            raise ValueError("The request is not supported with one-model speculative decoding.")
        penalises = params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
        if penalises and not self._takes_penalties:
            raise ValueError("Penalties require 'enable_penalty: true' in the speculative decoding config.")

    def generator_for(self, params):
        if self.is_complete:
            return random.Random(params.seed or 0)
        return self._shared

    def choose(self, request, beam):
        """The token, and what is reported of its log-probability."""
        params, output = request.params, request.outputs[beam]
        likeliest = token = self._likeliest(request, beam)
        if self.samples and params.top_k != 1 and (params.temperature or 1) > HOT:
            token = request.generator.choice(request.prompt[1:])
        reported = likeliest
        if self.is_cpp or since("1.3.0rc0"):
            reported = token
        if params.logprobs:
            # The C++ sampler gives only the token that it chose.
            count = 1 if self.is_cpp else params.logprobs
            return token, {reported + n: SimpleNamespace(logprob=-0.25 - n, rank=1 + n) for n in range(count)}
        assert not output.logprobs
        return token, None

    def _likeliest(self, request, beam):
        params, reply = request.params, request.outputs[beam].token_ids
        seen = []
        if self.is_complete and (params.presence_penalty or params.frequency_penalty):
            seen = request.prompt[params.prompt_ignore_length or 0 :] + reply
        while 1 + beam + request.read[beam] < len(request.prompt):
            token = request.prompt[1 + beam + request.read[beam]]
            request.read[beam] += 1
            if token not in seen:
                return token
        return params.end_id
