"""Finds a checkpoint's folder, and reads its files as people save them. Only a download needs a library."""

import contextlib
import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tritok.errors import CheckpointError, one_line
from tritok.support.parsing import as_path, decode_text

Json = dict[str, Any]

_LFS_POINTER = b"version https://git-lfs"
_AGAIN = "Download or copy it again."

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@[^/@]+)?")
TEXT_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
# Those of them that can change a prompt. A trainer may be writing others, such as its log.
_PROMPT_FILE = re.compile(r"(token|vocab|merges|tekken|params|chat_template).*|.*(config|tokens|map)\.json")
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "consolidated*"]


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if _LFS_POINTER in data[:32]:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
    if not data.strip():
        raise CheckpointError(f"{path} is empty. {_AGAIN}")
    return data


def read_text(path: Path) -> str:
    try:
        return decode_text(read_bytes(path)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8; if it was cut off, copy it again."
        ) from None


def read_json(path: Path) -> Json:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is cut off or is not JSON ({error.msg}: line {error.lineno}, column {error.colno}). {_AGAIN}"
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds a {type(value).__name__}, not a JSON object. {_AGAIN}")
    return value


def damaged(path: Path, detail: object) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({detail}). {_AGAIN}")


def token_text(value: object) -> str | None:
    """A token as configs give it: plain text, or an object with `content`."""
    if isinstance(value, dict):
        value = value.get("content")
    return value if isinstance(value, str) and value else None


class Folder:
    """A checkpoint's configs. A missing one reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        # A dangling link counts, so that reading it reports the file instead of passing over it.
        return (self.path / name).is_file() or (self.path / name).is_symlink()

    def json(self, name: str) -> Json:
        return read_json(self.path / name) if self.has(name) else {}

    @cached_property
    def config(self) -> Json:
        return self.json("config.json")

    @cached_property
    def generation_config(self) -> Json:
        return self.json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> Json:
        return self.json("tokenizer_config.json")

    @cached_property
    def special_tokens_map(self) -> Json:
        return self.json("special_tokens_map.json")

    def model_value(self, *keys: str) -> Any:
        """The first of `keys` that `config.json` sets, at its top or in its language model's part."""
        parts = [self.config, *(self.config.get(k) for k in ("text_config", "llm_config", "language_config"))]
        found = (part.get(key) for key in keys for part in parts if isinstance(part, dict))
        return next((value for value in found if value is not None), None)

    def named_tokens(self, key: str) -> list[tuple[str, str]]:
        """Each (text, file) that the tokenizer's configs give for a key such as `eos_token`."""
        found = []
        for name, config in (
            ("tokenizer_config.json", self.tokenizer_config),
            ("special_tokens_map.json", self.special_tokens_map),
        ):
            value = config.get(key)
            for item in value if isinstance(value, list) else [value]:
                if text := token_text(item):
                    found.append((text, name))
        return found


def check_weights(path: Path) -> None:
    """Refuses a folder whose weights are missing, still pointers, or cut off."""
    files = sorted(path.glob("model*.safetensors")) or sorted(path.glob("pytorch_model*.bin"))
    if not files and (path / "adapter_config.json").exists():
        raise CheckpointError(
            f"{path} holds only an adapter (adapter_config.json). Merge it into its base model, and serve that."
        )
    if not files:
        raise CheckpointError(
            f"{path} has no weights (model.safetensors). Download them, pass a built --engine, "
            "or try the tokenizer alone with --backend echo."
        )
    for file in files:
        size = file.stat().st_size if file.exists() else 0
        if size < 1024:
            read_bytes(file)
        if file.suffix == ".safetensors":
            with file.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                try:
                    header = json.loads(stream.read(min(length, size)))
                    end = max(entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry)
                except (AttributeError, TypeError, ValueError):
                    raise damaged(file, "it has no safetensors header") from None
            if size < 8 + length + end:
                raise damaged(file, f"it has {size} of {8 + length + end} bytes")


def at_revision(model: str, revision: str) -> str:
    """Returns `ID@REVISION`, as Hugging Face's own paths have it. Whatever locates that finds the same files."""
    match = _HUB_ID.fullmatch(model)
    if not match or as_path(model).exists():
        raise CheckpointError(f"--revision is for a Hugging Face id, and {model} is a path. Leave it out.")
    if not revision:
        raise CheckpointError("--revision is empty. Give a branch, a tag or a commit, or leave it out.")
    return f"{match['id']}@{quote(revision, safe='')}"


def locate(model: str, *, weights: bool = False, progress: bool = False) -> Path:
    """The checkpoint's folder, downloaded if need be. Weights are fetched only when asked for."""
    path = as_path(model)
    if model and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise CheckpointError(f"{model} is a file. Give the checkpoint's folder: {path.absolute().parent}")
    if not _HUB_ID.fullmatch(model):
        raise CheckpointError(f"There is no folder {model!r}. Give a checkpoint folder or a Hugging Face id.")
    folder = _download(model, TEXT_FILES + ["*.safetensors"] * weights, progress)
    if weights and not any(folder.glob("*.safetensors")):
        folder = _download(model, ["pytorch_model*.bin"], progress)
    return folder


def digest_of(folder: Path) -> str:
    """A digest of the files that decide a checkpoint's prompts."""
    digest = hashlib.sha256()
    for pattern in (*TEXT_FILES, "*/*.jinja"):
        for path in sorted(folder.glob(pattern)):
            if path.suffix not in (".json", ".txt") or _PROMPT_FILE.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    digest.update(path.read_bytes())
    return digest.hexdigest()


def _download(model: str, patterns: list[str], progress: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not progress:
        disable_progress_bars()
    name, _, revision = model.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=unquote(revision) or None, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
        )
    except Exception as error:
        raise CheckpointError(
            f"{model!r} is no folder here, and Hugging Face did not serve it ({one_line(str(error), 200)}). "
            f"Check the name{' and the revision' * bool(revision)}; for a gated or private model, set HF_TOKEN."
        ) from None
    return Path(str(folder))
