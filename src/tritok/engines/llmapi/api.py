"""Imports TensorRT-LLM, and finds the names that have moved between its releases."""

from __future__ import annotations

import importlib
import os
import re
from typing import Any

from tritok.errors import TritokError, one_line
from tritok.support.parsing import add_pythonpath

# If Triton was started by mpirun, these would make LLM's own workers take themselves for ranks of that job.
_MPI_JOB_VARIABLE = re.compile(r"OMPI_(?!MCA_|ALLOW_|VERSION)|OMPI_MCA_orte_|ORTE_|PMIX_(?!MCA_)|PMI_")
_ENVIRONMENT = {
    # Open MPI would bind each worker to one core.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_inherit": "1",
    # Only its log says that it has lowered the window. `serve` reads that.
    "TLLM_LOG_LEVEL": "INFO",
}


def import_api() -> Any:
    for name in list(filter(_MPI_JOB_VARIABLE.match, os.environ)):
        del os.environ[name]
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # `serve` may have found a build from source there.
    add_pythonpath()
    try:
        return importlib.import_module("tensorrt_llm")
    except ImportError as error:
        raise TritokError(
            f"The llmapi backend cannot import tensorrt_llm ({error}). "
            "Serve in NVIDIA's TensorRT-LLM image with a GPU, or install tritok's `llmapi` extra."
        ) from None


def start_llm(api: Any, arguments: dict[str, Any]) -> Any:
    model = arguments["model"]
    try:
        # It turns dictionaries, such as `speculative_config`, into the classes that LLM insists on.
        if convert := _find("llmapi.llm_utils", "update_llm_args_with_extra_dict"):
            arguments = convert({}, dict(arguments))
        return api.LLM(**arguments)
    except Exception as error:
        raise TritokError(
            f"tensorrt_llm.LLM did not start ({type(error).__name__}: {one_line(str(error), 400)}). "
            f"Check the checkpoint {model}, and --llm-args."
        ) from error


def guide_class() -> Any:
    return _find("llmapi", "GuidedDecodingParams") or _find("sampling_params", "GuidedDecodingParams")


def lora_request_class() -> Any:
    return importlib.import_module("tensorrt_llm.executor.request").LoRARequest


def _find(module: str, name: str) -> Any:
    """None on a release that lacks it."""
    try:
        return getattr(importlib.import_module(f"tensorrt_llm.{module}"), name, None)
    except ImportError:
        return None
