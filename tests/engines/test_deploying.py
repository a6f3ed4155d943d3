"""`init` and `serve` with an engine, and the scripts that need a GPU."""

import json
import shlex

import pytest
from tritonclient.grpc import model_config_pb2 as pb

from tests.support import nvidia
from tests.support.data import make_folder
from tests.support.nvidia import make_engine, parameters_of, read_config
from tests.support.server import Served, run_script
from tests.support.tensorrt_llm import refused
from tritok.checkpoint.tokenizer.token_bytes import byte_level_bytes
from tritok.cli import main


@pytest.fixture
def init(tmp_path, mistral):
    def run(*options, status=0):
        assert main(["init", str(mistral), "-o", str(tmp_path / "models"), *map(str, options)]) == status
        return tmp_path / "models"

    return run


def declared(config, side):
    def flags(entry):
        on = (
            {"O": entry.optional, "R": entry.HasField("reshape"), "G": entry.allow_ragged_batch}
            if side == "input"
            else {}
        )
        return {flag for flag, value in on.items() if value}

    return {e.name: (pb.DataType.Name(e.data_type)[5:], list(e.dims), flags(e)) for e in getattr(config, side)}


@pytest.mark.parametrize("version", nvidia.VERSIONS)
def test_the_engine_model_declares_exactly_the_releases_tensors(init, tmp_path, version):
    config = read_config(init("--engine", make_engine(tmp_path / "engine", version)), "tensorrt_llm")
    assert (config.backend, config.max_batch_size, parameters_of(config)["max_beam_width"]) == ("tensorrtllm", 8, "3")
    assert declared(config, "input") == nvidia.tensors(nvidia.ENGINE_INPUTS, version)
    assert declared(config, "output") == nvidia.tensors(nvidia.ENGINE_OUTPUTS, version)


def test_init_writes_for_the_named_runtime_and_warns(init, tmp_path, capsys):
    config = read_config(init("--engine", make_engine(tmp_path / "engine"), "--image", "25.02"), "tensorrt_llm")
    assert "random_seed" in declared(config, "input") and "will not serve" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "words"), [("0.11.0", "0.12 to 1.2.1"), ("1.3.0", "llmapi"), (None, "no version")])
def test_init_refuses_a_release_that_it_cannot_write_for(init, tmp_path, capsys, version, words):
    assert not init("--engine", make_engine(tmp_path / "engine", version), status=1).exists()
    assert words in capsys.readouterr().err


def test_types_follow_the_engine(init, tmp_path):
    model = {"dtype": "bfloat16", "logits_dtype": "float16"}
    engine = make_engine(tmp_path / "engine", model=model, max_prompt_embedding_table_size=64)
    config = read_config(init("--engine", engine), "tensorrt_llm")
    assert declared(config, "input")["prompt_embedding_table"][0] == "BF16"
    assert declared(config, "output")["context_logits"][0] == "FP16"


def test_an_encoder_decoder(init, tmp_path):
    make_engine(tmp_path / "t5/decoder", model={"architecture": "DecoderModel"}, max_encoder_input_len=48)
    make_engine(tmp_path / "t5/encoder", model={"architecture": "EncoderModel"})
    written = parameters_of(read_config(init("--engine", tmp_path / "t5"), "tensorrt_llm"))
    assert [written[f"{key}_model_path"] for key in ("gpt", "encoder")] == [
        f"{tmp_path}/t5/{p}coder" for p in ("de", "en")
    ]


def test_the_vocabulary_for_guides(init, tmp_path):
    written = parameters_of(read_config(init("--engine", make_engine(tmp_path / "engine")), "tensorrt_llm"))
    with open(written["xgrammar_tokenizer_info_path"]) as file:
        info = json.load(file)
    tokens = info["encoded_vocab"]
    assert (len(tokens), info["stop_token_ids"], tokens[1], tokens[624]) == (32000, [2], "", "Ġone")
    assert b"".join(map(byte_level_bytes, tokens[3:259])) == bytes(range(256))


def test_serve_refuses_before_triton_starts(init, tmp_path, mistral):
    engine = make_engine(tmp_path / "engine", "0.17.0.post1")
    environment = nvidia.install(tmp_path / "site", tensorrt_llm="1.2.1")
    for arguments in ((mistral, "--engine", engine), ("--model-repository", init("--engine", engine))):
        message = refused(*arguments, env=environment)
        assert "0.17.0.post1" in message and "1.2.1" in message and "Starting Triton" not in message
    assert "No TensorRT-LLM was found" in refused(mistral, "--engine", engine)
    assert "This Triton has no tensorrtllm backend" in refused(mistral, "--engine", engine, "--image", "25.02")


def test_the_override_is_loud_and_reaches_the_models(init, tmp_path):
    repository = init("--engine", make_engine(tmp_path / "engine"), "--no-streaming")
    nvidia.put_stand_in(repository, "1.2.1")
    arguments = ("--model-repository", repository, "--runtime-version", "1.1.0")
    assert "--skip-version-check" in refused(*arguments)
    with Served(*arguments, "--skip-version-check") as server:
        assert server.generate(text_input="one two")["num_output_tokens"] == 2
        # Once from `serve`, and once from the models.
        assert server.log.count("WARNING: the guard failed") == server.log.count("the runtime is 1.1.0") == 2


def test_echo_takes_an_engines_limits_from_a_folder_of_any_name(tmp_path, mistral):
    with Served(mistral, "--backend", "echo", "--engine", make_engine(tmp_path / "引擎"), "--no-streaming") as server:
        assert server.generate(text_input="one", logit_bias={"32010": 1})["finish_reason"] == "stop"
        assert "over the limit of 32" in server.refusal(text_input="one " * 40)


def test_several_ranks_start_under_mpirun(tmp_path, mistral):
    engine = make_engine(tmp_path / "engine", ranks=2)
    mpirun = f"#!/bin/sh\nprintf '%s\\n' \"$@\" > {tmp_path}/arguments\nexit 3\n"
    environment = nvidia.program(tmp_path / "bin", "mpirun", mpirun)
    assert "exit status 3" in refused(mistral, "--engine", engine, "--image", "26.07", env=environment)
    first, second = (rank.split() for rank in (tmp_path / "arguments").read_text().split("\n:\n"))
    assert "--load-model=tensorrt_llm" in second and not any("load-model" in argument for argument in first)
    prefixes = {argument for argument in first + second if "shm-region-prefix-name" in argument}
    assert len(prefixes) == 2 and first.count("-n") == second.count("-n") == 1


BUILDER = """
import json, shutil

class LLM:
    def __init__(self, model, *, build_config, tensor_parallel_size, dtype, skip_tokenizer_init):
        print("building", json.dumps(build_config), tensor_parallel_size)
    def __enter__(self): return self
    def __exit__(self, *_): pass
    def save(self, folder): shutil.copytree({engine!r}, folder, dirs_exist_ok=True)
"""


def test_build_engine_runs_itself_in_the_image_and_checks_the_result(tmp_path, mistral):
    options = (mistral, "-o", tmp_path / "out", "--tp", "2", "--max-seq-len", "64")
    command = shlex.split(run_script("build_engine", *options, "--image", "26.04", "--dry-run").stdout)
    start = command.index("nvcr.io/nvidia/tritonserver:26.04-trtllm-python-py3")
    assert {f"--volume={mistral}:{mistral}:ro", f"--volume={tmp_path}/out:{tmp_path}/out:rw"} < set(command[:start])

    files = {
        "tensorrt_llm/__init__.py": "BuildConfig = dict",
        "tensorrt_llm/_tensorrt_engine.py": BUILDER.format(engine=str(make_engine(tmp_path / "built", ranks=2))),
    }
    image = nvidia.install(make_folder(tmp_path / "site", files), tensorrt_llm="1.2.1")
    done = run_script("build_engine", *command[start + 3 :], env=image)
    assert done.returncode == 0 and '"max_seq_len": 64' in done.stdout and "Passed" in done.stdout, done.stderr
    assert "is not empty" in run_script("build_engine", *options, env=image).stderr
    assert "not 0.11.0" in run_script("build_engine", mistral, "-o", tmp_path / "old", "--image", "24.07").stderr
