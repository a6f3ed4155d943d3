"""Reads a `/generate` body as Triton would, for `tritok encode` and the Python API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tritok.contract.fields import BY_SPELLING
from tritok.contract.tensors import ENSEMBLE_INPUT_NAMES
from tritok.contract.unread_fields import check_unread_fields
from tritok.contract.values import refuse
from tritok.errors import RequestError

# Triton's own keys.
_ENVELOPE = ("id", "parameters")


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
