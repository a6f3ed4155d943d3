"""What `check` says of a repository that Triton refuses. `test_agreement.py` asks Triton itself."""

import shutil
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tritok.cli import main
from tritok.settings import FORMAT_VERSION


@pytest.fixture
def repository(tmp_path, chatml):
    assert main(["init", str(chatml), "--backend=echo", "--no-streaming", "-o", str(tmp_path)]) == 0
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("model", "old", "new", "code", "words"),
    [
        (
            "ensemble",
            '"max_tokens" data_type: TYPE_INT32',
            '"max_tokens" data_type: TYPE_UINT32',
            "ensemble-mismatch",
            ["max_tokens", "TYPE_UINT32", "REQUEST_OUTPUT_LEN"],
        ),
        ("ensemble", '"postprocessing"', '"post_processing"', "step-without-model", ["mean postprocessing?"]),
        ("tensorrt_llm", "backend:", 'engine_folder { path: "/e" }\nbackend:', "config-invalid", ["engine_folder"]),
        ("tensorrt_llm", "max_batch_size", "max_batchsize", "config-invalid", ["Did you mean max_batch_size?"]),
        ("tensorrt_llm", "policy {", "policy { decoupled: true", "decoupled-join", ["_reply_plan"]),
        ("preprocessing", 'name: "preprocessing"', 'name: "pre"', "name-mismatch", ["pre,"]),
        ("preprocessing", 'backend: "python"', 'backend "python"', "config-unreadable", ["no colon after backend"]),
        ("postprocessing", f'string_value: "{FORMAT_VERSION}"', 'string_value: "9"', "parameter-invalid", ["format 9"]),
        ("postprocessing", 'string_value: "false"', 'string_value: "maybe"', "parameter-invalid", ["streaming"]),
        ("postprocessing", '"tokenizer_dir"', '"tokenizer"', "parameter-invalid", ["tokenizer_dir"]),
    ],
)
def test_an_edit_is_named(check, repository, model, old, new, code, words):
    edit(repository / model / "config.pbtxt", old, new)
    checked = check("--model-repository", repository)
    assert set(checked.errors) == {code} and all(word in checked.text(code) for word in [model, *words])


def test_folders_and_files_are_named_on_a_bare_python(repository, chatml):
    shutil.copytree(chatml, repository / "tok")
    shutil.rmtree(repository / "postprocessing")
    (repository / "preprocessing/1/model.py").unlink()
    edit(repository / "tensorrt_llm/1/model.py", "models.engine", "models.engines")
    command = [sys.executable, "-I", "-S", ROOT / "scripts/check_versions.py", "--model-repository", repository]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "") and "FAILED: 4 problems." in done.stdout
    for words in (
        "tok has no config.pbtxt",
        "a step for postprocessing",
        "1/model.py does not exist",
        "models.engines",
    ):
        assert words in done.stdout


def test_what_our_models_read_when_they_load(check, tmp_path, chatml):
    model, repository = shutil.copytree(chatml, tmp_path / "model"), tmp_path / "models"
    main(["init", str(model), "--backend=transformers", "-o", str(repository)])
    assert check("--model-repository", repository).errors == ["weights-unreadable"]
    shutil.rmtree(repository / "tensorrt_llm")
    assert check("--model-repository", repository).errors == ["step-without-model"] * 2
    main(["init", str(model), "--backend=echo", "--force", "-o", str(repository)])
    (model / "generation_config.json").write_text('{"eos_token_id": 99999}')
    assert "99999" in check("--model-repository", repository).text("tokenizer-unreadable")
    shutil.rmtree(model)
    assert check("--model-repository", repository).errors == ["file-missing"]


def test_other_peoples_models_are_no_fault(check, repository):
    for name, file, text in (
        ("ranker", "model.onnx", 'platform: "onnxruntime_onnx"\ninstance_group [{ kind: KIND_GPU gpus: [1] }]'),
        ("embedder", "model.plan", 'backend: "tensorrt"\noptimization { cuda { graphs: true } }'),
        ("bare", "model.onnx", None),
    ):
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1" / file).touch()
        if text:
            (repository / name / "config.pbtxt").write_text(text)
    (repository / "README.md").touch()
    checked = check("--model-repository", repository, "--gpus=2")
    assert (checked.errors, checked.warnings) == ([], ["not-a-model"])
    assert check("--model-repository", repository, "--gpus=1").errors == ["too-few-gpus"]
