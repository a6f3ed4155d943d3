"""Checks for single values. Each takes the field's name, the value and the limits, and returns the clean value."""

import json
import math
import re
import struct
from collections.abc import Callable
from typing import Any, NoReturn

from tritok.errors import RequestError, show
from tritok.settings import Settings

Check = Callable[[str, Any, Settings], Any]

INT32_MAX = 2**31 - 1
UINT64_MAX = 2**64 - 1
_FLOAT32_MAX = 3.4e38
_FLOAT32 = struct.Struct("<f")
_FIELD_NAME = re.compile(r"[a-z_]+")


def field_in(path: str) -> tuple[str, ...]:
    """The field that a path such as `messages[2].role` lies in, for `RequestError.fields`. A phrase has none."""
    match = _FIELD_NAME.match(path)
    if match is None:
        return ()
    return (match[0],)


def refuse(name: str, value: object, needed: str, *fields: str) -> NoReturn:
    """`fields` are those that the message names, where that is not just the one that `name` starts with."""
    raise RequestError(f"{name} is {show(value)}, but must be {needed}.", fields=fields or field_in(name))


def over_limit(what: str, found: object, limit: object, flag: str, path: str = "") -> RequestError:
    message = f"{what} is {found}, over the limit of {limit}. Send less, or raise {flag}."
    return RequestError(message, "limit", fields=field_in(path))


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
    """With `above`, `least` itself is refused."""
    needed = "a finite number"
    if above:
        needed += f" above {least:g}"
    elif most < _FLOAT32_MAX:
        needed += f" from {least:g} to {most:g}"
    elif least > -_FLOAT32_MAX:
        needed += f" from {least:g} up"

    def check(name: str, value: Any, _: Settings) -> float:
        if type(value) is float and abs(value) <= _FLOAT32_MAX:
            value = _as_float32(value)
        if type(value) not in (int, float) or not least <= value <= most or (above and value == least):
            refuse(name, value, needed)
        return float(value)

    return check


def _as_float32(value: float) -> float:
    """The shortest decimal that is the same float32.

    A tensor turns 1.1 into 1.100000023841858. This turns it back, so a value is the same on every route.
    """
    packed = _FLOAT32.pack(value)
    [exact] = _FLOAT32.unpack(packed)
    for digits in (6, 7, 8):
        shorter = float(f"{exact:.{digits}g}")
        if _FLOAT32.pack(shorter) == packed:
            return shorter
    return float(f"{exact:.9g}")


def text(name: str, value: Any, _: Settings) -> str:
    if not isinstance(value, (str, bytes)):
        refuse(name, value, "a string")
    try:
        if isinstance(value, bytes):
            return value.decode()
        # Only a lone surrogate fails here.
        value.encode()
        return value
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise RequestError(
            f"{name} is not valid UTF-8 at position {error.start}: a broken character or a lone surrogate.",
            fields=field_in(name),
        ) from None


def word(name: str, value: Any, settings: Settings) -> str:
    clean = text(name, value, settings)
    size = len(clean.encode())
    if size > settings.max_word_bytes:
        raise over_limit(f"The size in bytes of one of {name}", size, settings.max_word_bytes, "--max-word-bytes", name)
    return clean


def several(check_item: Check) -> Check:
    """A list, or a single item in place of one."""

    def check(name: str, value: Any, settings: Settings) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            value = [value]
        if len(value) > settings.max_words:
            raise over_limit(f"The number of {name}", len(value), settings.max_words, "--max-words", name)
        return [check_item(name, item, settings) for item in value]

    return check


def token_ids(name: str, value: Any, _: Settings) -> list[int]:
    if not isinstance(value, (list, tuple)) or not set(map(type, value)) <= {int}:
        refuse(name, value, "a list of token ids")
    return list(value)


def json_text(name: str, value: Any, settings: Settings) -> str:
    """A string as it is, and any other value as JSON."""
    return text(name, as_json_text(name, value), settings)


def json_of(kind: type, needed: str) -> Check:
    """JSON in a string, as Triton carries it, or the value itself, which is copied. An empty string is no value."""

    def check(name: str, value: Any, settings: Settings) -> Any:
        source = as_json_text(name, value)
        if not source or source.isspace():
            return None
        parsed = parse_json(name, source, settings)
        if parsed is not None and type(parsed) is not kind:
            refuse(name, parsed, needed)
        return parsed

    return check


def word_or_json(name: str, value: Any, settings: Settings) -> Any:
    """A bare word, such as `auto`, or a JSON string or object."""
    source = json_text(name, value, settings).strip()
    if source.startswith(("{", '"')):
        return parse_json(name, source, settings)
    return source or None


def as_json_text(name: str, value: Any) -> str | bytes:
    if isinstance(value, (str, bytes)):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}.", fields=field_in(name)) from None


def load_json(source: bytes) -> Any:
    """As `json.loads`, but NaN and numbers that overflow are a `ValueError` too."""
    try:
        return _load_clean_json(source)
    except ValueError:
        return _load_json_slowly(source)


def _load_clean_json(source: str | bytes) -> Any:
    """Raises `ValueError` for all that is not plain JSON in valid Unicode."""
    # `tritok check` imports this module, and needs only the standard library.
    import msgspec

    try:
        return msgspec.json.decode(source)
    except msgspec.DecodeError as error:
        raise ValueError(error) from None


def _load_json_slowly(source: bytes) -> Any:
    """It takes a byte order mark, and names the line and column of a mistake."""
    return json.loads(source, parse_constant=_finite_number, parse_float=_finite_number)


def _finite_number(digits: str) -> float:
    value = float(digits)
    if not math.isfinite(value):
        raise ValueError(f"{digits[:20]} is not a JSON number")
    return value


def parse_json(name: str, source: str | bytes, settings: Settings) -> Any:
    limit = settings.max_json_depth
    try:
        try:
            value = _load_clean_json(source)
        except ValueError:
            value = _load_doubtful_json(name, source, settings)
    except RecursionError:
        raise over_limit(f"The nesting of {name}", "very deep", limit, "--max-json-depth", name) from None
    depth = _depth(value)
    if depth > limit:
        raise over_limit(f"The nesting of {name}", depth, limit, "--max-json-depth", name)
    return value


def _load_doubtful_json(name: str, source: str | bytes, settings: Settings) -> Any:
    data = text(name, source, settings).encode()
    try:
        value = _load_json_slowly(data)
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON: {error}.", fields=field_in(name)) from None
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    json_text(name, [value], settings)
    return value


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [item for item in level if type(item) is dict or type(item) is list]:
        depth += 1
        level = []
        for container in containers:
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)
    return depth
