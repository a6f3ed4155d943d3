"""The text front end for Triton + TensorRT-LLM.

The names in `__all__` are public, and every other module is internal. Importing this package needs only the standard
library, because the version guard runs on a bare Python.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tritok.errors import CheckpointError, RequestError, TritokError

if TYPE_CHECKING:
    from tritok.processor import Processor
    from tritok.serving.origin import api_key_name
    from tritok.training.collator import Collator

__version__ = "0.2.0"
__all__ = ["CheckpointError", "Collator", "Processor", "RequestError", "TritokError", "__version__", "api_key_name"]

_IMPORTED_ON_USE = {
    "Collator": "tritok.training.collator",
    "Processor": "tritok.processor",
    "api_key_name": "tritok.serving.origin",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'tritok' has no attribute {name!r}")
    return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
