"""Reads a JSON body key by key into the fields of `/generate`, for any protocol.

Only what a tensor could not carry is checked here: types, and the range of an integer. Preprocessing checks the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tritok import checks
from tritok.checks import refuse
from tritok.errors import RequestError
from tritok.fields import Field
from tritok.gateway.errors import ApiError
from tritok.settings import Settings

# Takes a key and its value, and returns the field's value. Text is returned as UTF-8, as a tensor holds it.
Read = Callable[[str, Any], Any]

# The server's own limits are not known here, and apply later.
_NO_LIMITS = Settings()
_JSON_KINDS = {list: "a list", dict: "an object", (str, dict): "a string or an object"}


@dataclass
class ApiRequest:
    """What a client asked for, whatever its protocol."""

    # The fields of each prompt.
    rows: list[dict[str, Any]]
    # Field -> the key that the client knows it by.
    client_names: dict[str, str]
    stream: bool = False
    include_usage: bool = False
    # The model that it names; empty for none.
    model: str = ""

    @property
    def choices_per_prompt(self) -> int:
        return int(self.rows[0].get("num_return_sequences", 1))


def from_check(check: checks.Check) -> Read:
    return lambda key, value: check(key, value, _NO_LIMITS)


read_boolean = from_check(checks.boolean)


def read_text(key: str, value: Any) -> bytes:
    return checks.text(key, value, _NO_LIMITS).encode()


def read_words(key: str, value: Any) -> list[bytes]:
    words = value
    if not isinstance(value, list):
        words = [value]
    if not all(isinstance(word, str) for word in words):
        refuse(key, value, "a string or a list of strings")
    return [read_text(key, word) for word in words]


def read_ids(key: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token <= checks.INT32_MAX for token in value):
        refuse(key, value, f"a list of token ids, each from 0 to {checks.INT32_MAX}")
    return value


def read_json(kinds: Any, needed: str) -> Read:
    def read(key: str, value: Any) -> bytes:
        if not isinstance(value, kinds):
            refuse(key, value, needed)
        return read_text(key, checks.as_json_text(key, value))

    return read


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
            body = checks.load_json(source)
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
        self.client_names: dict[str, str] = {}

    def take(self, key: str, read: Read) -> Any:
        """None for a key that is not given."""
        self.known.add(key)
        if key not in self.left:
            return None
        try:
            return read(key, self.left.pop(key))
        except RequestError as error:
            raise ApiError(400, str(error), key) from None

    def require(self, key: str) -> None:
        if key not in self.left:
            raise ApiError(400, f"{key} is missing.", key, "missing_required_parameter")

    def take_fields(self, keys: Iterable[tuple[str, str, Read]]) -> None:
        """Each entry is a key, its field, and how it is read."""
        for key, field, read in keys:
            value = self.take(key, read)
            if value is not None and value != []:
                self.set_field(field, value, key)

    def set_field(self, field: str, value: Any, key: str) -> None:
        self.fields[field] = value
        self.client_names[field] = key
