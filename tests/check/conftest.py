from functools import partial

import pytest

from tests.support import stock
from tests.support.checked import run_check


@pytest.fixture
def check(capsys):
    return partial(run_check, capsys)


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return stock.make_chatml_model(tmp_path_factory.mktemp("chatml"))


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    return stock.make_pieces_model(tmp_path_factory.mktemp("pieces"))
