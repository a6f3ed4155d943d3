"""Checks a call of a `strict` tool, since no guide covers every keyword or every way in which a call can be written.

The check runs between other replies' tokens, so its time must be linear in the call. jsonschema-rs sees to that: its
regex engine never backtracks, and it applies a referenced schema to a value only once. `preprocessing.guides` bounds
the constant factor, when the request is prepared.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import jsonschema_rs

from tritok.support.parsing import unique_keys

# For all the patterns of one schema, once they are compiled.
MAX_PATTERN_BYTES = 1 << 23


def compile_schema(schema: Any, pattern_bytes: int = MAX_PATTERN_BYTES) -> jsonschema_rs.Validator:
    """Builds a validator that fetches nothing and never backtracks. Raises `ValueError`."""
    patterns = jsonschema_rs.RegexOptions(size_limit=pattern_bytes)
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=True, pattern_options=patterns)


def fits(arguments: str, schema: Any) -> bool:
    """Whether a call's arguments, as JSON text, are valid under the schema."""
    validator = _validator(json.dumps(schema))
    try:
        return validator.is_valid(json.loads(arguments, object_pairs_hook=unique_keys))
    except ValueError:
        # A repeated key or half of a surrogate pair, which clients read in different ways.
        return False


@lru_cache(maxsize=32)
def _validator(schema: str) -> jsonschema_rs.Validator:
    return compile_schema(json.loads(schema))
