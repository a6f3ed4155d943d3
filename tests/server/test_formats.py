"""Repositories as released versions of `tritok init` wrote them. Add to `formats/`, and never edit what is there."""

import shutil
from pathlib import Path

import pytest

from tests.support.server import Served
from tritok.settings import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_repository_still_serves(tmp_path, mistral, version):
    repository = shutil.copytree(Path(__file__).parent / f"formats/{version}", tmp_path / "models")
    for config in repository.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace('"MODEL"', f'"{mistral}"'))
    with Served("--model-repository", repository) as server:
        assert server.stream(text_input="the tide is low")["text_output"] == "the tide is low"
        assert server.infer("ensemble_unary", text_input=[["the tide"]])["text_output"][0] == b"the tide"
        assert server.infer("postprocessing", TOKENS_BATCH=[[[1, 15359]]])["OUTPUT"][0] == b"Hi"
        assert "over the limit of 8" in server.refusal(text_input="a " * 20)
