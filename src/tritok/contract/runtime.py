"""Finds TensorRT-LLM, TensorRT, Triton and the GPUs, without importing or starting any of them."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tritok.contract.backends import Release, tensorrt_llm_folder
from tritok.contract.releases import Image, Version, image_tagged, image_with, parse_image, parse_version

_TRITON = Path("/opt/tritonserver")
_TENSORRT_LIBRARIES = Path("/usr/local/tensorrt/lib")
# How `serve` passes --runtime-version on to the models. It works for a Triton started by hand too.
VERSION_VARIABLE = "TRITOK_RUNTIME_VERSION"


@dataclass(frozen=True)
class Runtime:
    # TensorRT-LLM's; None if there is none.
    version: Version | None = None
    # How that is known.
    source: str = ""
    tensorrt: str = ""
    triton: str = ""
    image: Image | None = None
    installed: bool = False

    @property
    def release(self) -> Release | None:
        if self.version is None:
            return None
        return self.version.release

    @property
    def expected_tensorrt(self) -> tuple[int, ...]:
        """Where only TensorRT-LLM is known, it fixes TensorRT's major and minor version."""
        usual = image_with(self.version)
        text, parts = (self.tensorrt, 3) if self.tensorrt else (usual.tensorrt if usual else "", 2)
        return tuple(map(int, re.findall(r"\d+", text)[:parts]))


def find_runtime(version: str = "", image: str = "") -> Runtime:
    """The one that is named, or else the one here."""
    if image:
        known = parse_image(image)
        return Runtime(known.version, f"the image {known.tag}", known.tensorrt, known.triton, known)
    here = _installed()
    if version and (named := parse_version(version)) != here.version:
        return Runtime(named, "--runtime-version")
    return here


def _installed() -> Runtime:
    image = image_tagged(os.environ.get("NVIDIA_TRITON_SERVER_VERSION", ""))
    version, source = Version.parse(_distribution("tensorrt_llm", "tensorrt-llm")), "the installed package"
    if not version and (folder := tensorrt_llm_folder()):
        text = _text(folder / "version.py") + _text(folder / "__init__.py")
        match = re.search(r"""^__version__\s*=\s*["'](.*?)["']""", text, re.MULTILINE)
        version = Version.parse(match and match[1])
    if not version and image and (_TRITON / "backends/tensorrtllm").is_dir():
        version, source = image.version, f"this container's tag, {image.tag}"
    libraries = sorted(path.name for path in _TENSORRT_LIBRARIES.glob("libnvinfer.so.*.*.*"))
    tensorrt = (
        os.environ.get("TRT_VERSION")
        or _distribution("tensorrt", "tensorrt_cu13", "tensorrt_cu12")
        or (libraries[-1].removeprefix("libnvinfer.so.") if libraries else "")
    )
    triton = os.environ.get("TRITON_SERVER_VERSION") or _text(_TRITON / "TRITON_VERSION").strip()
    if not triton and (wheel := _distribution("nvidia-pytriton")):
        triton = f"from nvidia-pytriton {wheel}"
    return Runtime(version, source if version else "", tensorrt, triton, image, installed=bool(version))


def _distribution(*names: str) -> str:
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
            return metadata.version(name) or ""
    return ""


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def count_gpus() -> int:
    """How many this process could use. 0 also where that cannot be told."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
        present = max(len(re.findall(rf"^\s*{kind} ", listing, re.MULTILINE)) for kind in ("GPU", "MIG"))
    except (OSError, subprocess.SubprocessError):
        present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return present
    # CUDA reads the list up to its first invalid entry.
    valid = os.environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").partition("-1,")[0].split(",")
    visible = len({entry for entry in valid if entry and not entry.startswith("-")})
    return min(visible, present or visible)
