from tritok.triton.models.preprocessing import TritonPythonModel  # noqa: F401
