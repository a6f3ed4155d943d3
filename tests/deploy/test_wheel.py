"""The wheel, built as a release would be: from the source distribution."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.data import ROOT
from tests.support.server import Served


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == {str(p.relative_to(ROOT / "src")) for p in files}
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_the_installed_wheel_serves_outside_the_checkout(wheel, tmp_path, qwen_chat):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    # It borrows the dependencies. The .pth files among them are not read, so the checkout stays out of reach.
    site = next(environment.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    found = subprocess.check_output([python, "-c", "import tritok; print(tritok.__file__)"], text=True, **outside)
    assert Path(found.strip()).is_relative_to(site)

    with Served(qwen_chat, "--backend", "echo", command=(environment / "bin/tritok", "serve"), **outside) as server:
        assert server.generate(text_input="From the wheel.")["text_output"] == "From the wheel."
        assert server.stub("preprocessing").environ()["PATH"].startswith(f"{environment}/bin")
