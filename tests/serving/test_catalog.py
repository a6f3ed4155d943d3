"""The names by which the gateway's clients choose a model."""

import pytest

from tritok.errors import NotReadyError
from tritok.gateway.catalog import Catalog, Deployment
from tritok.repository.read import named_set


def deployment(label, *adapters):
    return Deployment(named_set(label), f"/models/{label}", adapters, *[None] * 5)


A, B = deployment("a", "sql"), deployment("b", "sql", "chess")


def test_of_two_adapters_with_one_name_the_second_has_its_models_too():
    catalog = Catalog({A.names: A, B.names: B}, [], "")
    assert list(catalog.models) == ["a", "b", "sql", "b/sql", "chess"]
    assert catalog.choose("a/sql") == catalog.choose("sql")


@pytest.mark.parametrize("last_seen", [A, None])
def test_an_unloaded_models_names_do_not_pass_to_another(last_seen):
    catalog = Catalog({A.names: last_seen, B.names: B}, [A.names], "served")
    for name in ("a", "sql"):
        with pytest.raises(NotReadyError):
            catalog.choose(name)
    assert catalog.choose("b/sql").deployment == catalog.choose("b/chess").deployment == B
    assert "served" not in catalog.models
