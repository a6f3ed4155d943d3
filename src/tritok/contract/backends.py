"""The backends that can run as the model `tensorrt_llm`, a row for each. Standard library only.

Other modules ask a row how its backend works, and never go by its name. `abilities` has the options that each acts on.
"""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

# TensorRT-LLM's major and minor version.
Release = tuple[int, int]


@dataclass(frozen=True)
class Backend:
    name: str
    # What starts it, given the settings, as `module:name` under `tritok.engines`. Empty for NVIDIA's.
    starter: str = ""
    # It loads the checkpoint's weights.
    needs_weights: bool = False
    # Packages that it imports, and the extra of tritok that has them.
    needs_packages: tuple[str, ...] = ()
    extra: str = ""
    # It is `tensorrt_llm.LLM`, so it takes --llm-args, and no built engine.
    uses_llm_api: bool = False
    takes_media: bool = True
    # It runs the media processor itself, so it gets decoded files beside one placeholder for each.
    processes_media: bool = False
    # Its guides may be structural tags, and may choose special tokens.
    has_full_guides: bool = False
    # Its reply is the prompt, so a reply may begin with a stop id that only opens a turn.
    replays_prompt: bool = False
    # It calls a server at --engine-url, which may be down.
    is_remote: bool = False

    @property
    def is_native(self) -> bool:
        """Whether this is NVIDIA's C++ backend, which runs a built engine and takes only NVIDIA's tensors."""
        return not self.starter


TENSORRTLLM = Backend("tensorrtllm", takes_media=False)
LLMAPI = Backend(
    "llmapi",
    "llmapi.backend:LlmApiBackend",
    needs_weights=True,
    uses_llm_api=True,
    processes_media=True,
)
TRANSFORMERS = Backend(
    "transformers",
    "hf.backend:TransformersBackend",
    needs_weights=True,
    needs_packages=("torch", "transformers"),
    extra="local",
    has_full_guides=True,
)
REMOTE = Backend(
    "remote",
    "remote.backend:RemoteBackend",
    needs_packages=("aiohttp",),
    extra="remote",
    takes_media=False,
    is_remote=True,
)
ECHO = Backend("echo", "echo:start", replays_prompt=True)
BACKENDS = {backend.name: backend for backend in (TENSORRTLLM, LLMAPI, REMOTE, TRANSFORMERS, ECHO)}
# For a request that brings media to a backend without `takes_media`.
MEDIA_ADVICE = f"Serve the model with --backend {LLMAPI.name}, or {TRANSFORMERS.name} if TensorRT-LLM lacks its family."


def choose_backend(name: str, engine_folder: str) -> Backend:
    """The backend of that name, or the one that `auto` stands for on this machine."""
    if name != "auto":
        return BACKENDS[name]
    if engine_folder:
        return TENSORRTLLM
    if tensorrt_llm_folder():
        return LLMAPI
    return TRANSFORMERS


def tensorrt_llm_folder() -> Path | None:
    """Where the package `tensorrt_llm` is. A model repository's folder of that name is not it."""
    try:
        spec = find_spec("tensorrt_llm")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent
