import pytest

from tests.support.tensorrt_llm import Rig


@pytest.fixture
def rig(tmp_path, mistral):
    server = Rig(tmp_path, mistral)
    with server.stack:
        yield server
