"""Reads the PEFT adapters that `--lora NAME=DIR` names. Standard library only."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tritok.checkpoint.files import Folder, Json, damaged, read_json
from tritok.errors import CheckpointError, RequestError, TritokError, show
from tritok.support.parsing import as_path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MATRIX = re.compile(r".*\.layers\.(\d+)\.(?:self_attn|mlp)\.(\w+)\.lora_([AB])\.weight")
# A module's name in transformers -> its name and its number in TensorRT-LLM.
_MODULES = {
    "qkv_proj": ("attn_qkv", 0),
    "q_proj": ("attn_q", 1),
    "k_proj": ("attn_k", 2),
    "v_proj": ("attn_v", 3),
    "o_proj": ("attn_dense", 4),
    "gate_proj": ("mlp_h_to_4h", 5),
    "down_proj": ("mlp_4h_to_h", 6),
    "up_proj": ("mlp_gate", 7),
}
# PEFT's options that change what an adapter computes, and that TensorRT-LLM would pass over.
_ONLY_IN_PEFT = (
    "use_dora",
    "alpha_pattern",
    "layer_replication",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "use_qalora",
)
_MOST_HEADER_BYTES = 100 << 20


@dataclass(frozen=True)
class Module:
    """One of the model's matrices that an adapter changes, by the product of two small ones."""

    layer: int
    # As TensorRT-LLM calls and numbers it.
    name: str
    number: int
    rank: int
    # The names of the two in the file of weights.
    inward: str
    outward: str


@dataclass(frozen=True)
class Adapter:
    name: str
    path: Path
    config: Json
    shapes: dict[str, list[int]]

    def modules_for_tensorrt_llm(self, base: Folder | None = None) -> list[Module]:
        """Raises `CheckpointError` for one that TensorRT-LLM would apply only in part, or that does not fit `base`."""
        for option in _ONLY_IN_PEFT:
            if self.config.get(option):
                raise self._not_for_tensorrt_llm(f"sets {option}")
        modules = []
        for key, shape in self.shapes.items():
            match = _MATRIX.fullmatch(key)
            if not match or match[2] not in _MODULES or "vision" in key or "visual" in key:
                raise self._not_for_tensorrt_llm(f"has the weights {key}")
            if match[3] == "A":
                outward = key.replace(".lora_A.", ".lora_B.")
                if len(shape) != 2 or self.shapes.get(outward, [])[1:] != shape[:1]:
                    raise damaged(self.path / WEIGHTS, f"{key} has no lora_B of its rank")
                module = Module(int(match[1]), *_MODULES[match[2]], shape[0], key, outward)
                if base:
                    self._check_fits(module, base)
                modules.append(module)
        return sorted(modules, key=lambda module: (module.layer, module.number))

    def scale(self, rank: int) -> float:
        alpha = float(self.config["lora_alpha"])
        if self.config.get("use_rslora"):
            return float(alpha / rank**0.5)
        return alpha / rank

    def _check_fits(self, module: Module, base: Folder) -> None:
        layers, width = base.model_value("num_hidden_layers"), base.model_value("hidden_size")
        own_width = self.shapes[module.inward][1]
        if module.name in ("attn_dense", "mlp_4h_to_h"):
            own_width = self.shapes[module.outward][0]
        if (layers and module.layer >= layers) or (width and own_width != width):
            raise CheckpointError(
                f"The adapter {self.name} was made for another model: its layer {module.layer} is {own_width} wide, "
                f"and {base.path} has {layers} layers that are {width} wide. Serve it on its own base model."
            )

    def _not_for_tensorrt_llm(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.name} {what}, which tritok cannot give to TensorRT-LLM. "
            "Merge it into the model (PEFT's merge_and_unload), or serve with --backend transformers."
        )


def pin_adapter(entry: str) -> str:
    """`NAME=DIR` with an absolute path."""
    name, folder = _split(entry)
    return f"{name}={Path(folder).expanduser().absolute()}"


def adapter_names(entries: Iterable[str]) -> list[str]:
    return [_split(entry)[0] for entry in entries]


def unknown_adapter(name: str, known: Iterable[str]) -> RequestError:
    fix = "Serve it with --lora NAME=DIR."
    if names := ", ".join(known):
        fix = f"This server has {names}."
    return RequestError(f"lora_name is {show(name)}, which is no adapter. {fix}", fields=["lora_name"])


def read_adapters(entries: Iterable[str]) -> dict[str, Adapter]:
    adapters = {}
    for entry in entries:
        name, folder = _split(entry)
        if name in adapters:
            raise TritokError(f"--lora names two adapters {name}. Give each its own name.")
        adapters[name] = _read(name, as_path(folder))
    return adapters


def _split(entry: str) -> tuple[str, str]:
    name, _, folder = entry.partition("=")
    if not name.strip() or not folder:
        raise TritokError(f"--lora is {show(entry)}. Write NAME=DIR, such as --lora sql=/models/sql-adapter.")
    return name.strip(), folder


def _read(name: str, path: Path) -> Adapter:
    if not (path / CONFIG).is_file():
        raise CheckpointError(f"The adapter {name} has no {path / CONFIG}. Give the folder that PEFT saved it to.")
    config = read_json(path / CONFIG)
    if config.get("peft_type") != "LORA" or not isinstance(config.get("lora_alpha"), (int, float)):
        raise CheckpointError(
            f"{path / CONFIG} has no peft_type LORA with a lora_alpha. --lora takes only LoRA adapters."
        )
    if not (path / WEIGHTS).is_file():
        raise CheckpointError(f"The adapter {name} has no {path / WEIGHTS}. Save it with safe_serialization=True.")
    return Adapter(name, path, config, _shapes(path / WEIGHTS))


def _shapes(path: Path) -> dict[str, list[int]]:
    """From the file's header, which is its length in eight bytes and then JSON."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        end = 8 + length + max(entry["data_offsets"][1] for entry in header.values())
        shapes = {key: list(entry["shape"]) for key, entry in header.items()}
    except (OSError, AttributeError, LookupError, TypeError, ValueError):
        raise damaged(path, "it holds no tensors; it may be a Git LFS pointer") from None
    if path.stat().st_size < end:
        raise damaged(path, "it is cut off")
    return shapes
