"""Refuses a broken guide before it reaches an engine, where it would be a server error or be ignored."""

from __future__ import annotations

import re
import warnings
from typing import Any

from tritok.errors import RequestError
from tritok.preprocessing.values import refuse

# Unicode classes and named groups, which the engines know and Python's `re` spells otherwise or lacks.
_CLASS = re.compile(r"\\[pP](\{[\w=^ -]+\}|[A-Z])")
_NAMED_GROUP = re.compile(r"\(\?<\w+>")


def check_schema(name: str, schema: Any) -> None:
    import jsonschema

    if not isinstance(schema, dict):
        refuse(name, schema, "a JSON schema object")
    try:
        validator: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise RequestError(f"{name} is not a valid JSON schema: at {error.json_path}, {error.message[:200]}.") from None
    except (AttributeError, TypeError, ValueError, RecursionError):
        refuse(name, schema, "a valid JSON schema")


def check_regex(pattern: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(_NAMED_GROUP.sub("(", _CLASS.sub(r"\\w", pattern)))
    except (re.error, OverflowError, RecursionError) as error:
        raise RequestError(f"guided_decoding_guide is not a valid regex: {error}.") from None
