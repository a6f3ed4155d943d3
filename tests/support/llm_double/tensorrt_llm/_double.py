import json
import os
from importlib import metadata

from packaging.version import Version

SLOW, BROKEN, SLOW_TO_SUBMIT, STALLS = 1001, 1002, 1003, 1007

try:
    VERSION = Version(metadata.version("tensorrt_llm"))
except metadata.PackageNotFoundError:
    VERSION = Version("1.2.1")


def since(version):
    return Version(version) <= VERSION


def record(event, **values):
    with open(os.environ["LLM_DOUBLE_LOG"], "a") as log:
        log.write(json.dumps({"event": event, **values}, default=vars) + "\n")


def say(level, text):
    """The logger is silent below errors unless it is told otherwise."""
    if os.environ.get("TLLM_LOG_LEVEL", "error").lower() in ("info", "debug", "trace"):
        print(f"[12/25/2026-10:00:00] [TRT-LLM] [{level}] {text}", flush=True)
