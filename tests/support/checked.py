"""Runs `tritok check` in this process."""

import json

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

    def says(self, *words):
        return all(str(word) in json.dumps(self.findings) for word in words)


def run_check(capsys, *arguments):
    capsys.readouterr()
    status = main(["check", "--json", *map(str, arguments)])
    checked = Checked(json.loads(capsys.readouterr().out))
    assert status == bool(checked.errors) == (not checked.data["ok"])
    return checked
