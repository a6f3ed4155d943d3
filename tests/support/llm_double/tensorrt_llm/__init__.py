"""A double of TensorRT-LLM's LLM API, with the signatures, refusals and habits that its source has, release by release.

It is the release that seems installed, or else 1.2.1. `_sampler` says what it "generates". Some seeds are orders:

- SLOW: after its first step, the request takes a minute for each.
- STALLS: the same, after its tenth token.
- BROKEN: it fails after one step.
- SLOW_TO_SUBMIT: `generate_async` blocks, as it does while it processes media, until every earlier request has ended.

Calls are appended to the file in $LLM_DOUBLE_LOG. With LLM_DOUBLE_FAULT=start, the worker dies while it loads.
"""

from .llmapi.llm import LLM
from .sampling_params import SamplingParams

__version__ = "1.2.1"
__all__ = ["LLM", "SamplingParams"]
