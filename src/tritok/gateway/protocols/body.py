"""Reads a JSON body key by key into the fields of `/generate`, for any protocol.

Only what a tensor could not carry is checked here: types, and the range of an integer. Preprocessing checks the rest.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tritok.contract.fields import Field
from tritok.contract.unread_fields import check_unread_fields, is_one_of
from tritok.contract.values import INT32_MAX, Check, as_json_text, boolean, load_json, refuse, text
from tritok.errors import RequestError
from tritok.gateway.errors import ApiError, as_api_error
from tritok.settings import Settings

# Takes a key and its value, and returns the field's value. Text is returned as UTF-8, as a tensor holds it.
Read = Callable[[str, Any], Any]

# The server's own limits are not known here, and apply later.
_NO_LIMITS = Settings()
GUIDE_FIELDS = ("guided_decoding_guide_type", "guided_decoding_guide")
_JSON_KINDS = {list: "a list", dict: "an object", (str, dict): "a string or an object"}


@dataclass
class ApiRequest:
    """What a client asked for, whatever its protocol."""

    # The fields of each prompt.
    rows: list[dict[str, Any]]
    # A field, or a place in one such as `messages[2]` -> the name that the client knows it by.
    client_names: dict[str, str]
    stream: bool = False
    include_usage: bool = False
    # The model that it names; empty for none.
    model: str = ""
    continuous_usage: bool = False
    # It wants the prompt's log-probabilities, and no reply.
    is_prompt_only: bool = False
    # What the reply repeats of the request.
    repeated: dict[str, Any] = field(default_factory=dict)
    # The tools whose calls are free text.
    custom_tools: frozenset[str] = frozenset()
    # The kinds of the hosted tools that it offers, for the log. A worker that reads a large body has none.
    left_out_tools: frozenset[str] = frozenset()
    # The reply has its reasoning only in packed form.
    omits_reasoning: bool = False

    @property
    def choices_per_prompt(self) -> int:
        return int(self.rows[0].get("num_return_sequences", 1))


def from_check(check: Check) -> Read:
    return lambda key, value: check(key, value, _NO_LIMITS)


read_boolean = from_check(boolean)


def read_text(key: str, value: Any) -> bytes:
    return text(key, value, _NO_LIMITS).encode()


def read_words(key: str, value: Any) -> list[bytes]:
    words = value
    if not isinstance(value, list):
        words = [value]
    if not all(isinstance(word, str) for word in words):
        refuse(key, value, "a string or a list of strings")
    return [read_text(key, word) for word in words]


def read_ids(key: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token <= INT32_MAX for token in value):
        refuse(key, value, f"a list of token ids, each from 0 to {INT32_MAX}")
    return value


def read_object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        refuse(key, value, "an object")
    return value


def read_objects(key: str, value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        refuse(key, value, "a list of objects")
    return [read_object(f"{key}[{number}]", item) for number, item in enumerate(value)]


def read_json(kinds: Any, needed: str) -> Read:
    def read(key: str, value: Any) -> bytes:
        if not isinstance(value, kinds):
            refuse(key, value, needed)
        return as_json_bytes(key, value)

    return read


def as_json_bytes(key: str, value: Any) -> bytes:
    """A string as it is, and any other value of a body as JSON."""
    if not isinstance(value, str):
        # `read_text` says where a lone surrogate is.
        with contextlib.suppress(UnicodeEncodeError, RecursionError):
            return msgspec.json.encode(value)
    return read_text(key, as_json_text(key, value))


def reader_for(row: Field) -> Read:
    if row.json:
        return read_json(row.json, _JSON_KINDS[row.json])
    if row.many and row.type == "STRING":
        return read_words
    if row.many:
        return read_ids
    if row.type == "STRING":
        return read_text
    return from_check(row.check)


class Body:
    """Hands out a request's values, and knows which were never asked for. Null is "not given"."""

    def __init__(self, source: bytes) -> None:
        try:
            body = load_json(source)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            refuse("The body", body, "a JSON object")
        self.left = {key: value for key, value in body.items() if value is not None}
        self.model = str(body.get("model") or "")
        # The keys that this route takes.
        self.known: set[str] = set()
        # The fields that all its prompts share.
        self.fields: dict[str, Any] = {}
        # A guide that the client did not give comes from a forced call.
        self.client_names = dict.fromkeys(GUIDE_FIELDS, "tool_choice")
        self.take("model", read_text)

    def take(self, key: str, read: Read) -> Any:
        """None for a key that is not given."""
        self.known.add(key)
        if key not in self.left:
            return None
        try:
            return read(key, self.left.pop(key))
        except RequestError as error:
            refusal = as_api_error(error)
            refusal.param = key
            raise refusal from None

    def require(self, key: str) -> None:
        if key not in self.left:
            raise ApiError(400, f"{key} is missing.", key, "missing_required_parameter")

    def take_fields(self, keys: Iterable[tuple[str, str, Read]]) -> None:
        """Each entry is a key, its field, and how it is read."""
        for key, name, read in keys:
            value = self.take(key, read)
            if value is not None and value != []:
                self.set_field(name, value, key)

    def set_field(self, name: str, value: Any, key: str) -> None:
        self.fields[name] = value
        self.client_names[name] = key

    def set_json(self, name: str, value: Any, key: str) -> None:
        """An empty value is none."""
        if value:
            self.set_field(name, as_json_bytes(key, value), key)

    def refuse_unsupported(self, unsupported: Mapping[str, tuple[tuple[Any, ...], str]]) -> None:
        """Each key that is left has the values that ask for nothing, and what to do in its place."""
        for key in [key for key in self.left if key in unsupported]:
            value = self.left.pop(key)
            neutral, advice = unsupported[key]
            if not is_one_of(value, neutral):
                raise ApiError(400, f"{key} is not supported. {advice}", key, "unsupported_parameter")

    def refuse_misspelt(self, labels: Collection[str] = ()) -> None:
        """Refuses the keys that are left, as the last step. `labels` are the protocol's own that change no reply."""
        unread = {key: value for key, value in self.left.items() if key not in labels}
        try:
            check_unread_fields(unread, frozenset(self.known).difference(labels))
        except RequestError as error:
            raise as_api_error(error, {key: key for key in error.fields if key.isidentifier()}) from None
