from functools import cache

import pytest


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family("fuyu")` builds that checkpoint, once."""
    from tests.media.families import BUILDERS

    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))
