"""Validation: a client's fields, the server's defaults and the plugins' edits -> a `Request`."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any

from tritok.contract.fields import BY_SPELLING, FIELDS, PROMPT_FIELDS, Row
from tritok.errors import RequestError, show
from tritok.plugins import Plugin, PluginError
from tritok.preprocessing.allowed_tools import with_allowed_tools
from tritok.preprocessing.chat.messages import AcceptedMedia, read_conversation
from tritok.preprocessing.defaults import read_defaults, with_defaults
from tritok.preprocessing.request import Request, check_together, check_values
from tritok.preprocessing.size import check_size
from tritok.settings import Settings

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
