"""The rules that Triton applies to one model's config: its schema, by protobuf's own parser, and then its values."""

import math
import re
from collections.abc import Callable, Iterator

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
