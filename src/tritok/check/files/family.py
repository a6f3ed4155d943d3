"""Whether a release of TensorRT-LLM loads a checkpoint's family and applies its adapters. It needs no weights."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tritok.check.findings import Finding
from tritok.checkpoint.adapters import Adapter
from tritok.checkpoint.files import Folder
from tritok.contract.abilities import NEVER, Stage, in_words
from tritok.contract.backends import tensorrt_llm_folder
from tritok.contract.llm_families import NEWEST_KNOWN, families_with_adapters, llm_family
from tritok.contract.releases import NEWEST_IMAGE, RELEASE_IMAGE, RELEASE_TARGET, Runtime, Version

_REGISTERED = re.compile(r"""register_auto_model\(\s*["'](\w+)["']""")


def check_family(folder: Folder, runtime: Runtime, may_fall_back: bool = False) -> Iterator[Finding]:
    """Where the runtime is not known, this is a warning about NVIDIA's newest image of Triton.

    With `may_fall_back`, it is also only a warning if `serve` would choose the transformers backend here.
    """
    version = runtime.version or NEWEST_IMAGE.version
    first, name = llm_family(folder.config).loads, folder.config.get("model_type")
    if version.stage >= first or version.release > NEWEST_KNOWN or first == (1, 0):
        return
    if runtime.installed and _is_registered(folder):
        return
    if first == NEVER:
        found = f"TensorRT-LLM {version} cannot load {name}, and no release is known to."
        needed, fix = "a backend that has this family.", "Serve it with --backend transformers."
    else:
        found = f"TensorRT-LLM {version} cannot load {name}, which needs {in_words(first)} or later."
        needed, fix = f"TensorRT-LLM {in_words(first)} or later.", f"Serve it {where_to_get(first)}."
    finding = Finding("family-unsupported", found, needed, fix)
    if not runtime.version or (may_fall_back and runtime.installed and transformers_loads(folder)):
        finding = replace(finding, level="warning")
    yield finding


def check_adapters(folder: Folder, adapters: Iterable[Adapter], version: Version) -> Iterator[Finding]:
    """An adapter that is ignored gives wrong replies, so only a family that is known to take one passes."""
    family, name = llm_family(folder.config), folder.config.get("model_type")
    if not name:
        return
    for adapter in adapters:
        first, what = family.adapts_attention, "adapters"
        has_mlp = any(module.name.startswith("mlp") for module in adapter.modules_for_tensorrt_llm())
        if has_mlp and family.adapts_mlp > first:
            first, what = family.adapts_mlp, "an adapter's MLP weights"
        if version.stage >= first:
            continue
        fix = "Merge the adapter into the model (PEFT's merge_and_unload), or serve with --backend transformers."
        if first != NEVER:
            fix += f" Or serve it {where_to_get(first)}."
        yield Finding(
            "adapter-unsupported",
            f"TensorRT-LLM {version} is not known to apply {what} to {name}. A request for the adapter {adapter.name} "
            "could get the base model's reply, or end the engine.",
            f"a family that takes adapters on this release: {', '.join(families_with_adapters(version.stage))}.",
            fix,
        )


def where_to_get(stage: Stage) -> str:
    """The image that has this release, as the end of a sentence."""
    if NEWEST_IMAGE.version.stage >= stage:
        return f"in {NEWEST_IMAGE.name}"
    return f"on {RELEASE_IMAGE}: build the Dockerfile's target {RELEASE_TARGET}, or use --backend remote"


def transformers_loads(folder: Folder, trust_remote_code: bool = False) -> bool:
    """It reads the package's list of families as text, since importing that takes seconds."""
    spec = find_spec("transformers")
    if not spec or not spec.origin or not find_spec("torch"):
        return False
    if trust_remote_code and "auto_map" in folder.config:
        return True
    entry = f'"{folder.config.get("model_type")}",'
    sources = Path(spec.origin).parent.glob("models/auto/*.py")
    return any(entry in source.read_text(encoding="utf-8") for source in sources)


def _is_registered(folder: Folder) -> bool:
    """Whether the installed package has the checkpoint's architecture, whatever the table says."""
    package, architectures = tensorrt_llm_folder(), folder.config.get("architectures")
    if not package or not isinstance(architectures, list) or not architectures:
        return False
    sources = (path.read_text(errors="replace") for path in package.glob("_torch/models/modeling_*.py"))
    return any(architectures[0] in _REGISTERED.findall(source) for source in sources)
