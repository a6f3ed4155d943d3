"""The text front end for Triton + TensorRT-LLM.

Importing this package needs only the standard library, because the version guard runs on a bare Python.
"""

from tritok.errors import CheckpointError, RequestError, TritokError

__version__ = "0.1.0"
__all__ = ["CheckpointError", "RequestError", "TritokError", "__version__"]
