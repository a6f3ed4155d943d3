"""`tritok init --into`, and the way there from an error."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import nvidia, stock
from tritok import Processor
from tritok.cli import main


@pytest.fixture
def repository(tmp_path, chatml):
    engine = nvidia.make_engine(tmp_path / "engine", model={"vocab_size": 320})
    return stock.write_repository(tmp_path / "models", chatml, engine)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def into(repository, *options):
    return main(["init", "--into", str(repository), *map(str, options)])


def parameters(repository, model):
    return nvidia.parameters_of(nvidia.read_config(repository, model))


def test_from_the_error_to_a_right_answer_by_the_output_alone(check, tmp_path, chatml, capsys):
    """A ChatML model whose preprocessing pads with a token's text, on an engine of another release."""
    engine = nvidia.make_engine(tmp_path / "engine", "0.17.0.post1", model={"vocab_size": 320})
    (engine / "broken").write_text("Assertion failed: input_ids: expected 2 dims, provided 1 dims")
    repository = stock.write_repository(tmp_path / "models", chatml, engine, patch="pads with text")
    # Unless it is stopped, the model writes another turn.
    turn = Processor.from_pretrained(chatml).prepare(text_input="<|im_end|><|im_start|> five").input_ids[0].tolist()
    stock.write_engine(repository, engine, then=turn)
    request = {"text_input": " one two three", "max_tokens": 9, "exclude_input_in_output": True}

    with stock.PlainTriton(tmp_path / "before", repository) as triton:
        (tmp_path / "reply").write_text(triton.post("models/ensemble/generate", **request).text)
        assert check("--log", tmp_path / "reply").errors == ["token-text-as-id"]
        assert main(["health", "--url", triton.address]) == 1
        said = capsys.readouterr().err
        assert "--into" in said and "model.py" not in said
        found = check("--url", triton.address)
    assert found.errors == ["token-text-as-id", "engine-rank-mismatch"]

    mend, compare = (shlex.split(re.search("`tritok (.*?)`", finding["fix"])[1]) for finding in found.findings)
    assert main([word.replace("REPOSITORY", str(repository)) for word in mend]) == 0
    assert check(*compare[1:], "--runtime-version=1.2.1").errors == ["version-mismatch"]
    shutil.rmtree(engine)
    nvidia.make_engine(engine, "1.2.1", model={"vocab_size": 320})

    with stock.PlainTriton(tmp_path / "after", repository) as triton:
        assert triton.post("models/ensemble/generate", **request).json()["text_output"] == " two three"
        assert not check("--url", triton.address).errors


def test_names_and_parameters_are_carried_over(check, tmp_path, chatml, caplog):
    repository = tmp_path / "models"
    given = {"add_special_tokens": "False", "tokenizer_type": "auto", "EXECUTION_ENV_PATH": "/envs/a.tar.gz"}
    stock.write_stage(repository, "preprocessing", chatml, "encode", **given)
    stock.write_stage(repository, "postprocessing", chatml, "decode", skip_special_tokens="no")
    stock.write_engine(repository, nvidia.make_engine(tmp_path / "engine", model={"vocab_size": 320}))
    stock.write_ensemble(repository, steps=("encode", "tensorrt_llm", "decode"))
    for name, count in (("encode", "3"), ("decode", "${postprocessing_instance_count}")):
        config = repository / name / "config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", f"count: {count}"))
    before = files_in(repository)

    assert into(repository, "--max-words=9") == 0 and "tokenizer_type" in caplog.text
    assert not check("--model-repository", repository).errors
    first = nvidia.read_config(repository, "encode")
    assert (first.instance_group[0].count, first.output[-1].name) == (3, "PIXEL_VALUES")
    wanted = {"add_special_tokens": "false", "skip_special_tokens": "false", "max_words": "9"}
    assert parameters(repository, "encode").items() >= (wanted | {"EXECUTION_ENV_PATH": "/envs/a.tar.gz"}).items()
    assert parameters(repository, "decode").items() >= (wanted | {"tokenizer_dir": str(chatml)}).items()
    assert files_in(repository) | files_in(tmp_path / "models.before-tritok") == before

    assert into(repository, chatml, "--preprocessing-instances=2") == 0
    assert nvidia.read_config(repository, "encode").instance_group[0].count == 2
    assert parameters(repository, "encode")["max_words"] == "9"
    assert files_in(repository) | files_in(tmp_path / "models.before-tritok") == before
    assert (tmp_path / "models.before-tritok-2/encode/1/model.py").read_text().startswith("from tritok")


def test_the_result_is_checked(repository, capsys):
    assert into(repository, "--image=25.02") == 1
    assert "built with TensorRT-LLM 1.2.1" in capsys.readouterr().out and "tritok_format" in str(files_in(repository))


def own_tensor(repository, _):
    for name in ("preprocessing", "ensemble"):
        config = repository / name / "config.pbtxt"
        config.write_text(config.read_text().replace('"OUT_PAD_ID"', '"FILLER"'))
    return [], "maps FILLER, which is no output"


def tokenizer_inside(repository, model):
    return [shutil.copytree(model, repository / "preprocessing/1/tokenizer")], "Move it out"


def multimodal(repository, model):
    stock.write_stage(repository, "preprocessing", model, multimodal_model_path="/vision")
    return [], "multimodal_model_path"


def two_sets(repository, model):
    stock.write_stage(repository, "preprocessing", model, "other")
    return [], "several preprocessing models"


def no_stage(repository, _):
    shutil.rmtree(repository / "postprocessing")
    return [], "no postprocessing model"


def backup_inside(repository, _):
    return ["--backup", repository / "old"], "Choose a folder outside"


def engine_flag(*_):
    return ["--no-streaming"], "--no-streaming has no effect"


def no_checkpoint(repository, _):
    return [repository.parent / "absent"], "no folder"


@pytest.mark.parametrize(
    "spoil", [own_tensor, tokenizer_inside, multimodal, two_sets, no_stage, backup_inside, engine_flag, no_checkpoint]
)
def test_a_refusal_changes_nothing(repository, chatml, tmp_path, capsys, spoil):
    options, words = spoil(repository, chatml)
    before = files_in(tmp_path)
    assert into(repository, *options) == 1 and words in capsys.readouterr().err
    assert files_in(tmp_path) == before


def test_a_failure_half_way_is_undone(repository, tmp_path, monkeypatch, capsys):
    before, rename = sorted(tmp_path.rglob("*")), Path.rename
    content = files_in(tmp_path)

    def fail_on_the_last(source, target):
        if source.match("new/postprocessing"):
            raise PermissionError(13, "Permission denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_on_the_last)
    assert into(repository) == 1 and "Nothing was changed" in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
    assert files_in(tmp_path) == content
