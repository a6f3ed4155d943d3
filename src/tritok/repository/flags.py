"""The flags of `tritok serve`, from the command line or from Python -> `Settings`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from tritok.checkpoint.adapters import pin_adapter
from tritok.checkpoint.files import at_revision, read_text
from tritok.contract.unread_fields import refuse_if_misspelt
from tritok.contract.values import as_json_text
from tritok.errors import RequestError, TritokError, show
from tritok.formats.files import read_format
from tritok.plugins import pin_plugin
from tritok.settings import DEFAULT_MODEL, Settings
from tritok.support.parsing import unique_keys

FLAG_NAMES = frozenset(spec.name for spec in fields(Settings)) | {"revision"}
# What names and values have, and a file's name has not.
_YAML_SIGNS = re.compile(r"^\s*\{|:\s|=")


def settings_from_flags(flags: Mapping[str, Any]) -> Settings:
    """None leaves a flag out. A plugin or an adapter is stored as its full path, and any other file as its text."""
    values = {}
    for name, value in flags.items():
        if name not in FLAG_NAMES:
            raise _unknown_flag(name)
        if isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        elif value is not None:
            values[name] = value

    if "revision" in values:
        values["model"] = at_revision(values.get("model", DEFAULT_MODEL), values.pop("revision"))
    template = values.get("chat_template", "")
    if template and "{{" not in template and "{%" not in template:
        values["chat_template"] = read_text(Path(template).expanduser())
    if values.get("reply_format"):
        values["reply_format"] = read_text(Path(values["reply_format"]).expanduser())
        read_format(values["reply_format"])
    if values.get("llm_args"):
        values["llm_args"] = _inline_or_from_file(values["llm_args"])
    values["plugin"] = tuple(pin_plugin(plugin) for plugin in _listed(values.get("plugin", ())))
    values["lora"] = tuple(pin_adapter(adapter) for adapter in _listed(values.get("lora", ())))
    values["engine_param"] = tuple(_listed(values.get("engine_param", ())))
    values["request_defaults"] = as_json_text("request_defaults", values.get("request_defaults", ""))
    _refuse_repeated_defaults(values["request_defaults"])
    return Settings(**values)


def _refuse_repeated_defaults(text: str) -> None:
    try:
        json.loads(text, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, RecursionError):
        # Preprocessing reads the defaults, and reports any other fault.
        return
    except ValueError as error:
        raise TritokError(f"--request-defaults cannot be used: {error}. Keep one.") from None


def _listed(given: Any) -> list[str]:
    """The values of a repeatable flag. From Python, it may also be one value, or a mapping for `KEY=VALUE`."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]
    return [os.fspath(value) for value in given]


def _inline_or_from_file(given: Any) -> str:
    if not isinstance(given, str):
        return json.dumps(given)
    if os.path.exists(given) or not _YAML_SIGNS.search(given):
        return read_text(Path(given).expanduser())
    return given


def _unknown_flag(name: str) -> TritokError:
    try:
        refuse_if_misspelt(name, FLAG_NAMES, {})
    except RequestError as error:
        return TritokError(str(error))
    return TritokError(f"{show(name)} is no flag of `tritok serve`. Write a flag such as --max-words as max_words.")
