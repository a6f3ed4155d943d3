"""What becomes of a request's key that is no field, on every route."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Collection, Mapping
from functools import lru_cache

from tritok.errors import RequestError, show

log = logging.getLogger(__name__)

_MOST_KEYS = 64
_LONGEST_KEY = 80
_LEAST_LIKENESS = 0.8
_MOST_LOGGED = 1000
_logged: set[str] = set()


class MisspeltKeyError(RequestError):
    """Its one field is the key, as the client spelt it."""


def check_unknown_keys(keys: Collection[str], known: frozenset[str], hints: Mapping[str, str]) -> None:
    """Refuses a key that was meant to be one of `known`, by its likeness or by `hints`. Any other is logged, once."""
    if len(keys) > _MOST_KEYS:
        raise RequestError(f"The request has {len(keys)} unknown keys, over the limit of {_MOST_KEYS}.", "limit")
    for whole_key in keys:
        key = whole_key[:_LONGEST_KEY]
        refuse_if_misspelt(key, known, hints)
        if key not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(key)
            log.warning("Requests carry the unknown key %s, which has no effect.", show(key))


def refuse_if_misspelt(key: str, known: frozenset[str], hints: Mapping[str, str]) -> None:
    plain = key.lower().replace("-", "_")
    meant = hints.get(plain) or _nearest(plain, known)
    if meant:
        raise MisspeltKeyError(f"Unknown key {show(key)}. Did you mean {meant}?", fields=[key])


# A client sends the same keys in every request, and one search costs more than the rest of a short request.
@lru_cache(maxsize=_MOST_LOGGED)
def _nearest(key: str, known: frozenset[str]) -> str:
    matches = difflib.get_close_matches(key, known, 1, _LEAST_LIKENESS)
    return next(iter(matches), "")
