"""Validation: a client's fields, the server's defaults and the plugins' edits -> a `Request`."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tritok.contract.fields import BY_SPELLING, FIELDS, PROMPT_FIELDS, Row
from tritok.contract.values import as_json_text, over_limit
from tritok.errors import RequestError, blaming, show
from tritok.plugins import Plugin, PluginError
from tritok.preprocessing.chat.messages import AcceptedMedia, read_conversation
from tritok.preprocessing.defaults import read_defaults, with_defaults
from tritok.preprocessing.guides.tool_choice import with_allowed_tools
from tritok.preprocessing.media.files import too_large
from tritok.preprocessing.media.parts import mentions_media, sources_of
from tritok.preprocessing.request import Request, check_together, check_values
from tritok.settings import MIB, Settings
from tritok.support.work_budget import before_work

_WRITTEN_INTO_PROMPT = (*PROMPT_FIELDS, "decoder_text_input", *(row.name for row in FIELDS.values() if row.needs))


def _returns_prompt(values: dict[str, Any]) -> bool:
    return not values.get("exclude_input_in_output", True) or bool(values.get("return_context_logits"))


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
        stream = values.get("stream", False)
        as_sent = None
        if self.editors and _returns_prompt(values):
            as_sent = copy.deepcopy(_prompt_of(values))
        for plugin in self.editors:
            values = self._edited(plugin, values, unchecked)
        if as_sent is not None and _returns_prompt(values) and as_sent != _prompt_of(values):
            raise RequestError(
                "A plugin of this server edits this prompt, so its text, tokens and logits cannot be returned. "
                "Ask only for a reply, whose usage has the prompt's length.",
                "unsupported",
            )
        # The client chose its route, so no plugin decides whether the reply is a stream.
        request = Request.from_values(values | {"stream": stream})
        check_together(request, self._settings)
        for name in ("logprobs", "return_generation_logits"):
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
        check_together(request, self._settings)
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
        before_work(size / 8 + 300 * len(rows))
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
    if not sources_of(messages):
        return row
    return {**row, "messages": json.dumps(messages, ensure_ascii=False, default=lambda _: "")}
