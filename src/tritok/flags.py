"""The flags of `tritok serve`, from the command line or from Python -> `Settings`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from tritok.checkpoint.files import read_text
from tritok.checks import as_json_text
from tritok.errors import RequestError, TritokError, show
from tritok.formats.files import read_format
from tritok.plugins import pin_plugin
from tritok.settings import Settings
from tritok.unknown_keys import refuse_if_misspelt

FLAG_NAMES = frozenset(spec.name for spec in fields(Settings))


def settings_from_flags(flags: Mapping[str, Any]) -> Settings:
    """None leaves a flag out. A plugin is stored as its full path, and any other file as its text."""
    values = {}
    for name, value in flags.items():
        if name not in FLAG_NAMES:
            raise _unknown_flag(name)
        if isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        elif value is not None:
            values[name] = value

    template = values.get("chat_template", "")
    if template and "{{" not in template and "{%" not in template:
        values["chat_template"] = read_text(Path(template).expanduser())
    if values.get("reply_format"):
        values["reply_format"] = read_text(Path(values["reply_format"]).expanduser())
        read_format(values["reply_format"])
    if values.get("llm_args"):
        values["llm_args"] = read_text(Path(values["llm_args"]).expanduser())
    plugins = values.get("plugin", ())
    if isinstance(plugins, str):
        plugins = [plugins]
    values["plugin"] = tuple(pin_plugin(os.fspath(plugin)) for plugin in plugins)
    values["request_defaults"] = as_json_text("request_defaults", values.get("request_defaults", ""))
    return Settings(**values)


def _unknown_flag(name: str) -> TritokError:
    try:
        refuse_if_misspelt(name, FLAG_NAMES, {})
    except RequestError as error:
        return TritokError(str(error))
    return TritokError(f"{show(name)} is no flag of `tritok serve`. Write a flag such as --max-words as max_words.")
