"""The folders and files that Triton expects of a model."""

import ast
import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from tritok.check.findings import Finding, warning
from tritok.errors import closest
from tritok.repository.read import ModelFolder

# Each backend of NVIDIA's images, and what it looks for in a version's folder.
_BACKEND_FILES = {
    "python": ("model.py",),
    "tensorrtllm": (),
    "tensorrt": ("model.plan",),
    "onnxruntime": ("model.onnx",),
    "pytorch": ("model.pt", "model.pt2", "model.py"),
    "tensorflow": ("model.savedmodel", "model.graphdef"),
    "openvino": (),
    "vllm": ("model.json",),
    "dali": (),
    "fil": (),
}
_ADAPTERS = "tritok.triton.models"
_ADAPTER_NAMES = ("preprocessing", "postprocessing", "engine", "ensemble")
_CLASS = "TritonPythonModel"


def check_strays(repository: Path) -> Iterator[Finding]:
    """Triton takes every folder for a model, hidden ones too."""
    for path in sorted(repository.iterdir()):
        if path.is_symlink() and not path.exists():
            found = f"{path} is a link to {path.readlink()}, which does not exist."
            yield Finding("not-a-model", found, "only models in the repository.", "Correct the link, or remove it.")
        elif path.is_dir() and not (path / "config.pbtxt").exists():
            yield _without_config(path)


def _without_config(folder: Path) -> Finding:
    found, needed = f"{folder} has no config.pbtxt.", "only models in the repository, each with its config."
    files = [path for path in folder.glob("[0-9]*/model.*") if path.name != "model.py" or _completes_itself(path)]
    if files:
        fix = "Add one. Without it, the model loads only in a Triton that completes configs, which `serve` does not."
        return warning("not-a-model", found, needed, fix)
    fix = "Triton takes every folder for a model. Move this one out of the repository, or put its config back."
    return Finding("not-a-model", found, needed, fix)


def _completes_itself(program: Path) -> bool:
    return program.is_file() and b"auto_complete_config" in program.read_bytes()


def check_encoding(model: ModelFolder) -> Iterator[Finding]:
    data = model.path.read_bytes()
    if data.startswith(codecs.BOM_UTF8) or b"\0" in data:
        found = f"{model.path} has a byte order mark or is UTF-16, neither of which Triton reads."
        yield Finding("config-invalid", found, "plain UTF-8.", "Save it as UTF-8, without a byte order mark.")


def versions(model: ModelFolder) -> list[int]:
    """Those that Triton would load, the newest first."""
    names = [path.name for path in model.path.parent.iterdir() if path.is_dir()]
    # Triton reads a name as far as it is a number, so a folder 2.old asks for a folder 2.
    matches = [re.match(r"0$|[1-9][0-9]*", name) for name in names]
    present = sorted({int(match[0]) for match in matches if match}, reverse=True)
    policy = model.config.message("version_policy")
    if policy.has("specific"):
        return [number for number in present if number in policy.message("specific").integers("versions")]
    if policy.has("latest"):
        return present[: policy.message("latest").integer("num_versions")]
    if model.config.has("version_policy"):
        return present
    return present[:1]


def backend_of(model: ModelFolder) -> str:
    """Empty for an ensemble, for a model that names only a platform, and where Triton cannot tell."""
    config = model.config
    if config.text("backend") or config.text("platform"):
        return config.text("backend")
    # Triton looks only into the first folder.
    first = min((path for path in model.path.parent.iterdir() if path.is_dir()), default=model.path.parent / "1")
    for backend, files in _BACKEND_FILES.items():
        for name in files:
            if config.text("default_model_filename") in ("", name) and (first / name).exists():
                return backend
    return model.name.partition(".")[2]


def check_model(model: ModelFolder) -> Iterator[Finding]:
    name = model.config.value("name")
    if name.text and name.text != model.name:
        found = f"{model.path}:{name.line} names the model {name.text}, and its folder is {model.name}."
        yield Finding("name-mismatch", found, "the same name for both.", "Rename one of them.")
    if not versions(model):
        found = f"{model.path.parent} has no version folder that its version_policy takes."
        fix = "Create it, with any file inside, since Git and Docker drop an empty folder."
        yield Finding("no-version", found, "a folder such as `1`, in an ensemble too.", fix)
        return
    backend = backend_of(model)
    if not model.is_native and (unknown := _check_backend(model, backend)):
        yield unknown
        return
    for version in versions(model):
        folder = model.path.parent / str(version)
        if missing := _missing_file(model, backend, folder):
            yield missing
        elif backend == "python":
            yield from _check_program(folder / _file_names(model, backend)[0])


def check_program_exists(model: ModelFolder) -> Iterator[Finding]:
    """Triton does not refuse a Python model without its file. It waits for it for ever."""
    if model.config.text("backend") == "python":
        for version in versions(model):
            if missing := _missing_file(model, "python", model.path.parent / str(version)):
                yield missing


def _check_backend(model: ModelFolder, backend: str) -> Finding | None:
    needed = "a backend that Triton has, such as python or tensorrtllm."
    if not backend and not model.config.text("platform"):
        return Finding("backend-unknown", f"{model.path} names no backend or platform.", needed, "Set backend.")
    if not backend or backend in _BACKEND_FILES or any(model.path.parent.glob("**/libtriton_*.so")):
        return None
    found = f"{model.path} names the backend {backend}, which NVIDIA's images lack."
    meant = closest(backend, _BACKEND_FILES)
    if not meant and any(model.path.parent.glob("*/model.py")):
        meant = "python"
    if meant:
        return Finding("backend-unknown", found, needed, f"Did you mean {meant}?")
    return warning("backend-unknown", found, needed, "Correct it, unless you have installed that backend.")


def _file_names(model: ModelFolder, backend: str) -> tuple[str, ...]:
    names = _BACKEND_FILES.get(backend, ())
    if names and model.config.text("default_model_filename"):
        return (model.config.text("default_model_filename"),)
    return names


def _missing_file(model: ModelFolder, backend: str, folder: Path) -> Finding | None:
    names = _file_names(model, backend)
    if not names or any((folder / name).exists() for name in names):
        return None
    fix = "Put it back. For one of tritok's models, `tritok init --force` writes it again."
    if not folder.is_dir():
        fix = f"Triton takes any folder whose name starts with {folder.name} for that version. Move it out."
    found = f"{folder / names[0]} does not exist."
    return Finding("model-file-missing", found, f"{names[0]}, for the backend {backend}.", fix)


def _check_program(path: Path) -> Iterator[Finding]:
    needed, fix = f"Python that defines or imports {_CLASS}.", "Correct the file, or copy it again."
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except OSError as error:
        yield Finding("model-file-invalid", f"Cannot read {path}: {error.strerror}.", needed, fix)
        return
    except (RecursionError, SyntaxError, ValueError) as error:
        yield Finding("model-file-invalid", f"{path} is not valid Python: {error}.", needed, fix)
        return
    if not any(map(_may_bind_the_class, nodes)):
        yield Finding("model-file-invalid", f"{path} has no {_CLASS}.", needed, fix)
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and any(alias.name == _CLASS for alias in node.names):
            package, _, adapter = (node.module or "").rpartition(".")
            if package.startswith("tritok") and (package != _ADAPTERS or adapter not in _ADAPTER_NAMES):
                found = f"{path} imports {node.module}, which is none of tritok's models."
                yield Finding("model-file-invalid", found, needed, "`tritok init --force` writes it again.")


def _may_bind_the_class(node: ast.AST) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name) in (_CLASS, "*")
    if isinstance(node, ast.Name):
        return node.id == _CLASS and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.ClassDef) and node.name == _CLASS
