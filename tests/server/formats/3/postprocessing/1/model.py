from tritok.triton.models.postprocessing import TritonPythonModel  # noqa: F401
