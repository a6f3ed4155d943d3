"""`--request-defaults`: fields for the requests that leave them out."""

import copy
from collections.abc import Callable
from typing import Any

from tritok.contract.fields import BY_SPELLING, FIELDS, HINTS, PROMPT_FIELDS
from tritok.contract.tensors import ENSEMBLE_INPUT_NAMES
from tritok.contract.unread_fields import refuse_if_misspelt
from tritok.contract.values import json_of
from tritok.errors import RequestError, show
from tritok.preprocessing.chat.template_options import SWITCHES
from tritok.preprocessing.guides.tool_choice import names_only_these
from tritok.preprocessing.request import check_values
from tritok.settings import Settings

# Objects whose keys are settings of their own, so that a request's keys join the default's.
_MERGED = ("chat_template_kwargs", "mm_processor_kwargs")
_VARIABLE = "chat_template_kwargs."

# The ways to ask for one thing: the name of each setting, and a test for the values that ask for it.
_Wish = dict[str, Callable[[Any], bool]]


def _any_value(*names: str) -> _Wish:
    return dict.fromkeys(names, lambda value: True)


def _with_variables(*names: str) -> _Wish:
    """Fields that may also be given inside `chat_template_kwargs`."""
    return _any_value(*names, *(_VARIABLE + name for name in names))


def _reasoning(on: bool) -> _Wish:
    def differs_from(off: Any) -> Callable[[Any], bool]:
        return lambda value: (value != off) == on

    switches = {_VARIABLE + name: differs_from(off) for name, _, off in SWITCHES}
    return switches | dict.fromkeys(_with_variables("reasoning_effort"), differs_from("none"))


_GUIDE = _any_value("guided_decoding_guide_type", "guided_decoding_guide")
_BIAS_WORDS = _any_value("embedding_bias_words", "embedding_bias_weights")
_LAST_TURN = _with_variables("add_generation_prompt", "continue_final_message")
_DOCUMENTS = _with_variables("documents")
_FORCED_CALL: _Wish = {"tool_choice": lambda choice: choice == "required" or isinstance(choice, dict)}
_BEAMS: _Wish = {"beam_width": lambda width: width > 1}
_IGNORE_EOS: _Wish = {"ignore_eos": bool}
_GREEDY: _Wish = {"temperature": lambda value: value == 0, "top_k": lambda value: value == 1}
_SAMPLING: _Wish = {
    "temperature": lambda value: value > 0,
    "top_k": lambda value: value > 1,
    "top_p": lambda value: 0 < value < 1,
    "min_p": lambda value: value > 0,
}
_LOGPROBS: _Wish = {"logprobs": bool, "top_logprobs": bool}
# A request that asks for the first of a pair gets no default that asks for the second.
_OVERRULES: tuple[tuple[_Wish, _Wish], ...] = (
    # Settings that mean something only together, or that are spellings of one another.
    *((wish, wish) for wish in (_GUIDE, _BIAS_WORDS, _LAST_TURN, _DOCUMENTS)),
    ({"prefix": bool}, _LAST_TURN),
    (_any_value("reasoning_effort"), _any_value(*_reasoning(on=True))),
    (_reasoning(on=True), _reasoning(on=False)),
    (_reasoning(on=False), _reasoning(on=True)),
    (_SAMPLING, _GREEDY | _BEAMS),
    (_BEAMS, _SAMPLING | _LOGPROBS | _GUIDE | _FORCED_CALL),
    (_LOGPROBS, _BEAMS),
    ({"logprobs": lambda value: not value}, _LOGPROBS),
    (_GUIDE, _BEAMS | _IGNORE_EOS | _FORCED_CALL),
    (_FORCED_CALL, _BEAMS | _IGNORE_EOS),
    (_IGNORE_EOS, _GUIDE | _FORCED_CALL | _any_value("end_id")),
)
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
    """Returns a request's fields, completed with the defaults that apply to it and do not go against it."""
    completed = dict(values)
    if not defaults:
        return completed
    # A plugin may change its request in place.
    defaults = copy.deepcopy(defaults)
    for name in _overruled(_settings_of(values), _settings_of(defaults)):
        field, _, key = name.partition(".")
        if key:
            del defaults[field][key]
        else:
            del defaults[field]
    # In the table's order, since `tool_choice` applies only once there are `tools`.
    for name in FIELDS:
        if name not in defaults or not _applies(name, defaults[name], completed):
            continue
        if name not in values:
            completed[name] = defaults[name]
        elif name in _MERGED:
            completed[name] = defaults[name] | values[name]
    _reconcile(completed, values, "min_tokens", "max_tokens")
    if completed.get("beam_width", 1) > 1:
        _reconcile(completed, values, "num_return_sequences", "beam_width")
    return completed


def _settings_of(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields, the last message's `prefix`, and each of the template's variables under a dotted name."""
    variables = {_VARIABLE + key: value for key, value in values.get("chat_template_kwargs", {}).items()}
    return values | variables | {"prefix": _last_message(values).get("prefix")}


def _last_message(values: dict[str, Any]) -> dict[str, Any]:
    """Returns an empty one where the request has none, or a malformed one."""
    match values.get("messages"):
        case [*_, dict() as last]:
            return last
    return {}


def _overruled(given: dict[str, Any], defaults: dict[str, Any]) -> set[str]:
    def asking_for(wish: _Wish, settings: dict[str, Any]) -> list[str]:
        return [name for name, asks in wish.items() if settings.get(name) is not None and asks(settings[name])]

    return {name for wish, other in _OVERRULES if asking_for(wish, given) for name in asking_for(other, defaults)}


def _applies(name: str, default: Any, completed: dict[str, Any]) -> bool:
    """Whether a default makes sense for a request. A template's variable, say, makes none for a `text_input`."""
    needs = FIELDS[name].needs
    if needs and not completed.get(needs):
        return False
    if name == "tool_choice":
        return names_only_these(default, completed["tools"])
    if name == "continue_final_message" and default:
        last = _last_message(completed)
        return last.get("role") == "assistant" and not last.get("tool_calls")
    return name != "add_special_tokens" or "messages" not in completed


def _reconcile(completed: dict[str, Any], given: dict[str, Any], lower: str, upper: str) -> None:
    """Where `lower` is over `upper` and one of them is a default, moves that one to the request's value."""
    if lower in completed and upper in completed and completed[lower] > completed[upper]:
        if lower not in given:
            completed[lower] = completed[upper]
        elif upper not in given:
            completed[upper] = completed[lower]
