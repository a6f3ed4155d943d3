"""Several checkpoints in one Triton."""

import shutil

import pytest
import requests

from tests.support.data import ids_of, user
from tests.support.gateway import Gateway
from tests.support.server import Served, tritok
from tritok.cli import main

TEXT = "潮 tide"


def init(model, repository, *options):
    assert main(["init", str(model), "-o", str(repository), "--backend=echo", *options]) == 0
    for folder in repository.glob("*ensemble_unary"):
        shutil.rmtree(folder)


def copy_in(source, repository, rename):
    """As a user does by hand."""
    for folder in source.iterdir():
        config = shutil.copytree(folder, repository / rename(folder.name)) / "config.pbtxt"
        config.write_text(config.read_text().replace(f'name: "{folder.name}"\n', f'name: "{rename(folder.name)}"\n', 1))


@pytest.fixture(scope="module")
def models(byte_model, mistral, qwen_chat):
    return {"bytes": byte_model, "mistral-7b": mistral, "2": qwen_chat}


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    repository, other = tmp_path_factory.mktemp("several"), tmp_path_factory.mktemp("other")
    init(models["bytes"], repository, "--name=bytes")
    init(models["mistral-7b"], repository, "--name=mistral-7b", "--no-streaming")
    init(models["2"], other)
    copy_in(other, repository, "{}_2".format)
    with Served("--model-repository", repository, openai=True) as served:
        yield served


def test_each_answers_with_its_own_vocabulary(server, models):
    gateway = Gateway(server.openai_port)
    assert {model.id for model in gateway.client.models.list()} == models.keys()
    for name, ensemble in zip(models, ("bytes_ensemble", "mistral-7b_ensemble", "ensemble_2"), strict=True):
        ids = ids_of(models[name], text_input=TEXT)
        reply = server.generate(model=ensemble, text_input=TEXT)
        assert (reply["text_output"], reply["num_input_tokens"]) == (TEXT, len(ids))
        completion = gateway.client.completions.create(model=name, prompt=TEXT)
        assert (completion.model, completion.choices[0].text, completion.usage.prompt_tokens) == (name, TEXT, len(ids))
        assert gateway.post("/tokenize", model=name, prompt=TEXT).json()["tokens"] == ids
        assert gateway.post("/detokenize", model=name, tokens=ids, skip_special_tokens=True).json()["prompt"] == TEXT
    for engine in ("bytes_tensorrt_llm", "mistral-7b_tensorrt_llm", "tensorrt_llm_2"):
        assert server.metric("nv_inference_count", model=engine) >= 3


def test_with_several_the_name_must_be_one_of_theirs(server):
    gateway = Gateway(server.openai_port)
    unknown = gateway.post("/v1/messages", model="gpt-4o", messages=[user("Hi")], max_tokens=1)
    assert unknown.status_code == 404 and "bytes, mistral-7b" in unknown.json()["error"]["message"]
    assert gateway.post("/v1/completions", prompt="Hi").json()["error"]["param"] == "model"


def test_health_and_chat_find_them(server):
    assert tritok("health", "--url", server.url, "--generate").returncode == 0
    assert "bytes_ensemble" in tritok("chat", "--url", server.grpc_url, input="Hi\n").stderr
    assert "Hi" in tritok("chat", "--url", server.grpc_url, "--model", "bytes", input="Hi\n").stdout


def test_a_copy_that_the_first_models_engine_would_answer_does_not_load(tmp_path, byte_model):
    """The two have one vocabulary, as a model and its fine-tune do."""
    repository, tuned = tmp_path / "models", shutil.copytree(byte_model, tmp_path / "tuned")
    init(byte_model, repository)
    init(tuned, tmp_path / "streaming")
    copy_in(
        tmp_path / "streaming",
        repository,
        {"ensemble": "chat", "tensorrt_llm": "llm", "preprocessing": "first", "postprocessing": "last"}.get,
    )
    init(tuned, tmp_path / "true", "--no-streaming")
    copy_in(tmp_path / "true", repository, "b_{}".format)
    checked = tritok("check", "--model-repository", repository)
    assert checked.returncode == 1 and "chat would call" in checked.stdout and "b_ensemble has a step" in checked.stdout
    options = ("--skip-version-check", "--triton-arg=--model-control-mode=explicit")
    with Served("--model-repository", repository, *options) as server:
        for model in ("chat", "b_preprocessing"):
            assert "--name" in requests.post(f"{server.url}/v2/repository/models/{model}/load", timeout=120).text


def test_a_name_must_be_one_that_triton_can_route(tmp_path, byte_model, capsys):
    assert main(["init", str(byte_model), "-o", str(tmp_path), "--name=org/model"]) == 1
    assert "--name is 'org/model'" in capsys.readouterr().err
