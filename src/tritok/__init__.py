"""The text front end for Triton + TensorRT-LLM.

Importing this package needs only the standard library, because the version guard runs on a bare Python.
"""

from typing import TYPE_CHECKING, Any

from tritok.errors import CheckpointError, RequestError, TritokError

if TYPE_CHECKING:
    from tritok.training.collator import Collator

__version__ = "0.1.0"
__all__ = ["CheckpointError", "Collator", "RequestError", "TritokError", "__version__"]


def __getattr__(name: str) -> Any:
    if name != "Collator":
        raise AttributeError(f"module 'tritok' has no attribute {name!r}")
    from tritok.training.collator import Collator

    return Collator
