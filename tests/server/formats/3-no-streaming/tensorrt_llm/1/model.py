from tritok.triton.models.engine import TritonPythonModel  # noqa: F401
