from dataclasses import dataclass
from typing import Any

from ._double import since


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    def __post_init__(self):
        if sum(map(bool, (self.json, self.regex, self.grammar, self.json_object, self.structural_tag))) != 1:
            raise ValueError("Only one guide can be used for a request")


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    pad_id: int | None = None
    stop: Any = None
    bad: Any = None
    stop_token_ids: list | None = None
    bad_token_ids: list | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    exclude_input_from_output: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    embedding_bias: Any = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    ignore_eos: bool = False
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self):
        if self.prompt_ignore_length is not None and not since("1.2.0rc2"):
            raise TypeError("SamplingParams.__init__() got an unexpected keyword argument 'prompt_ignore_length'")
        self.best_of = self.best_of or self.n
        if self.best_of < self.n:
            raise ValueError("best_of cannot be less than n")
        if self.best_of > 1 and not self.use_beam_search and self.top_k in (None, 1) and not self.top_p:
            raise ValueError("Greedy decoding in the LLM API does not allow multiple returns.")
