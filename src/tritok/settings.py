"""A deployment's settings, declared once.

Each field is a command-line flag and a string parameter in `config.pbtxt`. Parameter names are stored data:
never rename one. NVIDIA's names are used where NVIDIA has the same setting.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from tritok.contract.backends import BACKENDS, Backend, choose_backend
from tritok.errors import TritokError, show
from tritok.formats import REASONING_PARSERS, TOOL_PARSERS
from tritok.support.parsing import parse_boolean, parse_strings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Format 2 added plugins, request defaults, adapters and reply formats, which a reader of format 1 would ignore.
# Format 3 added the tensors `thinking_token_budget` and `num_reasoning_tokens`.
FORMAT_VERSION = 3
MIB = 1 << 20

T = TypeVar("T")


def _setting(default: T, about: str, group: str = "prompts and replies", **metadata: Any) -> T:
    return field(default=default, metadata={"help": about, "group": group, **metadata})


def _limit(default: T, about: str) -> T:
    return _setting(default, about, "limits")


@dataclass(frozen=True)
class Settings:
    """What `tritok init` stores. An empty string or a zero means "work it out".

    A switch that is on by default has the flag `--no-NAME`, and its help says what that flag does.
    """

    model: str = _setting(DEFAULT_MODEL, "a checkpoint folder or a Hugging Face id", parameter="tokenizer_dir")
    chat_template: str = _setting("", "a Jinja file to use in place of the checkpoint's template", metavar="FILE")
    trust_remote_code: bool = _setting(False, "run the checkpoint's own Python where tritok cannot do without")
    add_special_tokens: bool = _setting(True, "by default, leave BOS off a text_input")
    skip_special_tokens: bool = _setting(True, "by default, keep special tokens in replies")
    tool_parser: str = _setting("auto", "the format of tool calls", choices=("auto", "none", *TOOL_PARSERS))
    reasoning_parser: str = _setting("auto", "the format of reasoning", choices=("auto", "none", *REASONING_PARSERS))
    reply_format: str = _setting("", "a file that says how the model writes reasoning and calls", metavar="FILE")
    trust_assistant_turns: bool = _setting(False, "read every control string in earlier assistant turns as a token")
    trust_system_messages: bool = _setting(
        False, "read control strings in system messages, and in a continued one, as tokens"
    )
    allowed_media_hosts: str = _setting("", "comma-separated hosts from which media URLs may be fetched")
    plugin: tuple[str, ...] = _setting(
        (), "a Python file or module that edits requests or filters replies; repeatable", metavar="FILE"
    )
    request_defaults: str = _setting("", "fields of /generate for requests that leave them out", metavar="JSON")

    backend: str = _setting("auto", "what runs the model", "common", choices=("auto", *BACKENDS))
    engine: str = _setting("", "a built TensorRT-LLM engine", "common", metavar="DIR", parameter="gpt_model_path")
    engine_url: str = _setting("", "remote: the address of a running trtllm-serve", "common", metavar="URL")
    runtime_version: str = _setting("", "the TensorRT-LLM release to write for, if not the one here", "engine")
    skip_version_check: bool = _setting(False, "go on although the guard fails", "engine")
    engine_param: tuple[str, ...] = _setting(
        (), "tensorrtllm: a parameter of NVIDIA's C++ backend; repeatable", "engine", metavar="KEY=VALUE"
    )
    llm_args: str = _setting(
        "", "llmapi: arguments for tensorrt_llm.LLM, as a YAML file or inline YAML or JSON", "common", metavar="YAML"
    )
    lora: tuple[str, ...] = _setting(
        (), "a PEFT adapter that requests can choose by its name; repeatable", "common", metavar="NAME=DIR"
    )
    dtype: str = _setting(
        "auto",
        "transformers: the weights' type",
        "engine",
        choices=("auto", "float32", "float16", "bfloat16"),
    )
    echo_step_ms: float = _setting(0.0, "echo: milliseconds between tokens", "engine")
    streaming: bool = _setting(True, "write a true Triton ensemble, which cannot stream", "Triton")
    preprocessing_instances: int = _setting(1, "instances of the model `preprocessing`", "Triton", minimum=1)
    grpc_address: str = _setting("", "where `ensemble` reaches its own Triton, if not found by itself", "Triton")

    max_input_tokens: int = _limit(0, "longest prompt in tokens (default: from the engine or checkpoint)")
    max_sequence_tokens: int = _limit(0, "prompt plus reply in tokens (default: from the engine or checkpoint)")
    max_prompt_bytes: int = _limit(0, "text in one request (default: 16 a token, and at least 2 MiB)")
    max_batch_rows: int = _limit(128, "prompts in one request")
    max_sequences: int = _limit(32, "beams or returned sequences for one prompt")
    max_messages: int = _limit(4096, "messages, or tools, in one request")
    max_json_depth: int = _limit(64, "nesting in a JSON field")
    max_words: int = _limit(512, "stop, bad or bias words, and end ids, of each kind")
    max_word_bytes: int = _limit(1024, "size of one such word")
    max_template_bytes: int = _limit(0, "a template's output (default: twice --max-prompt-bytes)")
    max_template_seconds: float = _limit(2.0, "time to render a template")
    max_prepare_seconds: float = _limit(20.0, "time to prepare a large request, or one with media or a guide")
    max_guide_seconds: float = _limit(10.0, "time for xgrammar to compile a guide")
    max_requests: int = _limit(1024, "prompts in flight in `ensemble` and the gateway together")
    max_media_items: int = _limit(16, "images and audio clips in one request")
    max_media_bytes: int = _limit(32 * MIB, "media in one request, as sent or fetched")
    max_image_pixels: int = _limit(50_000_000, "pixels in one image")
    max_audio_seconds: float = _limit(600.0, "length of one audio clip")
    max_fetch_seconds: float = _limit(10.0, "time to fetch one media URL")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            choices = spec.metadata.get("choices")
            if choices and value not in choices:
                raise TritokError(f"{spec.name} is {value!r}; use one of {', '.join(choices)}.")
            if type(spec.default) in (int, float):
                least = spec.metadata.get("minimum", 0)
                if not math.isfinite(value) or value < least or (value == 0 and spec.default != 0):
                    raise TritokError(f"{spec.name} is {value}; use a positive number.")

    @property
    def backend_row(self) -> Backend:
        return choose_backend(self.backend, self.engine)

    def to_parameters(self) -> dict[str, str]:
        """The parameters for `config.pbtxt`: the model, and whatever differs from its default."""
        stored = {"tritok_format": str(FORMAT_VERSION), "tokenizer_dir": self.model}
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value != spec.default:
                stored[_parameter(spec)] = _stored_form(value)
        return stored

    @classmethod
    def from_parameters(cls, stored: Mapping[str, str]) -> Settings:
        """Reads `config.pbtxt` parameters. An unfilled optional `${...}` keeps its default."""
        version = stored.get("tritok_format", str(FORMAT_VERSION))
        if not version.isdigit() or int(version) > FORMAT_VERSION:
            raise TritokError(
                f"This repository has format {version}, and this tritok reads up to {FORMAT_VERSION}. "
                "Upgrade tritok, or write the repository again with `tritok init`."
            )
        model = stored.get("tokenizer_dir", "")
        if not model or _unfilled(model):
            raise TritokError(
                f"The parameter tokenizer_dir is {model!r}. Set it to a checkpoint folder or a Hugging Face id."
            )
        values = {}
        for spec in fields(cls):
            text = stored.get(_parameter(spec), "")
            if text and not _unfilled(text):
                values[spec.name] = _parse(spec, text)
        return cls(**values)


def _parameter(spec: Field[Any]) -> str:
    return str(spec.metadata.get("parameter", spec.name))


def _unfilled(text: str) -> bool:
    return text.startswith("${") and text.endswith("}")


def _stored_form(value: Any) -> str:
    if isinstance(value, (bool, tuple)):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def _parse(spec: Field[Any], text: str) -> Any:
    kind: Any = type(spec.default)
    value: Any = None
    if kind is bool:
        value, needed = parse_boolean(text), "true or false"
    elif kind is tuple:
        value, needed = parse_strings(text), 'a JSON list of strings, such as ["a", "b"]'
    else:
        needed = "a number"
        with contextlib.suppress(ValueError):
            value = kind(text)
    if value is None:
        raise TritokError(f"The parameter {_parameter(spec)} is {show(text)}; use {needed}.")
    return value
