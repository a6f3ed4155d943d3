"""What each backend acts on, release by release. Standard library only.

The backends, preprocessing, the config writer, the guard and the table in `docs/tensorrt-llm.md` all read this.
"""

from dataclasses import dataclass

# TensorRT-LLM's major and minor version, and where it matters the number of a preview: (1, 3, 26) is 1.3.0rc26.
Stage = tuple[int, ...]
NEVER: Stage = (999,)
ALWAYS: Stage = (0,)
# In place of a preview's number, this stands for the release itself.
FINAL = 10**6

OLDEST = (0, 12)
LAST_WITH_ENGINES = (1, 2)
FIRST_WITH_LLM_API = (1, 0)
# From here, `LLM` has only its PyTorch sampler, which by then had learnt what the C++ one could do.
ONE_SAMPLER = (1, 3, 26)

# What chooses the tokens: the table's columns.
ENGINE, CPP_SAMPLER, TORCH_SAMPLER, GREEDY_SAMPLER, DRAFT_SAMPLER, REMOTE, TRANSFORMERS = COLUMNS = (
    "An engine",
    "`LLM`, C++ sampler",
    "`LLM`, PyTorch sampler",
    "`LLM`, greedy only",
    "`LLM`, one-model speculation",
    "`remote`",
    "`transformers`",
)
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Ability:
    label: str
    # The engine's inputs that need it, or a name of its own.
    names: tuple[str, ...]
    # For each of `COLUMNS`, the first release that has it.
    firsts: tuple[Stage, ...]

    def first(self, column: str) -> Stage:
        return self.firsts[COLUMNS.index(column)]


def _row(label: str, names: str, *firsts: Stage) -> Ability:
    return Ability(label, tuple(names.split()), firsts)


# fmt: off
ROWS = (
    _row("`temperature`, `top_k`, `top_p`", "temperature runtime_top_k runtime_top_p",
         OLDEST, (1, 0), (1, 0), NEVER, ONE_SAMPLER, (1, 1), ALWAYS),
    _row("`seed`", "seed",
         OLDEST, (1, 0), ONE_SAMPLER, NEVER, ONE_SAMPLER, ONE_SAMPLER, ALWAYS),
    _row("`min_p`", "min_p",
         NEVER, (1, 0), ONE_SAMPLER, NEVER, (1, 4), ONE_SAMPLER, ALWAYS),
    _row("The three penalties", "repetition_penalty presence_penalty frequency_penalty",
         OLDEST, (1, 0), ONE_SAMPLER, NEVER, NEVER, ONE_SAMPLER, ALWAYS),
    _row("Presence and frequency penalties that leave out the prompt", "penalties_without_prompt",
         NEVER, (1, 2), ONE_SAMPLER, NEVER, ONE_SAMPLER, ONE_SAMPLER, ALWAYS),
    _row("`logit_bias`", "embedding_bias",
         OLDEST, (1, 0), (1, 0), NEVER, NEVER, (1, 3), ALWAYS),
    _row("`bad_words`", "bad_words_list",
         OLDEST, (1, 0), (1, 0), NEVER, NEVER, NEVER, ALWAYS),
    _row("`bad_words` of several tokens", "long_bad_words",
         OLDEST, NEVER, NEVER, NEVER, NEVER, NEVER, ALWAYS),
    _row("`min_tokens`", "min_tokens",
         OLDEST, (1, 0), (1, 1), NEVER, NEVER, (1, 1), ALWAYS),
    _row("`num_return_sequences`", "num_return_sequences",
         (0, 14), (1, 0), (1, 0), (1, 0), ONE_SAMPLER, (1, 1), ALWAYS),
    _row("`beam_width`", "beam_width",
         OLDEST, (1, 0), (1, 2), NEVER, NEVER, NEVER, ALWAYS),
    _row("`cache_salt`", "cache_salt",
         NEVER, (1, 1), (1, 1), (1, 1), ONE_SAMPLER, NEVER, ALWAYS),
    _row("`logprobs`, `return_log_probs`: greedy", "return_log_probs",
         OLDEST, (1, 0), (1, 0), NEVER, NEVER, (1, 3), ALWAYS),
    _row("`logprobs`, `return_log_probs`: sampled", "sampled_log_probs",
         OLDEST, (1, 0), (1, 3), NEVER, NEVER, (1, 3), ALWAYS),
    _row("`top_logprobs`", "num_top_log_probs",
         OLDEST, NEVER, (1, 2), NEVER, NEVER, NEVER, ALWAYS),
    _row("`logprobs` for the prompt", "return_prompt_log_probs",
         OLDEST, NEVER, (1, 4), NEVER, NEVER, NEVER, ALWAYS),
    _row("`return_context_logits`, `return_generation_logits`", "return_context_logits return_generation_logits",
         OLDEST, NEVER, NEVER, NEVER, NEVER, NEVER, ALWAYS),
    _row("`return_perf_metrics`", "return_perf_metrics",
         (0, 19), NEVER, NEVER, NEVER, NEVER, NEVER, NEVER),
    _row("Guides", "guided_decoding_guide_type guided_decoding_guide",
         (0, 19), (1, 0), (1, 0), (1, 0), ONE_SAMPLER, (1, 2), ALWAYS),
    _row("Guides that wait for the end of reasoning", "structural_tags",
         NEVER, (1, 2), (1, 2), (1, 2), ONE_SAMPLER, (1, 2), ALWAYS),
    _row("`lora_name`", "lora_name",
         OLDEST, (1, 0), (1, 0), (1, 0), ONE_SAMPLER, (1, 1), ALWAYS),
    _row("`lora_task_id`, `lora_weights`, `lora_config`", "lora_task_id lora_weights lora_config",
         OLDEST, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER),
    _row("Prompt tables", "prompt_embedding_table prompt_vocab_size",
         OLDEST, NEVER, NEVER, NEVER, NEVER, NEVER, NEVER),
    _row("`prompt_table_extra_id`", "prompt_table_extra_ids",
         (0, 13), NEVER, NEVER, NEVER, NEVER, NEVER, NEVER),
    _row("Images and audio", "multimodal_data",
         NEVER, (1, 0), (1, 0), (1, 0), ONE_SAMPLER, NEVER, ALWAYS),
)
# fmt: on
_BY_NAME = {name: row for row in ROWS for name in row.names}


@dataclass(frozen=True)
class Abilities:
    """One column of the table, on one release."""

    column: str
    stage: Stage
    # What the column lacks, and an argument of LLM has turned on.
    enabled: tuple[str, ...] = ()

    def has(self, name: str) -> bool:
        """What the table does not list is for the backend itself to judge."""
        return name not in _BY_NAME or name in self.enabled or self.stage >= _BY_NAME[name].first(self.column)

    def remedy(self, name: str) -> str:
        """How to get an ability that is lacking, as the end of a sentence."""
        row = _BY_NAME[name]
        if self.column == DRAFT_SAMPLER and self.stage >= row.first(TORCH_SAMPLER):
            if name in PENALTIES:
                return "serve with `enable_penalty: true` in the speculative_config of --llm-args"
            return "serve with no speculative_config in --llm-args"
        if self.column in (TORCH_SAMPLER, GREEDY_SAMPLER):
            if self.stage < (1, 3) and self.stage >= row.first(CPP_SAMPLER):
                return "serve on LLM's C++ sampler, with no sampler and no speculative_config in --llm-args"
            if self.stage < ONE_SAMPLER and row.first(TORCH_SAMPLER) <= ONE_SAMPLER:
                return f"serve on TensorRT-LLM 1.2, or on {in_words(ONE_SAMPLER)} or later"
        if self.column == CPP_SAMPLER and row.first(CPP_SAMPLER) == NEVER and self.stage >= row.first(TORCH_SAMPLER):
            return "serve with `sampler_type: TorchSampler` in --llm-args"
        if row.first(self.column) != NEVER:
            return f"serve on TensorRT-LLM {in_words(row.first(self.column))} or later"
        columns = {"tensorrtllm": ENGINE, "llmapi": CPP_SAMPLER, "transformers": TRANSFORMERS}
        backends = [backend for backend, column in columns.items() if row.first(column) != NEVER]
        return f"serve with --backend {' or '.join(backends)}"


def lists(name: str) -> bool:
    return name in _BY_NAME


def first_on_engines(name: str) -> tuple[int, int]:
    major, minor = _BY_NAME[name].first(ENGINE)
    return major, minor


def in_words(stage: Stage) -> str:
    if stage[2:] == (FINAL,):
        return f"{stage[0]}.{stage[1]}.0"
    if len(stage) == 3:
        return f"{stage[0]}.{stage[1]}.0rc{stage[2]}"
    return f"{stage[0]}.{stage[1]}"
