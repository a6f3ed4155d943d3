"""The API keys that the gateway admits: those of `--api-key`, and the named ones of `--api-keys`."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritok.errors import TritokError
from tritok.gateway.errors import ApiError
from tritok.support.yaml_file import Entry, read_entries, texts_of

log = logging.getLogger(__name__)

# A name goes into log lines and metric labels as it is.
_NAME = re.compile(r"\w[\w.@/-]{0,63}")
# What every client can send in a header.
_KEY = re.compile(r"[!-~]+")
_RELOAD_SECONDS = 1.0


@dataclass(frozen=True)
class Caller:
    # Empty for a key without a name, and where the server asks for no key.
    name: str = ""
    # Whose stored responses it may use. A name's responses outlast a change of its key.
    owner: bytes = b""


class ApiKeys:
    """Without keys and without a file, it admits everyone. Raises `TritokError` for a file that cannot be used."""

    def __init__(self, keys: Sequence[str] = (), path: Path | None = None) -> None:
        self._unnamed = {_digest(key): Caller(owner=key) for key in map(os.fsencode, keys)}
        self._path = path
        self._named = _read_file(path) if path else {}
        self._read_at = time.monotonic()
        self._fault = ""
        self._content: bytes | None = None

    def names(self) -> set[str]:
        self._refresh()
        return {caller.name for caller in (*self._named.values(), *self._unnamed.values())} or {""}

    def authorize(self, headers: Mapping[str, str]) -> Caller:
        """Says who sent a request, or raises a 401. Either protocol's header will do."""
        if not self._unnamed and not self._path:
            return Caller()
        self._refresh()
        sent = [headers.get("x-api-key", "")]
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            sent.insert(0, bearer)
        for key in sent:
            digest = _digest(key.strip(" ").encode("latin-1"))
            if caller := self._named.get(digest) or self._unnamed.get(digest):
                return caller
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")

    def _refresh(self) -> None:
        """It compares contents, since a swapped link or a copied file need not have a new time."""
        path = self._path
        if not path or time.monotonic() - self._read_at < _RELOAD_SECONDS:
            return
        self._read_at = time.monotonic()
        try:
            content = path.read_bytes()
        except OSError:
            content = None
        if content is not None and content == self._content:
            return
        self._content = content
        try:
            named = _read_file(path)
        except TritokError as error:
            if str(error) != self._fault:
                log.warning("warning: %s The keys that it last had stay in force.", error)
            self._fault = str(error)
            return
        if named != self._named or self._fault:
            log.info("The keys in %s have changed. It now has %d.", path, len(named))
        self._named, self._fault = named, ""


def _digest(key: bytes) -> bytes:
    """Keys are looked up by their digests, so that the time of a refusal tells nothing about them."""
    return hashlib.sha256(key).digest()


def _read_file(path: Path) -> dict[bytes, Caller]:
    """Returns each key's caller, by the key's digest."""
    callers: dict[bytes, Caller] = {}
    lines: dict[str, int] = {}
    try:
        for entry in read_entries(path):
            keys = _keys_of(entry)
            if entry.name in lines:
                raise ValueError(
                    f"line {entry.line} repeats the name of line {lines[entry.name]}. For two keys, write a list"
                )
            lines[entry.name] = entry.line
            for digest in (_digest(key.encode()) for key in keys):
                if digest in callers:
                    first = lines[callers[digest].name]
                    raise ValueError(f"line {entry.line} repeats a key of line {first}. Give each name its own")
                # No key has a line break, so none can own what a name does.
                callers[digest] = Caller(entry.name, f"\n{entry.name}".encode())
        if not callers:
            raise ValueError("it has no keys. Write `name: key` on each line")
    except ValueError as error:
        raise TritokError(f"--api-keys {path} cannot be used: {error}.") from None
    return callers


def _keys_of(entry: Entry) -> list[str]:
    if not _NAME.fullmatch(entry.name):
        raise ValueError(f"the name on line {entry.line} must be up to 64 letters, digits and signs from `_.@/-`")
    try:
        keys = [key.strip() for key in texts_of(entry.value)]
    except ValueError as error:
        raise ValueError(f"the key on line {entry.line} {error}") from None
    if not keys or not all(map(_KEY.fullmatch, keys)):
        raise ValueError(f"the key on line {entry.line} must be one or more ASCII characters, without spaces")
    return keys
