"""Repositories as released versions of `tritok init` wrote them. Add to `formats/`, and never edit what is there."""

import shutil
from pathlib import Path

import pytest

from tests.support.data import ROOT
from tests.support.gateway import Gateway
from tests.support.server import Served
from tritok.settings import FORMAT_VERSION


@pytest.mark.parametrize("form", ["", "-no-streaming"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_repository_still_serves(tmp_path, mistral, version, form):
    repository = shutil.copytree(Path(__file__).parent / f"formats/{version}{form}", tmp_path / "models")
    for config in repository.glob("*/config.pbtxt"):
        text = config.read_text().replace('"MODEL"', f'"{mistral}"')
        config.write_text(text.replace("PLUGIN", str(ROOT / "examples/redact.py")))
    with Served("--model-repository", repository, openai=True) as server:
        gateway = Gateway(server.openai_port)
        assert server.generate(text_input="the tide", min_p=0)["text_output"] == "the tide"
        assert server.infer("postprocessing", TOKENS_BATCH=[[[1, 15359]]])["OUTPUT"][0] == b"Hi"
        assert "over the limit of 8" in server.refusal(text_input="a " * 20)
        assert gateway.complete("the tide", extra_body={"min_p": 0}).choices[0].text == "the tide"
        assert "".join(chunk.choices[0].text for chunk in gateway.complete("the tide", stream=True)) == "the tide"
        assert gateway.post("/v1/completions", prompt="a " * 9000).json()["error"]["code"] == "context_length_exceeded"
        assert ("calls the engine directly" in server.log) == (not form)
        if not form:
            assert server.stream(text_input="the tide is low")["text_output"] == "the tide is low"
            assert server.infer("ensemble_unary", text_input=[["the tide"]])["text_output"][0] == b"the tide"
        if version == 1:
            # It has no tensor for this field.
            assert "min_p is not an input" in server.refusal(text_input="a", min_p=0.1)
            assert gateway.post("/v1/completions", prompt="a", min_p=0.1).json()["error"]["param"] == "min_p"
        else:
            assert server.generate(text_input="a@b.org", min_p=0.1)["text_output"] == "[email]"
            assert server.generate(text_input="a b c d e f g")["finish_reason"] == "length"
