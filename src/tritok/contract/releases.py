"""TensorRT-LLM's versions, NVIDIA's images of each, and which is installed here. It imports and starts neither."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from tritok.contract.abilities import FINAL, Stage
from tritok.contract.backends import Release, tensorrt_llm_folder
from tritok.errors import TritokError, show

_VERSION = re.compile(r"v?(\d{1,9}(?:\.\d{1,12})+)((?:[._-]?(?:a|b|rc|post|dev)[._-]?\d{0,14})*)(\+[\w.-]+)?", re.ASCII)

_TRITON = Path("/opt/tritonserver")
_TENSORRT_LIBRARIES = Path("/usr/local/tensorrt/lib")
# How `serve` passes --runtime-version on to the models. It works for a Triton started by hand too.
VERSION_VARIABLE = "TRITOK_RUNTIME_VERSION"


@dataclass(frozen=True)
class Version:
    """Equal only to the same build: dev, rc and post builds all differ from their release."""

    numbers: tuple[int, ...]
    build: str
    text: str = field(compare=False)

    @classmethod
    def parse(cls, text: object) -> Version | None:
        match = _VERSION.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not match:
            return None
        numbers = tuple(map(int, match[1].split(".")))
        build = re.sub(r"[._-]", "", match[2]) + (match[3] or "")
        return cls(numbers + (0,) * (3 - len(numbers)), build, match[0].removeprefix("v"))

    @property
    def release(self) -> Release:
        return self.numbers[0], self.numbers[1]

    @property
    def stage(self) -> Stage:
        """The release, and then the number of its preview."""
        if not self.is_preview or self.numbers[2]:
            return (*self.release, FINAL)
        if candidate := re.match(r"rc(\d+)", self.build):
            return (*self.release, int(candidate[1]))
        return (*self.release, 0)

    @property
    def is_preview(self) -> bool:
        return self.build.startswith(("a", "b", "rc", "dev"))

    def __str__(self) -> str:
        return self.text


def parse_version(text: str) -> Version:
    """A version that a user gave."""
    version = Version.parse(text)
    if version and version.release >= (23, 1):
        raise TritokError(f"{text} is an image's tag, not a TensorRT-LLM version. Pass it as --image.")
    if not version:
        raise TritokError(f"{show(text)} is no TensorRT-LLM version. Give one such as 1.2.1 or 0.17.0.post1.")
    return version


@dataclass(frozen=True)
class Image:
    tag: str
    triton: str
    version: Version
    # Empty where NVIDIA's sources do not say, or disagree.
    tensorrt: str

    @property
    def name(self) -> str:
        return f"nvcr.io/nvidia/tritonserver:{self.tag}-trtllm-python-py3"


# From Triton's compatibility matrix: tag, Triton, TensorRT-LLM, TensorRT.
IMAGES = tuple(
    Image(tag, triton, parse_version(version), tensorrt)
    for tag, triton, version, tensorrt in (
        ("23.10", "2.39.0", "0.5.0", ""),
        ("23.12", "2.41.0", "0.7.0", ""),
        ("24.01", "2.42.0", "0.7.1", ""),
        ("24.02", "2.43.0", "0.8.0", ""),
        ("24.03", "2.44.0", "0.8.0", ""),
        ("24.04", "2.45.0", "0.9.0", "9.3.0"),
        ("24.05", "2.46.0", "0.9.0", ""),
        ("24.06", "2.47.0", "0.10.0", "10.0.1"),
        ("24.07", "2.48.0", "0.11.0", "10.1.0"),
        ("24.08", "2.49.0", "0.12.0", "10.3.0"),
        ("24.09", "2.50.0", "0.13.0", "10.4.0"),
        ("24.10", "2.51.0", "0.14.0", "10.4.0"),
        ("24.11", "2.52.0", "0.15.0", "10.6.0"),
        ("24.12", "2.53.0", "0.16.0", "10.7.0"),
        ("25.01", "2.54.0", "0.17.0", "10.8.0"),
        ("25.02", "2.55.0", "0.17.0.post1", "10.8.0"),
        ("25.03", "2.56.0", "0.18.0", "10.9.0"),
        ("25.04", "2.57.0", "0.18.2", "10.9.0"),
        ("25.05", "2.58.0", "0.19.0", "10.9.0"),
        ("25.06", "2.59.0", "0.20.0", "10.10.0"),
        ("25.07", "2.59.1", "0.20.0", "10.10.0"),
        ("25.08", "2.60.0", "0.21.0", "10.11.0"),
        ("25.09", "2.61.0", "1.0.0", "10.11.0"),
        ("25.10", "2.62.0", "1.0.0", "10.11.0"),
        ("25.11", "2.63.0", "1.0.3.2510", "10.13.3"),
        ("25.12", "2.64.0", "1.1.0", "10.13.3"),
        ("26.01", "2.65.0", "1.1.0", "10.13.3"),
        ("26.02", "2.66.0", "1.1.0", "10.13.3"),
        ("26.03", "2.67.0", "1.2.0", "10.14.1"),
        ("26.04", "2.68.0", "1.2.1", "10.14.1"),
        ("26.05", "2.69.0", "1.2.1", "10.14.1"),
        ("26.06", "2.70.0", "1.2.1", "10.14.1"),
        ("26.07", "2.71.0", "1.2.1", "10.14.1"),
    )
)
NEWEST_IMAGE = IMAGES[-1]
# No image of Triton holds a later release. This target of the Dockerfile puts Triton into TensorRT-LLM's own image.
RELEASE_VERSION, RELEASE_TARGET = parse_version("1.3.0"), "gpu-1.3"
RELEASE_IMAGE = f"nvcr.io/nvidia/tensorrt-llm/release:{RELEASE_VERSION}"
# Tag -> what its Dockerfile installs, where that is not what the matrix says.
DISPUTED = {"25.11": "1.2.0rc2", "26.03": "1.2.0rc8"}
# The backend's tag v0.19.0 reads random_seed and min_length, and its branch for the 25.05 image seed and min_tokens.
DISPUTED_NAMES: Release = (0, 19)


def image_tagged(tag: str) -> Image | None:
    return next((image for image in IMAGES if image.tag == tag), None)


def image_with(version: Version | None) -> Image | None:
    """The newest image that holds exactly this build."""
    return next((image for image in reversed(IMAGES) if image.version == version), None)


def parse_image(name: str) -> Image:
    """`25.02`, or a full name such as `nvcr.io/nvidia/tritonserver:25.02-trtllm-python-py3`."""
    match = re.fullmatch(r"r?(\d\d\.\d\d)(-.*)?", name.strip().partition("@")[0].rpartition(":")[2])
    if match and match[2] and "trtllm" not in match[2]:
        raise TritokError(f"The image {name} holds no TensorRT-LLM. Use the tag {match[1]}-trtllm-python-py3.")
    image = image_tagged(match[1]) if match else None
    if not image:
        raise TritokError(
            f"{show(name)} is no TensorRT-LLM image that tritok knows; the newest is {NEWEST_IMAGE.name}. "
            "Run the check inside your image, or name its TensorRT-LLM with --runtime-version."
        )
    return image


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
    if match := re.search(r"tensorrt-llm/release:([^@]+)", image):
        return Runtime(parse_version(match[1]), f"the image {match[0]}")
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
