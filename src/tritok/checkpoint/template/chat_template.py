"""Finds a checkpoint's chat template, and renders it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jinja2

from tritok.checkpoint.files import Folder, read_text, token_text
from tritok.checkpoint.template.sandbox import TemplateRefusalError, compile_template
from tritok.errors import CheckpointError, RequestError
from tritok.settings import MIB

Message = dict[str, Any]


class ChatTemplate:
    """One template, or a named set of which `tool_use` serves requests with tools."""

    def __init__(
        self, texts: Mapping[str, str], source: str, tokens: Mapping[str, str], keeps_result_order: bool = False
    ) -> None:
        """`keeps_result_order` says that the maker's encoder writes tool results with their ids, in the order given."""
        if "default" not in texts:
            if len(texts) != 1:
                raise CheckpointError(
                    f"{source} has the chat templates {', '.join(texts)}, and none is named default. "
                    "Save the one you want to a file, and pass it with --chat-template."
                )
            texts = {"default": next(iter(texts.values()))}
        self.source = source
        self.keeps_result_order = keeps_result_order
        self._texts = {False: texts["default"], True: texts.get("tool_use", texts["default"])}
        self._tokens = dict(tokens)
        try:
            self._compiled = {text: compile_template(text) for text in set(self._texts.values())}
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"The chat template in {source} is not valid Jinja (line {error.lineno}: {error.message}). "
                "Correct it, or pass another with --chat-template."
            ) from None

    def text(self, tools: bool = False) -> str:
        return self._texts[tools]

    def render(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        max_size: int = 16 * MIB,
        max_seconds: float = 2.0,
    ) -> str:
        """The text that transformers' `apply_chat_template` gives."""
        context = {"documents": None, **self._tokens, **(variables or {})}
        context.update(messages=messages, tools=tools, add_generation_prompt=add_generation_prompt)
        try:
            return self._compiled[self.text(bool(tools))](context, max_size, max_seconds)
        except RequestError:
            raise
        except TemplateRefusalError as error:
            raise RequestError(f"The chat template refuses these messages: {error}", "template") from None
        except Exception as error:
            raise RequestError(
                f"The chat template cannot render these messages ({type(error).__name__}: {error}).",
                "template",
            ) from None


def load_template(folder: Folder, tokens: Mapping[str, str], override: str = "") -> ChatTemplate | None:
    """`tokens` are the defaults of variables such as `eos_token`; the checkpoint's configs win."""
    texts, source = ({"default": override}, "--chat-template") if override else _find(folder)
    if not texts:
        return None
    named = dict(tokens)
    for config in (folder.special_tokens_map, folder.tokenizer_config):
        extra = config.get("extra_special_tokens")
        for key, value in {**config, **(extra if isinstance(extra, dict) else {})}.items():
            text = token_text(value[0] if isinstance(value, list) and value else value)
            if key.endswith("_token") and text:
                named[key] = text
    return ChatTemplate(texts, source, named)


def _find(folder: Folder) -> tuple[dict[str, str], str]:
    if folder.has("chat_template.jinja"):
        others = sorted(folder.path.glob("additional_chat_templates/*.jinja"))
        texts = {path.stem: read_text(path) for path in others}
        return texts | {"default": read_text(folder.path / "chat_template.jinja")}, "chat_template.jinja"
    source = "chat_template.json"
    value = folder.json(source).get("chat_template")
    if not value:
        source, value = "tokenizer_config.json", folder.tokenizer_config.get("chat_template")
    if isinstance(value, str):
        value = {"default": value} if value.strip() else {}
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if value and not (isinstance(value, dict) and all(isinstance(text, str) for text in value.values())):
        raise CheckpointError(
            f"chat_template in {folder.path / source} is neither text nor a list of names and templates. "
            "Correct it, or pass a template with --chat-template."
        )
    return value or {}, source
