"""A row for each field of a request. Standard library only.

The checks, every model's tensors, the old spellings, the engine's names and the gateway's names all derive from here.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from tritok.contract import values
from tritok.contract.values import boolean, integer, json_of, number, several, text, word

# One prompt's fields as they arrive, before any check. A string may still be bytes, and JSON may still be a string.
Row = Mapping[str, Any]


class Role(Enum):
    # Preprocessing acts on it, through the attribute of `Request` that has its name.
    PREPARED = auto()
    # The engine gets it as it is.
    OPTION = auto()
    # The engine gets it unless the request is greedy. Giving it asks for sampling.
    SAMPLING = auto()


OPTION, SAMPLING = Role.OPTION, Role.SAMPLING


@dataclass(frozen=True)
class Field:
    name: str
    # The type of its tensor.
    type: str
    check: values.Check
    role: Role = Role.PREPARED
    _: KW_ONLY
    # One prompt has a list of these.
    many: bool = False
    # What its string holds as JSON: `list` or `dict`.
    json: Any = None
    # It applies only to a request that has this other field.
    needs: str = ""
    # The value that asks for nothing, and so is not sent to the engine.
    off: Any = None
    # generation_config.json may set its default.
    in_checkpoint: bool = False
    # Its name before TensorRT-LLM 0.20. Requests may use either.
    alias: str = ""
    # NVIDIA's names for it on `preprocessing` and on the engine, where they do not follow from its own.
    stock: str = ""
    engine: str = ""
    # Its names on the gateway, where None stands for its own. Of two, the later one wins.
    openai: tuple[str, ...] | None = None
    # What other servers call it. Such a key is refused, with this name as the suggestion.
    hints: tuple[str, ...] = ()
    # Without one, only the gateway takes it, and it must be among `CARRIED`.
    has_tensor: bool = True

    @property
    def spellings(self) -> tuple[str, ...]:
        if self.alias:
            return self.name, self.alias
        return (self.name,)

    @property
    def engine_name(self) -> str:
        return self.engine or self.name

    @property
    def openai_names(self) -> tuple[str, ...]:
        if self.openai is None:
            return (self.name,)
        return self.openai


_OBJECT = json_of(dict, "a JSON object")
_UINT64 = integer(0, values.UINT64_MAX)
_WORDS = several(word)

# The order is that of the tensors in each config.pbtxt. A row with `openai=()` is no field of the gateway.
# fmt: off
_ROWS = (
    Field("text_input", "STRING", text, stock="QUERY", openai=(), hints=("prompt", "inputs", "input", "text")),
    Field("decoder_text_input", "STRING", text, stock="DECODER_QUERY", engine="decoder_input_ids", openai=()),
    Field("messages", "STRING", json_of(list, "a JSON list of messages"), json=list, needs="messages",
          engine="multimodal_data"),
    Field("tools", "STRING", json_of(list, "a JSON list of tools"), json=list, needs="messages"),
    Field("tool_choice", "STRING", values.word_or_json, json=(str, dict), needs="tools"),
    Field("chat_template_kwargs", "STRING", _OBJECT, json=dict, needs="messages", hints=("enable_thinking",)),
    Field("mm_processor_kwargs", "STRING", _OBJECT, json=dict, needs="messages"),
    Field("documents", "STRING", json_of(list, "a JSON list of documents"), json=list, needs="messages"),
    Field("reasoning_effort", "STRING", word, needs="messages"),
    Field("cache_salt", "STRING", word, OPTION, off="", hints=("extra_key",)),
    Field("logit_bias", "STRING", _OBJECT, json=dict, engine="embedding_bias"),
    Field("guided_decoding_guide_type", "STRING", word, openai=(), hints=("response_format",)),
    Field("guided_decoding_guide", "STRING", values.json_text, openai=()),
    Field("lora_name", "STRING", word, OPTION, off="",
          hints=("adapter", "adapter_id", "lora", "lora_path", "lora_request")),
    Field("stop_words", "STRING", _WORDS, many=True, stock="STOP_WORDS_DICT", engine="stop_words_list",
          openai=("stop",), hints=("stop_sequences",)),
    Field("bad_words", "STRING", _WORDS, many=True, stock="BAD_WORDS_DICT", engine="bad_words_list"),
    Field("embedding_bias_words", "STRING", _WORDS, many=True, openai=()),
    Field("prompt_ids", "INT32", values.token_ids, many=True, openai=(), hints=("input_ids", "prompt_token_ids")),
    Field("end_id", "INT32", several(integer(-1)), many=True, openai=("stop_token_ids",), hints=("eos_token_id",)),
    Field("embedding_bias_weights", "FP32", several(number()), many=True, openai=()),

    Field("max_tokens", "INT32", integer(1), stock="REQUEST_OUTPUT_LEN", engine="request_output_len",
          openai=("max_tokens", "max_completion_tokens"),
          hints=("max_new_tokens", "max_output_tokens", "max_length", "request_output_len")),
    Field("min_tokens", "INT32", integer(0), OPTION, off=0, alias="min_length", hints=("min_new_tokens",)),
    Field("thinking_token_budget", "INT32", integer(-1), off=-1, hints=("budget_tokens",)),
    Field("pad_id", "INT32", integer(-1), openai=(), hints=("pad_token_id",)),
    Field("top_k", "INT32", integer(0), SAMPLING, off=0, in_checkpoint=True, engine="runtime_top_k"),
    Field("beam_width", "INT32", integer(1), OPTION, off=1, openai=(), hints=("num_beams",)),
    Field("num_return_sequences", "INT32", integer(1), OPTION, off=1, openai=("n",)),
    Field("top_logprobs", "INT32", integer(0, 20), openai=()),
    Field("prompt_vocab_size", "INT32", integer(0), OPTION, openai=()),
    Field("temperature", "FP32", number(0), SAMPLING, off=0, in_checkpoint=True, hints=("temp", "do_sample")),
    Field("top_p", "FP32", number(0, 1), SAMPLING, off=0, in_checkpoint=True, engine="runtime_top_p"),
    Field("min_p", "FP32", number(0, 1), SAMPLING, off=0, in_checkpoint=True),
    Field("length_penalty", "FP32", number(), OPTION, engine="len_penalty"),
    Field("repetition_penalty", "FP32", number(0, above=True), OPTION, off=1, in_checkpoint=True),
    Field("presence_penalty", "FP32", number(), OPTION, off=0, in_checkpoint=True),
    Field("frequency_penalty", "FP32", number(), OPTION, off=0, in_checkpoint=True),
    Field("seed", "UINT64", _UINT64, OPTION, alias="random_seed", hints=("sampling_seed",)),
    Field("prompt_table_extra_id", "UINT64", _UINT64, engine="prompt_table_extra_ids", openai=()),

    Field("stream", "BOOL", boolean, openai=(), hints=("streaming",)),
    Field("truncate", "BOOL", boolean),
    Field("ignore_eos", "BOOL", boolean),
    Field("add_special_tokens", "BOOL", boolean),
    Field("skip_special_tokens", "BOOL", boolean),
    Field("include_stop_str_in_output", "BOOL", boolean, hints=("no_stop_trim",)),
    Field("exclude_input_in_output", "BOOL", boolean, openai=(), hints=("echo",)),
    Field("add_generation_prompt", "BOOL", boolean, needs="messages"),
    Field("continue_final_message", "BOOL", boolean, needs="messages"),
    Field("parallel_tool_calls", "BOOL", boolean, needs="tools"),
    Field("logprobs", "BOOL", boolean, openai=()),
    Field("return_log_probs", "BOOL", boolean, OPTION, off=False, openai=()),
    Field("return_context_logits", "BOOL", boolean, OPTION, off=False, openai=()),
    Field("return_generation_logits", "BOOL", boolean, OPTION, off=False, openai=()),
    Field("return_perf_metrics", "BOOL", boolean, OPTION, off=False, openai=()),
    Field("return_kv_cache_reuse_stats", "BOOL", boolean, OPTION, off=False, openai=()),
    Field("return_num_input_tokens", "BOOL", boolean, openai=()),
    Field("return_num_output_tokens", "BOOL", boolean, openai=()),
    Field("return_token_ids", "BOOL", boolean, openai=(), has_tensor=False),
)
# fmt: on

FIELDS = {row.name: row for row in _ROWS}
BY_SPELLING = {spelling: row for row in _ROWS for spelling in row.spellings}
# The rows whose value goes to the engine.
OPTIONS = tuple(row for row in _ROWS if row.role is not Role.PREPARED)
# A key that a client may have meant as one of these fields, and that field.
HINTS = {key: row.name for row in _ROWS for key in (*row.hints, *row.openai_names) if key != row.name}
# Between tritok's own processes these travel in a message, so they reach a repository that has no tensor for them.
CARRIED = frozenset(("thinking_token_budget", "return_token_ids"))
# A request has exactly one of these.
PROMPT_FIELDS = ("text_input", "messages", "prompt_ids")


def field_for_input(name: str) -> tuple[str, ...]:
    """The field that one of the engine's inputs comes from, for `RequestError.fields`."""
    return tuple(row.name for row in _ROWS if row.engine_name == name)
