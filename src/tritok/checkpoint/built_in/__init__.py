"""Chat templates for checkpoints whose makers ship code in place of one."""

import json
import re
from functools import partial
from importlib import resources
from typing import Any

from tritok.checkpoint.files import Folder, read_bytes
from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.vocabulary_files import read_tekken, tekken_file

_MISTRAL_VERSIONS = (3, 7, 11, 13, 15)
_DEEPSEEK_TOKENS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "｜DSML｜")
# `model_type`, which also names the template -> the encoder that the checkpoint ships.
_DEEPSEEK_ENCODERS = {"deepseek_v32": "encoding/encoding_dsv32.py", "deepseek_v4": "encoding/encoding_dsv4.py"}


def built_in_template(folder: Folder, tokenizer: Tokenizer) -> ChatTemplate | None:
    return _mistral(folder, tokenizer) or _deepseek(folder, tokenizer)


def _mistral(folder: Folder, tokenizer: Tokenizer) -> ChatTemplate | None:
    path = tekken_file(folder)
    if path is None:
        return None
    tekken = read_tekken(path)
    if tekken.version not in _MISTRAL_VERSIONS:
        return None
    variables: dict[str, Any] = {
        "tekken_version": tekken.version,
        "tekken_efforts": tekken.settings.get("reasoning_effort"),
        "tekken_thinks": tekken.version >= 13 and "[THINK]" in tekken.specials,
        "json_or_text": partial(_json_or_text, tokenizer.control),
    }
    source = f"built in for {path.name}, version {tekken.version}"
    return ChatTemplate({"default": _read("mistral")}, source, variables, keeps_result_order=tekken.version < 11)


def _json_or_text(control: re.Pattern[str], text: str) -> Any:
    """A tool's result as a value, if it is JSON. Escapes that spell a control string stay as they were written."""
    try:
        value = json.loads(text)
        written = json.dumps(value, ensure_ascii=False)
        # A lone surrogate cannot be encoded.
        written.encode()
    except (RecursionError, ValueError):
        return text
    if control.search(written):
        return text
    return value


def _deepseek(folder: Folder, tokenizer: Tokenizer) -> ChatTemplate | None:
    if not all(token in tokenizer.added for token in _DEEPSEEK_TOKENS):
        return None
    shipped = [name for name, encoder in _DEEPSEEK_ENCODERS.items() if folder.has(encoder)]
    name = shipped[0] if shipped else str(folder.config.get("model_type"))
    if name not in _DEEPSEEK_ENCODERS:
        return None
    # V4's first release had two levels of effort. Only its encoder tells it from the later ones, which have three.
    two_efforts = bool(shipped) and b"REASONING_EFFORT_MAX" in read_bytes(folder.path / _DEEPSEEK_ENCODERS[name])
    variables: dict[str, Any] = {"two_efforts": two_efforts}
    return ChatTemplate({"default": _read("deepseek") + _read(name)}, f"built in for {name}", variables)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")
