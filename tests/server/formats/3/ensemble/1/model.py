from tritok.triton.models.ensemble import TritonPythonModel  # noqa: F401
