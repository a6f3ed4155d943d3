import json

import pytest

from tests.support import stock
from tritok.cli import main


class Checked:
    """The JSON of `tritok check`."""

    def __init__(self, data):
        self.data, self.findings = data, data["findings"]
        self.errors, self.warnings = (
            [finding["code"] for finding in self.findings if finding["level"] == level]
            for level in ("error", "warning")
        )
        assert all(finding["found"] and finding["needed"] and finding["fix"] for finding in self.findings)

    def text(self, code):
        return " ".join(" ".join(finding.values()) for finding in self.findings if finding["code"] == code)


@pytest.fixture
def check(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["check", "--json", *map(str, arguments)])
        checked = Checked(json.loads(capsys.readouterr().out))
        assert status == bool(checked.errors) == (not checked.data["ok"])
        return checked

    return run


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return stock.make_chatml_model(tmp_path_factory.mktemp("chatml"))


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    return stock.make_pieces_model(tmp_path_factory.mktemp("pieces"))
