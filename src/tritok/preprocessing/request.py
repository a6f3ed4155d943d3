"""One prompt's checked fields, and the rules that hold between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritok.contract.fields import BY_SPELLING, FIELDS, PROMPT_FIELDS, Role, Row
from tritok.contract.tensors import ENSEMBLE_INPUT_NAMES
from tritok.contract.unread_fields import check_unread_fields
from tritok.contract.values import over_limit, refuse
from tritok.errors import RequestError
from tritok.settings import Settings

_FOR_MESSAGES = [row.name for row in FIELDS.values() if row.needs == "messages"]

# Triton's own keys.
_ENVELOPE = ("id", "parameters")


@dataclass(kw_only=True)
class Request:
    """Each value has the right type and is in range. None is "not given"."""

    text_input: str | None = None
    messages: list[Any] | None = None
    prompt_ids: list[int] | None = None
    decoder_text_input: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    documents: list[Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    truncate: bool = False

    max_tokens: int | None = None
    thinking_token_budget: int = -1
    end_id: Sequence[int] = ()
    pad_id: int | None = None
    ignore_eos: bool = False
    stop_words: Sequence[str] = ()
    bad_words: Sequence[str] = ()
    embedding_bias_words: Sequence[str] = ()
    embedding_bias_weights: Sequence[float] = ()
    logit_bias: dict[str, Any] | None = None
    guided_decoding_guide_type: str | None = None
    guided_decoding_guide: str | None = None
    prompt_table_extra_id: int | None = None

    stream: bool = False
    exclude_input_in_output: bool = True
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    return_num_input_tokens: bool = True
    return_num_output_tokens: bool = True
    return_token_ids: bool = False

    # The fields that go to the engine, by name: those rows of `fields.OPTIONS` that were given.
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Request:
        prepared, options = {}, {}
        for name, value in values.items():
            if FIELDS[name].role is Role.PREPARED:
                prepared[name] = value
            else:
                options[name] = value
        return cls(**prepared, options=options)

    @property
    def prompt_field(self) -> str:
        """The one of `PROMPT_FIELDS` that it has."""
        if self.text_input is not None:
            return "text_input"
        if self.messages is not None:
            return "messages"
        return "prompt_ids"

    @property
    def beam_width(self) -> int:
        return int(self.options.get("beam_width", 1))

    @property
    def min_tokens(self) -> int:
        return int(self.options.get("min_tokens", 0))


def check_values(row: Row, settings: Settings) -> dict[str, Any]:
    """Each field that says something, checked by itself, under its newest name. `row` holds only known fields."""
    values: dict[str, Any] = {}
    for spelling, given in row.items():
        known = BY_SPELLING[spelling]
        if given is None:
            continue
        value = known.check(spelling, given, settings)
        # A tensor cannot tell an empty list from none.
        if value is None or (known.many and not value):
            continue
        if values.setdefault(known.name, value) != value:
            raise RequestError(
                f"{known.alias} ({row[known.alias]}) and {known.name} ({row[known.name]}) are one option. "
                "Give only one.",
                fields=[known.name],
            )
    return values


def check_options_together(request: Request, settings: Settings) -> None:
    for name in ("beam_width", "num_return_sequences"):
        if request.options.get(name, 1) > settings.max_sequences:
            raise over_limit(name, request.options[name], settings.max_sequences, "--max-sequences", name)
    sequences = request.options.get("num_return_sequences", 1)
    if 1 < request.beam_width < sequences:
        refuse("num_return_sequences", sequences, f"at most beam_width, {request.beam_width}")
    if request.max_tokens and request.min_tokens > request.max_tokens:
        needed = f"at most max_tokens, {request.max_tokens}"
        refuse("min_tokens", request.min_tokens, needed, "min_tokens", "max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs. Set that to true.", fields=["top_logprobs", "logprobs"])
    words, weights = request.embedding_bias_words, request.embedding_bias_weights
    if len(words) != len(weights) and (any(words) or any(weights)):
        raise RequestError(
            f"embedding_bias_words has {len(words)} entries and embedding_bias_weights has {len(weights)}. "
            "Give one weight for each word."
        )


def check_prompt_fields(request: Request) -> None:
    given = [name for name in PROMPT_FIELDS if getattr(request, name) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "neither"
        raise RequestError(f"Give exactly one of text_input and messages (or prompt_ids); this request has {found}.")
    [name] = given
    if not getattr(request, name):
        raise RequestError(f"{name} is empty. Give a prompt.", fields=[name])
    if request.messages is None:
        for other in _FOR_MESSAGES:
            if getattr(request, other):
                raise RequestError(
                    f"{other} applies to messages, but this request has {name}. Send messages.", fields=[other, name]
                )
    elif request.add_special_tokens:
        raise RequestError(
            "add_special_tokens applies to text_input. With messages, the chat template adds them.",
            fields=["add_special_tokens", "text_input"],
        )


def rows_of_body(body: Any) -> list[dict[str, Any]]:
    """Each prompt's fields. A list gives a value for each prompt, and a single value serves them all."""
    if not isinstance(body, dict):
        refuse("The request", body, "a JSON object")
    if isinstance(body.get("parameters"), dict):
        body = {**body, **body["parameters"]}
    shared = known_fields({key: value for key, value in body.items() if key not in _ENVELOPE})
    columns = {name: value for name, value in shared.items() if _is_column(name, value)}
    count = len(columns.get("text_input") or columns.get("messages") or [None])
    rows = [dict(shared) for _ in range(count)]
    for name, column in columns.items():
        if len(column) not in (1, count):
            raise RequestError(f"{name} has {len(column)} values for {count} prompts. Give one, or one for each.")
        for number, row in enumerate(rows):
            row[name] = column[number % len(column)]
    return rows


def known_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """What preprocessing reads of these. The tensors that go straight to the engine are left out."""
    unread = {key: value for key, value in given.items() if key not in ENSEMBLE_INPUT_NAMES}
    check_unread_fields(unread, ENSEMBLE_INPUT_NAMES)
    return {key: value for key, value in given.items() if key in BY_SPELLING and value is not None}


def _is_column(name: str, value: Any) -> bool:
    row = BY_SPELLING[name]
    if not isinstance(value, list) or not value or row.many:
        return False
    if row.json is list:
        return all(isinstance(item, str) and item.lstrip().startswith("[") for item in value)
    return True
