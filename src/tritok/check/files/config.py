"""The rules that Triton applies to one model: its folders and files, its config's schema, and the config's values."""

import ast
import codecs
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tritok.check.findings import Finding, warning
from tritok.errors import closest
from tritok.repository.pbtxt import Block, Value
from tritok.repository.read import ModelFolder

try:
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2
except (ImportError, RuntimeError):
    model_config_pb2 = None

_UNKNOWN_FIELD = re.compile(r'Message type "(.+?)" has no field named "(.+?)"')
# The parser puts the place, and sometimes the whole line, before its message.
_PLACE = re.compile(r"^\d+:\d+ : ('.*': )?", re.DOTALL)

_PLATFORMS = (
    *("ensemble", "tensorrt_plan", "onnxruntime_onnx", "pytorch_libtorch", "torch_aoti"),
    *("tensorflow_savedmodel", "tensorflow_graphdef"),
)
_NOT_IN_AN_ENSEMBLE = ("instance_group", "optimization", "model_warmup")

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


def enum_name(value: Value, enum: str) -> str:
    """The name of a value of one of Triton's enums. It may be written as a number, and an absent one is the first."""
    if model_config_pb2 is None or (value.text and value.integer is None):
        return value.text
    values = model_config_pb2.DESCRIPTOR.pool.FindEnumTypeByName(f"inference.{enum}").values_by_number
    if known := values.get(value.integer or 0):
        return str(known.name)
    return value.text


def warn_if_unavailable() -> Iterator[Finding]:
    if model_config_pb2 is None:
        found = "The configs' field names and types were not examined, since this Python has no tritonclient."
        yield warning("config-fields-unread", found, "Triton's schema.", "Run the check where tritok is installed.")


def check_fields(model: ModelFolder) -> Iterator[Finding]:
    """Reports the first field that Triton would refuse."""
    if model_config_pb2 is None:
        return
    try:
        text_format.Parse(model.path.read_bytes().decode(errors="replace"), model_config_pb2.ModelConfig())
    except text_format.ParseError as error:
        problem, fix = _PLACE.sub("", str(error)), "Correct it."
        if unknown := _UNKNOWN_FIELD.search(problem):
            fix = "Remove it. A backend's own settings go under `parameters`."
            known = model_config_pb2.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1]).fields_by_name
            if meant := closest(unknown[2], known):
                fix = f"Did you mean {meant}?"
        found = f"{model.path}:{error.GetLine() or 1} does not fit Triton's schema: {problem}"
        yield Finding("config-invalid", found, "only Triton's fields, each once and of its own type.", fix)


def invalid(model: ModelFolder, line: int, found: str, needed: str, fix: str = "Correct it.") -> Finding:
    return Finding("config-invalid", f"{model.path}:{line} {found}", needed, fix)


def check_config(model: ModelFolder, count_gpus: Callable[[], int | None]) -> Iterator[Finding]:
    yield from _check_platform(model)
    yield from _check_batching(model)
    for side in ("input", "output"):
        for tensor in model.config.messages(side):
            yield from _check_tensor(model, side, tensor)
    for group in model.config.messages("instance_group"):
        yield from _check_group(model, group, count_gpus)


def _check_platform(model: ModelFolder) -> Iterator[Finding]:
    config = model.config
    platform, backend = config.value("platform"), config.value("backend")
    if config.has("ensemble_scheduling") != (platform.text == "ensemble"):
        line = platform.line or config.message("ensemble_scheduling").line
        found = 'has only one of platform: "ensemble" and ensemble_scheduling.'
        yield invalid(model, line, found, "both for an ensemble, and neither for another model.")
    elif platform.text == "ensemble":
        unwanted = [(name, item) for name, item in config.fields if name in _NOT_IN_AN_ENSEMBLE]
        if backend.text:
            unwanted.append(("backend", backend))
        for name, item in unwanted:
            yield invalid(model, item.line, f"sets {name} in an ensemble.", "that only in its steps.", "Remove it.")
    elif platform.text and not backend.text and platform.text not in _PLATFORMS:
        found = f"has the platform {platform.text}, which Triton does not know, and no backend."
        yield invalid(model, platform.line, found, 'a backend, such as backend: "python".')
    if model.is_decoupled and config.message("response_cache").is_true("enable"):
        line = config.message("response_cache").line
        yield invalid(model, line, "caches the responses of a decoupled model.", "no cache.", "Remove response_cache.")


def _check_batching(model: ModelFolder) -> Iterator[Finding]:
    most = model.config.integer("max_batch_size")
    if most < 0:
        yield invalid(model, model.config.value("max_batch_size").line, f"sets max_batch_size to {most}.", "0 or more.")
    batching = model.config.message("dynamic_batching")
    for size in batching.integers("preferred_batch_size"):
        if not 0 < size <= most:
            found = f"has the preferred_batch_size {size}."
            yield invalid(model, batching.line, found, f"a size from 1 to max_batch_size, which is {most}.")
    levels = batching.integer("priority_levels")
    used = [batching.integer("default_priority_level")]
    used += [entry.integer("key") for entry in batching.messages("priority_queue_policy")]
    if levels and not all(1 <= level <= levels for level in used):
        found = f"has {levels} priority_levels, and a level outside them."
        yield invalid(model, batching.line, found, f"default_priority_level and each queue's from 1 to {levels}.")
    if levels > 1 and batching.is_true("preserve_ordering"):
        yield invalid(model, batching.line, "has preserve_ordering with several priority_levels.", "one of the two.")


def _check_tensor(model: ModelFolder, side: str, tensor: Block) -> Iterator[Finding]:
    name, dims = tensor.text("name"), tensor.integers("dims")
    lacking = {
        "name": not name,
        "data_type": enum_name(tensor.value("data_type"), "DataType") in ("", "TYPE_INVALID"),
        "dims": not dims,
    }
    if missing := [field for field, is_lacking in lacking.items() if is_lacking]:
        found = f"has the {side} {name or '?'} without {' or '.join(missing)}."
        yield invalid(model, tensor.line, found, "name, data_type and dims for every tensor.", "Add what is missing.")
        return
    shape = tensor.message("reshape").integers("shape")
    if any(size < 1 and size != -1 for size in [*dims, *shape]):
        yield invalid(model, tensor.line, f"gives {name} the dims {dims}.", "sizes of 1 or more, or -1 for any.")
    elif tensor.has("reshape") and _runs(dims) != _runs(shape):
        yield invalid(model, tensor.line, f"reshapes {name} from {dims} to {shape}.", "as many values in both.")
    elif tensor.has("reshape") and not shape and not model.config.integer("max_batch_size"):
        found = f"reshapes {name} to a scalar, and max_batch_size is 0."
        yield invalid(model, tensor.line, found, "a max_batch_size of 1 or more.", "Set max_batch_size.")
    if tensor.is_true("is_shape_tensor") and model.config.text("backend") in ("python", "tensorrtllm"):
        yield invalid(model, tensor.line, f"makes {name} a shape tensor.", "that only for TensorRT.", "Remove it.")
    labels = tensor.text("label_filename")
    if labels and not (model.path.parent / labels).is_file():
        yield invalid(model, tensor.line, f"names the file {labels}, which does not exist.", "it beside the config.")


def _runs(dims: list[int]) -> list[int]:
    """How many values lie between one variable axis and the next."""
    runs: list[list[int]] = [[]]
    for size in dims:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [math.prod(run) for run in runs]


def _check_group(model: ModelFolder, group: Block, count_gpus: Callable[[], int | None]) -> Iterator[Finding]:
    kind, named = enum_name(group.value("kind"), "ModelInstanceGroup.Kind"), group.integers("gpus")
    if named and kind in ("KIND_CPU", "KIND_MODEL"):
        yield invalid(model, group.line, f"names gpus in an instance_group of {kind}.", "none.", "Remove gpus.")
    if kind != "KIND_GPU":
        return
    gpus, wanted = count_gpus(), max(named, default=0) + 1
    found, needed = f"{model.path}:{group.line} asks for GPU {wanted - 1}", f"{wanted} or more GPUs, or KIND_CPU."
    if gpus == 0:
        fix = "If this is where it will serve, it will not load: use KIND_CPU. Otherwise pass --gpus N."
        yield warning("gpus-unknown", f"{found}, and no GPU is visible here.", needed, fix)
    elif gpus and gpus < wanted:
        yield Finding("too-few-gpus", f"{found}, and the last is {gpus - 1}.", needed, "Correct instance_group.")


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
