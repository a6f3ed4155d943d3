"""`--request-defaults`: fields for the requests that leave them out."""

from __future__ import annotations

import copy
from typing import Any

from tritok.checks import json_of
from tritok.contract import ENSEMBLE_INPUT_NAMES
from tritok.errors import RequestError, show
from tritok.fields import BY_SPELLING, FIELDS, HINTS, PROMPT_FIELDS
from tritok.preprocessing.request import check_values
from tritok.settings import Settings
from tritok.unknown_keys import refuse_if_misspelt

# Fields that mean something only together. A request that has one of a pair gets neither default.
_PAIRS = (
    {"guided_decoding_guide_type", "guided_decoding_guide"},
    {"embedding_bias_words", "embedding_bias_weights"},
    {"add_generation_prompt", "continue_final_message"},
)
# Objects whose keys are settings of their own, so that a request's keys join the default's.
_MERGED = ("chat_template_kwargs", "mm_processor_kwargs")
_read_object = json_of(dict, 'a JSON object, such as {"max_tokens": 512}')


def read_defaults(settings: Settings) -> dict[str, Any]:
    """Raises `RequestError`."""
    given = _read_object("it", settings.request_defaults, settings) or {}
    for key in given:
        if key in (*PROMPT_FIELDS, "stream"):
            raise RequestError(f"{key} is each request's own, and can have no default. Remove it.")
        if key not in BY_SPELLING:
            if key not in ENSEMBLE_INPUT_NAMES:
                refuse_if_misspelt(key, ENSEMBLE_INPUT_NAMES, HINTS)
            raise RequestError(f"{show(key)} is no field that can have a default. Remove it.")
    return check_values(given, settings)


def with_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A default that does not apply to a request, such as a template's variable to a `text_input`, is left out."""
    completed = dict(values)
    if not defaults:
        return completed
    # In the table's order, since `tool_choice` applies only once there are `tools`.
    for name in FIELDS:
        if name not in defaults or not _applies(name, completed, values):
            continue
        # A plugin may change its request in place.
        default = copy.deepcopy(defaults[name])
        if name not in values:
            completed[name] = default
        elif name in _MERGED:
            completed[name] = default | values[name]
    return completed


def _applies(name: str, completed: dict[str, Any], given: dict[str, Any]) -> bool:
    needs = FIELDS[name].needs
    if needs and not completed.get(needs):
        return False
    if name == "add_special_tokens" and "messages" in given:
        return False
    return not any(name in pair and not pair.isdisjoint(given) for pair in _PAIRS)
