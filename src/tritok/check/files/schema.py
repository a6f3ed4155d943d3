"""Whether a config keeps to Triton's `ModelConfig`, by protobuf's own parser."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tritok.check.findings import Finding, warning
from tritok.errors import closest
from tritok.repository.pbtxt import Value
from tritok.repository.read import ModelFolder

try:
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2
except (ImportError, RuntimeError):
    model_config_pb2 = None

_UNKNOWN_FIELD = re.compile(r'Message type "(.+?)" has no field named "(.+?)"')
# The parser puts the place, and sometimes the whole line, before its message.
_PLACE = re.compile(r"^\d+:\d+ : ('.*': )?", re.DOTALL)


def enum_name(value: Value, enum: str) -> str:
    """The name of a value of one of Triton's enums. It may be written as a number, and an absent one is the first."""
    if model_config_pb2 is None or (value.text and value.integer is None):
        return value.text
    values = model_config_pb2.DESCRIPTOR.pool.FindEnumTypeByName(f"inference.{enum}").values_by_number
    if known := values.get(value.integer or 0):
        return str(known.name)
    return value.text


def warn_if_unavailable() -> Iterator[Finding]:
    if model_config_pb2 is None:
        found = "The configs' field names and types were not examined, since this Python has no tritonclient."
        yield warning("config-fields-unread", found, "Triton's schema.", "Run the check where tritok is installed.")


def check_fields(model: ModelFolder) -> Iterator[Finding]:
    """Reports the first field that Triton would refuse."""
    if model_config_pb2 is None:
        return
    try:
        text_format.Parse(model.path.read_bytes().decode(errors="replace"), model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        problem, fix = _PLACE.sub("", str(error)), "Correct it."
        if unknown := _UNKNOWN_FIELD.search(problem):
            fix = "Remove it. A backend's own settings go under `parameters`."
            known = model_config_pb2.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1]).fields_by_name
            if meant := closest(unknown[2], known):
                fix = f"Did you mean {meant}?"
        found = f"{model.path}:{error.GetLine() or 1} does not fit Triton's schema: {problem}"
        yield Finding("config-invalid", found, "only Triton's fields, each once and of its own type.", fix)
