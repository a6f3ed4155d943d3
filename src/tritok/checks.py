"""Checks for single values. Each takes the field's name, the value and the limits, and returns the clean value."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from operator import countOf
from typing import Any, NoReturn

from tritok.errors import RequestError, show
from tritok.settings import Settings

Check = Callable[[str, Any, Settings], Any]

INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4e38
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def refuse(name: str, value: object, needed: str) -> NoReturn:
    raise RequestError(f"{name} is {show(value)}, but must be {needed}.")


def over_limit(what: str, found: object, limit: object, flag: str) -> RequestError:
    return RequestError(f"{what} is {found}, over the limit of {limit}. Send less, or raise {flag}.", "limit")


def boolean(name: str, value: Any, _: Settings) -> bool:
    if type(value) is not bool:
        refuse(name, value, "true or false")
    return value


def integer(least: int, most: int = INT32_MAX) -> Check:
    def check(name: str, value: Any, _: Settings) -> int:
        if type(value) is not int or not least <= value <= most:
            refuse(name, value, f"a whole number from {least} to {most}")
        return value

    return check


def number(least: float = -_FLOAT32_MAX, most: float = _FLOAT32_MAX, *, above: bool = False) -> Check:
    needed = "a finite number"
    if least > -_FLOAT32_MAX:
        needed += f" above {least:g}" if above else f" from {least:g}"
        needed += f" to {most:g}" if most < _FLOAT32_MAX else "" if above else " up"

    def check(name: str, value: Any, _: Settings) -> float:
        if type(value) not in (int, float) or not least <= value <= most or (above and value == least):
            # A float32 tensor turns 1.1 into 1.100000023841858.
            refuse(name, float(f"{value:.7g}") if type(value) is float else value, needed)
        return float(value)

    return check


def text(name: str, value: Any, _: Settings) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            return value if value.isascii() else value.encode().decode()
    except UnicodeError as error:
        position = getattr(error, "start", 0)
        raise RequestError(
            f"{name} is not valid UTF-8 at position {position}: a broken character or a lone surrogate."
        ) from None
    refuse(name, value, "a string")


def word(name: str, value: Any, settings: Settings) -> str:
    if isinstance(value, (str, bytes)):
        size = len(value.encode(errors="replace") if isinstance(value, str) else value)
        if size > settings.max_word_bytes:
            raise over_limit(f"The size in bytes of one of {name}", size, settings.max_word_bytes, "--max-word-bytes")
    return text(name, value, settings)


def several(item: Check) -> Check:
    def check(name: str, value: Any, settings: Settings) -> list[Any]:
        values = value if isinstance(value, list) else [value]
        if len(values) > settings.max_words:
            raise over_limit(f"The number of {name}", len(values), settings.max_words, "--max-words")
        return [item(name, one, settings) for one in values]

    return check


def _no_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(digits: str) -> float:
    value = float(digits)
    return value if math.isfinite(value) else _no_constant(digits[:20])


JSON_DECODER = json.JSONDecoder(parse_constant=_no_constant, parse_float=_finite)


def parse_json(name: str, source: str, settings: Settings) -> Any:
    limit = settings.max_json_depth
    try:
        value = JSON_DECODER.decode(source.removeprefix("\ufeff"))
    except RecursionError:
        raise over_limit(f"The nesting of {name}", "very deep", limit, "--max-json-depth") from None
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    if _may_nest_deeper(source, value, limit) and (depth := _depth(value)) > limit:
        raise over_limit(f"The nesting of {name}", depth, limit, "--max-json-depth")
    if "\\u" in source and _ESCAPED_SURROGATE.search(source):
        text(name, json.dumps(value, ensure_ascii=False), settings)
    return value


def _may_nest_deeper(source: str, value: Any, limit: int) -> bool:
    """Each level needs a bracket. The items of the top list, such as messages, all share one level."""
    siblings = countOf(map(type, value), dict) - 1 if type(value) is list else 0
    return source.count("[") + source.count("{") - max(siblings, 0) > limit


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [item for item in level if type(item) in (list, dict)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if type(item) is dict else item)]
    return depth


def json_of(kind: type, needed: str) -> Check:
    """JSON in a string, as Triton carries it, or the value itself. An empty string is no value."""

    def check(name: str, value: Any, settings: Settings) -> Any:
        source = text(name, as_json_text(name, value), settings)
        if not source or source.isspace():
            return None
        parsed = parse_json(name, source, settings)
        if parsed is not None and type(parsed) is not kind:
            refuse(name, parsed, needed)
        return parsed

    return check


def as_json_text(name: str, value: Any) -> str | bytes:
    if isinstance(value, (str, bytes)):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}.") from None
