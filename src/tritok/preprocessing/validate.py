"""Validation: a client's fields, the server's `--request-defaults` and the plugins' edits -> a `Request`."""

import copy
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from tritok.contract.fields import BY_SPELLING, FIELDS, HINTS, PROMPT_FIELDS, Row
from tritok.contract.tensors import ENSEMBLE_INPUT_NAMES
from tritok.contract.unread_fields import refuse_if_misspelt
from tritok.contract.values import as_json_text, json_of, over_limit
from tritok.errors import RequestError, blaming, show
from tritok.plugins import Plugin, PluginError
from tritok.preprocessing.chat.messages import AcceptedMedia, read_conversation
from tritok.preprocessing.chat.template_options import SWITCHES
from tritok.preprocessing.guides.tool_choice import names_only_these, with_allowed_tools
from tritok.preprocessing.media.files import too_large
from tritok.preprocessing.media.parts import mentions_media
from tritok.preprocessing.reasoning_budget import CONFLICTS
from tritok.preprocessing.request import Request, check_options_together, check_prompt_fields, check_values
from tritok.settings import MIB, Settings
from tritok.support.work_budget import before_work

# Objects whose keys are settings of their own, so that a request's keys join the default's.
_MERGED = ("chat_template_kwargs", "mm_processor_kwargs")
_VARIABLE = "chat_template_kwargs."
# These choose the form in which the client reads its reply, so neither a default nor a plugin sets them.
_CLIENTS_OWN = ("stream", "return_token_ids")

# The ways to ask for one thing: the name of each setting, and a test for the values that ask for it.
_Wish = dict[str, Callable[[Any], bool]]

_WRITTEN_INTO_PROMPT = (*PROMPT_FIELDS, "decoder_text_input", *(row.name for row in FIELDS.values() if row.needs))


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
_BUDGET: _Wish = {"thinking_token_budget": lambda budget: budget >= 0}
_ONE_ENGINE_REQUEST: _Wish = _BEAMS | dict.fromkeys(CONFLICTS, bool)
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
    (_ONE_ENGINE_REQUEST, _BUDGET),
    (_BUDGET, _ONE_ENGINE_REQUEST),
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
        if key in (*PROMPT_FIELDS, *_CLIENTS_OWN):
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
    if name == "thinking_token_budget":
        return "messages" in completed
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


def _returns_prompt(values: dict[str, Any]) -> bool:
    shows_tokens = values.get("return_context_logits") or values.get("return_token_ids")
    return bool(shows_tokens) or not values.get("exclude_input_in_output", True)


def _prompt_of(values: dict[str, Any]) -> list[Any]:
    return [values.get(name) for name in _WRITTEN_INTO_PROMPT]


class Validator:
    def __init__(self, settings: Settings, accepted: AcceptedMedia, plugins: Sequence[Plugin]) -> None:
        self._settings = settings
        self._accepted = accepted
        self.defaults = read_defaults(settings)
        self.editors = [plugin for plugin in plugins if plugin.defines("edit_request")]
        self.filters_replies = any(plugin.defines("reply_filter") for plugin in plugins)

    def validate(self, rows: Sequence[Row]) -> list[Request]:
        check_size(rows, self._settings, self._accepted)
        requests = [self._request(row) for row in rows]
        if len(requests) > 1 and len({request.stream for request in requests}) > 1:
            raise RequestError("stream differs between the prompts of one request. Give it one value.")
        return requests

    def complete(self, values: dict[str, Any], unchecked: Collection[str] = ()) -> Request:
        """The request for values that have been checked one by one.

        A plugin's edits are checked again, but for the `unchecked` fields. The collator's messages hold decoded
        images, which are no JSON.
        """
        values = with_defaults(values, self.defaults)
        clients_own = {name: values.get(name, False) for name in _CLIENTS_OWN}
        as_sent = None
        if self.editors and _returns_prompt(values):
            as_sent = copy.deepcopy(_prompt_of(values))
        for plugin in self.editors:
            values = self._edited(plugin, values, unchecked) | clients_own
        if as_sent is not None and _returns_prompt(values) and as_sent != _prompt_of(values):
            raise RequestError(
                "A plugin of this server edits this prompt, so its text, tokens and logits cannot be returned. "
                "Ask only for a reply, whose usage has the prompt's length.",
                "unsupported",
                fields=["return_token_ids"] * clients_own["return_token_ids"],
            )
        request = Request.from_values(values)
        check_prompt_fields(request)
        check_options_together(request, self._settings)
        for name in ("logprobs", "return_generation_logits", "return_token_ids"):
            if values.get(name) and self.filters_replies:
                raise RequestError(
                    f"{name} would show the tokens that this server's reply filter changes. Leave it out.",
                    "unsupported",
                    fields=[name],
                )
        return with_allowed_tools(request)

    def _request(self, row: Row) -> Request:
        try:
            return self.complete(check_values(row, self._settings))
        except PluginError:
            # A plugin may take a well-formed request for granted. If this one is not, the fault is the client's.
            self._check_form(row)
            raise

    def _check_form(self, row: Row) -> None:
        request = Request.from_values(check_values(row, self._settings))
        check_prompt_fields(request)
        check_options_together(request, self._settings)
        if request.messages:
            read_conversation(request, self._settings, self._accepted)

    def _edited(self, plugin: Plugin, values: dict[str, Any], unchecked: Collection[str]) -> dict[str, Any]:
        edited = plugin.edit_request(values)
        for key in edited:
            if key not in BY_SPELLING:
                raise plugin.fault(f"edit_request set {show(key)}, which is no field that a plugin can set")
        kept = {name: value for name, value in edited.items() if name in unchecked}
        try:
            return kept | check_values({name: edited[name] for name in edited if name not in kept}, self._settings)
        except RequestError as error:
            if error.cause == "limit":
                raise
            raise plugin.fault(f"after edit_request, {str(error).removesuffix('.')}") from None


def with_size_limits(settings: Settings, max_input: int) -> Settings:
    """Fills in the limits whose default depends on the longest prompt that the model takes."""
    prompt_bytes = settings.max_prompt_bytes or max(2 * MIB, 16 * min(max_input, MIB // 2))
    template_bytes = settings.max_template_bytes or 2 * prompt_bytes
    return replace(settings, max_prompt_bytes=prompt_bytes, max_template_bytes=template_bytes)


def size_of(rows: Sequence[Row]) -> int:
    """The bytes of a request's text. A token id counts as one, and a field that its prompts share only once."""
    size = 0
    for row in rows:
        for name, value in row.items():
            is_shared = row is not rows[0] and value is rows[0].get(name) and name not in PROMPT_FIELDS
            if not is_shared and not isinstance(value, (int, float)):
                size += _size(name, value)
    return size


def _size(name: str, value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if not isinstance(value, (dict, list, tuple)) or not value:
        return 0
    if isinstance(value, dict) or not BY_SPELLING[name].many:
        return _size(name, as_json_text(name, value))
    if isinstance(value[0], int):
        return len(value)
    return sum(_size(name, item) for item in value if isinstance(item, (str, bytes)))


def check_row_count(rows: Sequence[Row], settings: Settings) -> None:
    if len(rows) > settings.max_batch_rows:
        raise over_limit("The number of prompts", len(rows), settings.max_batch_rows, "--max-batch-rows")


def check_size(rows: Sequence[Row], settings: Settings, accepted: AcceptedMedia) -> None:
    """Media does not count as text, since it has a limit of its own."""
    check_row_count(rows, settings)
    size = size_of(rows)
    # A huge text is refused at once. Messages may be large for their media.
    if size <= settings.max_prompt_bytes or "messages" in rows[0]:
        before_work(size / 10 + 300 * len(rows))
    if size > settings.max_prompt_bytes:
        with blaming("messages"):
            _check_without_media(rows, settings, accepted)


def _check_without_media(rows: Sequence[Row], settings: Settings, accepted: AcceptedMedia) -> None:
    if not _has_too_much_structure(rows, settings) and mentions_media(rows):
        size = sum(_size("messages", row.get("messages")) for row in rows)
        # Base64 adds a third, and JSON may escape some of that.
        if size <= settings.max_prompt_bytes + 2 * settings.max_media_bytes:
            rows = [_without_media(row, settings, accepted) for row in rows]
        elif accepted.kind:
            raise too_large(f"about {size * 3 // 4}", settings)
    size = size_of(rows)
    if size > settings.max_prompt_bytes:
        largest = max(rows[0], key=lambda name: sum(_size(name, row.get(name)) for row in rows))
        what = f"The size in bytes of {largest} and the other text"
        raise over_limit(what, size, settings.max_prompt_bytes, "--max-prompt-bytes", largest)


def _has_too_much_structure(rows: Sequence[Row], settings: Settings) -> bool:
    """Media has no commas to speak of. So these messages are too large without it, and need not be parsed."""
    texts = [row["messages"] for row in rows if isinstance(row.get("messages"), bytes)]
    return sum(text.count(b",") for text in texts) > settings.max_prompt_bytes // 2


def _without_media(row: Row, settings: Settings, accepted: AcceptedMedia) -> Row:
    messages = check_values({"messages": row.get("messages")}, settings).get("messages")
    if not messages:
        return row
    messages = read_conversation(Request(messages=messages), settings, accepted).messages
    # On a text model, an image in a tool's result has become a note.
    without = {**row, "messages": json.dumps(messages, ensure_ascii=False, default=lambda _: "")}
    return min(row, without, key=lambda one: _size("messages", one["messages"]))
