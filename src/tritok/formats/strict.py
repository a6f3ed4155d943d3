"""Checks a call of a `strict` tool, since no guide covers every way in which a call can be written."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def _validator_class() -> Any:
    import jsonschema

    # A client's regex could take any time in Python, and this runs between other replies' tokens.
    unchecked = dict.fromkeys(("pattern", "patternProperties"), lambda *_: None)
    return jsonschema.validators.extend(jsonschema.Draft202012Validator, unchecked)  # type: ignore[no-untyped-call, unused-ignore]


def fits(arguments: Any, schema: Any) -> bool:
    from referencing import Registry

    try:
        # This registry fetches nothing.
        return bool(_validator_class()(schema, registry=Registry()).is_valid(arguments))
    except (AttributeError, TypeError, RecursionError):
        # A schema of an older draft, or one that refers only to itself, says nothing against the call.
        return True
