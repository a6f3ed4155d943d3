"""MODEL, a folder or a Hugging Face id -> a folder."""

from __future__ import annotations

import contextlib
import hashlib
import re
from pathlib import Path

from tritok.errors import CheckpointError, one_line
from tritok.support.parsing import as_path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
TEXT_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
# Those of them that can change a prompt. A trainer may be writing others, such as its log.
_PROMPT_FILE = re.compile(r"(token|vocab|merges|tekken|params|chat_template).*|.*(config|tokens|map)\.json")
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "consolidated*"]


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
    try:
        folder = huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
    except Exception as error:
        raise CheckpointError(
            f"{model!r} is no folder here, and Hugging Face did not serve it ({one_line(str(error), 200)}). "
            "Check the name; for a gated or private model, set HF_TOKEN."
        ) from None
    return Path(str(folder))
