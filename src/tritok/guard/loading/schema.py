"""The fields of Triton's `ModelConfig`, and whether a config keeps to them.

The guard runs without protobuf, so the fields are listed here. A test compares them with tritonclient's.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tritok.errors import show
from tritok.guard import pbtxt
from tritok.guard.findings import Finding
from tritok.guard.pbtxt import Block, Value
from tritok.guard.repository import ModelFolder

# Each field is name:type. After it, * means that it repeats, and | that it excludes the others so marked.
_MESSAGES = {
    "Config": """name:text platform:text backend:text runtime:text version_policy:Versions max_batch_size:int32
        input:Input* output:Output* batch_input:BatchInput* batch_output:BatchOutput* optimization:Optimization
        dynamic_batching:Dynamic| sequence_batching:Sequence| ensemble_scheduling:Ensemble| instance_group:Group*
        default_model_filename:text cc_model_filenames:Pair* metric_tags:Pair* parameters:Parameter*
        model_warmup:Warmup* model_operations:Operations model_transaction_policy:Transactions
        model_repository_agents:Agents response_cache:Switch model_metrics:Metrics""",
    "Pair": "key:text value:text",
    "Switch": "enable:bool",
    "Parameter": "key:text value:ParameterValue",
    "ParameterValue": "string_value:text",
    "Transactions": "decoupled:bool",
    "Versions": "latest:Latest| all:All| specific:Specific|",
    "Latest": "num_versions:uint32",
    "All": "",
    "Specific": "versions:int64*",
    "Input": """name:text data_type:Type format:Format dims:int64* reshape:Reshape is_shape_tensor:bool
        allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool""",
    "Output": """name:text data_type:Type dims:int64* reshape:Reshape label_filename:text is_shape_tensor:bool
        is_non_linear_format_io:bool""",
    "Reshape": "shape:int64*",
    "BatchInput": "kind:BatchInputKind target_name:text* data_type:Type source_input:text*",
    "BatchOutput": "target_name:text* kind:BatchOutputKind source_input:text*",
    "Optimization": """graph:Graph priority:Priority cuda:Cuda execution_accelerators:Accelerators
        input_pinned_memory:Switch output_pinned_memory:Switch gather_kernel_buffer_threshold:uint32
        eager_batching:bool""",
    "Graph": "level:int32",
    "Cuda": "graphs:bool busy_wait_events:bool graph_spec:GraphSpec* output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:NamedShape* graph_lower_bound:LowerBound",
    "LowerBound": "batch_size:int32 input:NamedShape*",
    "NamedShape": "key:text value:Shape",
    "Shape": "dim:int64*",
    "Accelerators": "gpu_execution_accelerator:Named* cpu_execution_accelerator:Named*",
    "Named": "name:text parameters:Pair*",
    "Agents": "agents:Named*",
    "Dynamic": """preferred_batch_size:int32* max_queue_delay_microseconds:uint64 preserve_ordering:bool
        priority_levels:uint64 default_priority_level:uint64 default_queue_policy:Queue
        priority_queue_policy:PriorityQueue*""",
    "Queue": """timeout_action:TimeoutAction default_timeout_microseconds:uint64 allow_timeout_override:bool
        max_queue_size:uint32""",
    "PriorityQueue": "key:uint64 value:Queue",
    "Sequence": """direct:Direct| oldest:Oldest| max_sequence_idle_microseconds:uint64 control_input:ControlInput*
        state:State* iterative_sequence:bool""",
    "Direct": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "Oldest": """max_candidate_sequences:int32 preferred_batch_size:int32* max_queue_delay_microseconds:uint64
        preserve_ordering:bool""",
    "ControlInput": "name:text control:Control*",
    "Control": "kind:ControlKind int32_false_true:int32* fp32_false_true:float* bool_false_true:bool* data_type:Type",
    "State": """input_name:text output_name:text data_type:Type dims:int64* initial_state:InitialState*
        use_same_buffer_for_input_output:bool use_growable_memory:bool""",
    "InitialState": "data_type:Type dims:int64* zero_data:bool| data_file:text| name:text",
    "Ensemble": "step:Step* max_inflight_requests:uint32",
    "Step": "model_name:text model_version:int64 input_map:Pair* output_map:Pair* model_namespace:text",
    "Group": """name:text kind:GroupKind count:int32 rate_limiter:RateLimiter gpus:int32* secondary_devices:Device*
        profile:text* passive:bool host_policy:text""",
    "RateLimiter": "resources:Resource* priority:uint32",
    "Resource": "name:text global:bool count:uint32",
    "Device": "kind:DeviceKind device_id:int64",
    "Warmup": "name:text batch_size:uint32 inputs:NamedSample* count:uint32",
    "NamedSample": "key:text value:Sample",
    "Sample": "data_type:Type dims:int64* zero_data:bool| random_data:bool| input_data_file:text|",
    "Operations": "op_library_filename:text*",
    "Metrics": "metric_control:MetricControl*",
    "MetricControl": "metric_identifier:MetricName histogram_options:Histogram|",
    "MetricName": "family:text",
    "Histogram": "buckets:float*",
}
# In the order of their numbers.
_ENUMS = {
    "Type": """TYPE_INVALID TYPE_BOOL TYPE_UINT8 TYPE_UINT16 TYPE_UINT32 TYPE_UINT64 TYPE_INT8 TYPE_INT16 TYPE_INT32
        TYPE_INT64 TYPE_FP16 TYPE_FP32 TYPE_FP64 TYPE_STRING TYPE_BF16""",
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "BatchInputKind": """BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO
        BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE BATCH_ITEM_SHAPE_FLATTEN""",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
    "Priority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "TimeoutAction": "REJECT DELAY",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END CONTROL_SEQUENCE_CORRID",
    "GroupKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "DeviceKind": "KIND_NVDLA",
}
_RANGES = {
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
    "uint32": range(2**32),
    "uint64": range(2**64),
}
_FLOAT = re.compile(r"-?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?f?|inf|infinity|nan)", re.IGNORECASE)
_MOST_SLIPS = 10


@dataclass(frozen=True)
class Field:
    type: str
    repeats: bool
    excludes: bool


def _read_fields(text: str) -> dict[str, Field]:
    fields = {}
    for entry in text.split():
        name, kind = entry.split(":")
        fields[name] = Field(kind.rstrip("*|"), kind.endswith("*"), kind.endswith("|"))
    return fields


MESSAGES = {name: _read_fields(text) for name, text in _MESSAGES.items()}
ENUMS = {name: text.split() for name, text in _ENUMS.items()}


def enum_name(value: Value, enum: str) -> str:
    """A value may be written as its number, and an absent one is the first."""
    names = ENUMS[enum]
    number = value.integer or 0
    if value.text in names or not 0 <= number < len(names):
        return value.text
    return names[number]


def check_fields(model: ModelFolder) -> list[Finding]:
    slips = list(_slips(model.config, "Config", "a model's config"))[:_MOST_SLIPS]
    return [
        Finding("config-invalid", f"{model.path}:{line} {found}", needed, fix) for line, found, needed, fix in slips
    ]


def _slips(block: Block, message: str, parent: str) -> Iterator[tuple[int, str, str, str]]:
    """Each as its line, what was found, what is needed, and the fix."""
    fields = MESSAGES[message]
    written = [(name.text, name.line) for name in block.lists] + [(name, item.line) for name, item in block.fields]
    # A field without a name is an unfilled variable, which has a finding of its own.
    unknown = {name: line for name, line in reversed(written) if name and name not in fields}
    for name, line in unknown.items():
        fix = "Remove it. A backend's own settings go under `parameters`."
        if nearest := difflib.get_close_matches(name, fields, 1, 0.75):
            fix = f"Did you mean {nearest[0]}?"
        yield line, f"has the field {name}, which Triton does not know in {parent}.", "only Triton's fields.", fix
    listed = {name.text: name.line for name in block.lists if name.text in fields and not fields[name.text].repeats}
    for name, line in listed.items():
        yield line, f"gives {name} a list.", "one value.", "Remove the brackets."

    taken: list[str] = []
    for name, item in block.fields:
        if name not in fields or name in listed:
            continue
        field = fields[name]
        rivals = [other for other in taken if field.excludes and fields[other].excludes]
        if name in taken and not field.repeats:
            yield item.line, f"sets {name} a second time.", "it once.", "Remove one of the two."
        elif rivals:
            yield item.line, f"sets {name} beside {rivals[0]}.", "only one of them.", "Remove the other."
        # Protobuf cannot tell a default from an absent value, so it lets that be set again.
        if field.excludes or not _is_default(item, field.type):
            taken.append(name)
        if isinstance(item, Block) and field.type in MESSAGES:
            yield from _slips(item, field.type, name)
        elif isinstance(item, Block):
            yield item.line, f"gives {name} a block.", _in_words(field.type), "Correct the value."
        elif not _fits(item, field.type):
            shown = item.text
            if item.quoted:
                shown = f"the text {show(item.text)}"
            yield item.line, f"sets {name} to {shown}.", _in_words(field.type), "Correct the value."


def _is_default(item: Value | Block, kind: str) -> bool:
    if isinstance(item, Block):
        return False
    if item.quoted:
        return not item.text
    return item.text in pbtxt.FALSE or item.text in ENUMS.get(kind, [])[:1]


def _fits(value: Value, kind: str) -> bool:
    if value.quoted:
        return kind == "text"
    if pbtxt.VARIABLE.search(value.text):
        return True
    if kind in ENUMS:
        return value.text in ENUMS[kind] or value.integer is not None
    if kind in _RANGES:
        return value.integer is not None and value.integer in _RANGES[kind]
    if kind == "bool":
        return value.text in (*pbtxt.TRUE, *pbtxt.FALSE)
    return kind == "float" and bool(_FLOAT.fullmatch(value.text))


def _in_words(kind: str) -> str:
    if kind in ENUMS:
        return f"one of {', '.join(ENUMS[kind])}, without quotes."
    if kind in _RANGES:
        return f"a whole number from {_RANGES[kind][0]} to {_RANGES[kind][-1]}, without quotes."
    words = {"text": "text in quotes.", "bool": "true or false, without quotes.", "float": "a number."}
    return words.get(kind, "a block in braces.")
