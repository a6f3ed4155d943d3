"""Each finding of the guard, through `tritok check`."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support import nvidia
from tests.support.checked import Checked, run_check
from tests.support.data import ROOT, checkpoint, ids_of, make_folder, shared
from tests.support.nvidia import make_engine, write_model
from tests.support.stock import write_stage
from tritok.check.files.tokenizer import read_vocabulary
from tritok.checkpoint.model import Checkpoint
from tritok.cli import main
from tritok.repository import pbtxt
from tritok.settings import Settings

IMAGE = "nvcr.io/nvidia/tritonserver:{}-trtllm-python-py3"
BARE = (sys.executable, "-I", "-S", ROOT / "scripts/check_versions.py")


@pytest.fixture
def check(capsys):
    def run(*arguments, runtime="1.2.1", gpus=8):
        options = [*(["--runtime-version", runtime] if runtime else []), "--gpus", gpus]
        return run_check(capsys, *arguments, *options)

    return run


def script(*arguments, **options):
    done = subprocess.run([sys.executable, "-S", BARE[-1], "--json", *arguments], capture_output=True, **options)
    return Checked(json.loads(done.stdout))


def real_engine(tmp_path, name, files=("rank0.engine",)):
    return make_folder(tmp_path / name, dict.fromkeys(files, b"plan"), shared(f"engines/{name}"))


@pytest.mark.parametrize(
    ("name", "near", "limit", "advice"),
    [
        ("0.13.0.dev2024082700_medusa", "0.13.0", 2110, "No NVIDIA image"),
        ("0.17.0.post1_qwen2_0.5b", "0.17.0", 32767, IMAGE.format("25.02")),
        ("1.2.0rc6_llama_135m", "1.2.0", 137, "No NVIDIA image"),
    ],
)
def test_real_engines(check, tmp_path, name, near, limit, advice):
    engine, version = real_engine(tmp_path, name), name.partition("_")[0]
    report = check("--engine", engine, runtime=version)
    assert not report.data["findings"] and report.data["engines"][0]["max_input_tokens"] == limit
    for other in (near, "1.2.1"):
        report = check("--engine", engine, runtime=other)
        assert report.errors == ["version-mismatch"] and report.says(version, other, advice, "build_engine")
    assert check("--engine", shared(f"engines/{name}"), runtime=version).errors == ["rank-file-missing"]


def test_a_legacy_engine_never_matches(check, tmp_path):
    engine = real_engine(tmp_path, "legacy_llama70b_tp2", [f"llama_float16_tp2_rank{n}.engine" for n in (0, 1)])
    for runtime in ("0.17.0", None):
        assert check("--engine", engine, runtime=runtime).errors == ["engine-version-unknown"]
    assert "too-few-gpus" in check("--engine", engine, gpus=1).errors


@pytest.mark.parametrize(
    ("built", "runtime", "errors", "words"),
    [
        ("0.17.0", "v0.17", [], ""),
        ("1.2.0rc6", "1.2.0-RC6", [], ""),
        ("0.12.0.dev2024070200", "0.12.0", ["version-mismatch"], "0.12.0.dev2024070200"),
        ("1.2.0rc6", "1.2.0rc6.post3", ["version-mismatch"], "post3"),
        ("0.7.1", "0.6.1", ["version-mismatch", "release-too-old"], "0.7.1"),
        ("0.11.0", "0.11.0", ["release-too-old"], "0.12 to 1.2.1"),
        ("1.2.1", "1.3.0", ["engines-removed"], "llmapi"),
        ("1.3.0rc5", "1.3.0rc5", ["engines-removed"], "llmapi"),
        ("1.2.1", None, ["no-runtime"], IMAGE.format("26.07")),
        ("1.2.1", "latest", ["runtime-unknown"], "latest"),
        ("1.2.1", "25.02", ["runtime-unknown"], "--image"),
    ],
)
def test_versions(check, tmp_path, built, runtime, errors, words):
    report = check("--engine", make_engine(tmp_path, built), runtime=runtime)
    assert report.errors == errors and report.says(words)


@pytest.mark.parametrize(
    ("image", "errors"),
    [
        ("25.02", []),
        (IMAGE.format("25.02"), []),
        ("localhost:5000/tritonserver:25.02-trtllm-python-py3@sha256:00ff", []),
        ("25.01", ["version-mismatch"]),
        ("25.02-py3", ["runtime-unknown"]),
        ("26.08", ["runtime-unknown"]),
    ],
)
def test_images(check, tmp_path, image, errors):
    assert check("--engine", make_engine(tmp_path, "0.17.0.post1"), "--image", image, runtime=None).errors == errors


def test_a_disputed_image_warns(check):
    assert check("--image", "26.03", runtime=None).warnings == ["image-disputed"]


@pytest.mark.parametrize(
    ("magic", "tensorrt", "errors"),
    [
        (b"ftrt", (10, 14, 1), []),
        (b"ptrt", (10, 8, 0), ["tensorrt-mismatch"]),
        (b"new!", (10, 8, 0), []),
        (b"ftrt", (0, 0, 0), []),
    ],
)
def test_plan_headers(check, tmp_path, magic, tensorrt, errors):
    engine = make_engine(tmp_path, header=magic + bytes(20) + bytes(tensorrt) + bytes(9))
    assert (
        check("--engine", engine).errors == check("--engine", engine, "--image", "26.07", runtime=None).errors == errors
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"plugins": {"remove_input_padding": False}}, "remove_input_padding"),
        ({"plugins": {"gpt_attention_plugin": None}}, "gpt_attention_plugin"),
        ({"plugins": {"paged_kv_cache": False}}, "paged KV cache"),
        ({"plugins": {"paged_kv_cache": None}, "kv_cache_type": "CONTINUOUS"}, "paged KV cache"),
    ],
)
def test_unfit_for_inflight_batching(check, tmp_path, changes, words):
    report = check("--engine", make_engine(tmp_path, **changes))
    assert report.errors == ["no-inflight-batching"] and report.says(words)


def test_the_prompt_limit_without_context_fmha(check, tmp_path):
    report = check("--engine", make_engine(tmp_path, plugins={"context_fmha": False}))
    assert report.data["engines"][0]["max_input_tokens"] == 16


def test_rank_files_and_gpus(check, tmp_path):
    engine = make_engine(tmp_path, ranks=4)
    assert check("--engine", engine, gpus=2).errors == ["too-few-gpus"]
    (engine / "rank1.engine").unlink()
    (engine / "rank3.engine").write_bytes(b"")
    report = check("--engine", engine)
    assert report.errors == ["rank-file-missing", "rank-file-empty"] and report.says("rank1.engine", "rank3.engine")


def test_gpus_are_counted(tmp_path):
    arguments = ("--engine", make_engine(tmp_path / "engine", ranks=2), "--runtime-version", "1.2.1")
    two = nvidia.program(tmp_path / "two", "nvidia-smi", "#!/bin/sh\necho 'GPU 0: L4'; echo 'GPU 1: L4'\n")
    two.pop("CUDA_VISIBLE_DEVICES", None)
    assert not script(*arguments, env=two).data["findings"]
    assert script(*arguments, env=two | {"CUDA_VISIBLE_DEVICES": "1"}).errors == ["too-few-gpus"]
    assert script(*arguments, env=two | {"CUDA_VISIBLE_DEVICES": ""}).warnings == ["gpus-unknown"]


@pytest.mark.parametrize(
    "config",
    [
        None,
        "",
        "{",
        "[]",
        {"model_type": "llama"},
        {"mapping": {}},
        {"build_config": {"max_batch_size": "8"}},
        {"builder_config": {"model_name": "multiModal"}},
    ],
)
def test_folders_that_are_no_engine(check, tmp_path, config):
    make_folder(tmp_path, {"config.json": config})
    for path in (tmp_path, tmp_path / "config.json", tmp_path / "absent"):
        assert check("--engine", path).errors == ["not-an-engine"]


@pytest.mark.parametrize(
    ("size", "errors", "warnings"),
    [(32000, [], []), (31999, ["vocabulary-too-large"], []), (151936, [], ["vocabulary-much-smaller"])],
)
def test_the_tokenizer_must_fit(check, tmp_path, mistral, size, errors, warnings):
    report = check("--engine", make_engine(tmp_path, model={"vocab_size": size}), "--model", mistral)
    assert (report.errors, report.warnings) == (errors, warnings)


def test_an_unreadable_tokenizer(check, tmp_path):
    for files in ({}, {"tokenizer.model": b"\n\xff"}, {"tokenizer.json": {"model": 1}}):
        assert check("--model", make_folder(tmp_path, files)).errors == ["tokenizer-unreadable"]


@pytest.mark.parametrize("name", ["chatglm3-6b", "glm-4-9b-chat", "llama-3-instruct", "qwen-7b", "qwen2-vl", "qwen3"])
def test_the_bare_count_equals_the_tokenizers(name):
    tokenizer = Checkpoint.load(Settings(model=str(checkpoint(name)))).tokenizer
    assert max(read_vocabulary(checkpoint(name))) + 1 == tokenizer.size


@pytest.mark.parametrize(("name", "file"), [("glm-4-9b-chat", "tokenizer.model"), ("qwen-7b", "qwen.tiktoken")])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_vocabulary_saved_on_windows_reads_the_same_to_both(tmp_path, name, file, encoding):
    clean = checkpoint(name)
    saved = make_folder(tmp_path, {file: (clean / file).read_text().replace("\n", "\r\n").encode(encoding)}, clean)
    assert read_vocabulary(saved) == read_vocabulary(clean)
    assert ids_of(saved, text_input="Hi 潮") == ids_of(clean, text_input="Hi 潮")


def test_the_runtime_is_found_without_importing_it(tmp_path):
    engine = make_engine(tmp_path / "engine", header=b"ftrt" + bytes(20) + bytes([10, 14, 1]))
    files = {"tensorrt_llm/__init__.py": "raise SystemExit(9)", "tensorrt_llm/version.py": '__version__ = "1.2.1"'}
    environment = nvidia.install(make_folder(tmp_path / "source", files))
    assert not script("--engine", engine, env=environment).errors
    assert script("--engine", engine, env=environment | {"TRT_VERSION": "10.14.0.2"}).errors == ["tensorrt-mismatch"]

    environment = nvidia.install(tmp_path / "wheels", tensorrt_llm="1.1.0", tensorrt="10.14.1.48")
    report = script(
        "--engine",
        engine,
        env=environment | {"NVIDIA_TRITON_SERVER_VERSION": "26.07", "TRITON_SERVER_VERSION": "2.71.0"},
    )
    assert report.errors == ["version-mismatch"] and "wheel-differs-from-image" in report.warnings
    assert [report.data["runtime"][name] for name in ("tensorrt", "triton")] == ["10.14.1.48", "2.71.0"]


def test_the_script_runs_on_a_bare_python_and_the_override_is_loud(tmp_path, mistral):
    def run(*arguments):
        command = [*BARE, "--engine", make_engine(tmp_path, "0.17.0.post1"), *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    passed = run("--image", "25.02", "--model", mistral, "--model-repository", ROOT / "model_repo")
    assert passed.returncode == 1 and "no huggingface_hub" in passed.stdout and "different tokenizers" in passed.stdout
    assert run("--image", "25.02", "--model", mistral).returncode == 0
    failed, forced = run("--image", "26.07"), run("--image", "26.07", "--skip-version-check")
    assert (failed.returncode, forced.returncode) == (1, 0) and "WARNING" in forced.stderr
    assert all(word in failed.stdout for word in ("0.17.0.post1", "1.2.1", IMAGE.format("25.02"), "FAILED"))
    assert run("--image", "25.02", "--runtime-version", "1.2.1").returncode == 2


@pytest.fixture
def stock(tmp_path, mistral):
    """Writes a repository in NVIDIA's style."""

    def write(version="1.2.1", ensemble=None, tokenizers=(mistral, mistral), **parameters):
        repository = tmp_path / "models"
        stored = {"gpt_model_path": make_engine(tmp_path / "engine"), "gpt_model_type": "inflight_fused_batching"}
        stored |= dict.fromkeys(("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path"), "")
        stored = {key: value for key, value in (stored | parameters).items() if value is not None}
        write_model(repository, "tensorrt_llm", nvidia.engine_config(version, stored, "tensorrtllm"))
        write_model(repository, "ensemble", nvidia.ensemble_config(ensemble or version))
        for name, model in zip(("preprocessing", "postprocessing"), tokenizers, strict=True):
            write_stage(repository, name, model, add_special_tokens="true", skip_special_tokens="true")
            with (repository / name / "config.pbtxt").open("a") as config:
                config.write("# ${in_a_comment}\n")
        return "--model-repository", repository

    return write


def test_unfilled_variables(check, stock, mistral):
    assert not check(*stock()).data["findings"]
    report = check(*stock(sink_token_length="${sink}", tokenizer_dir="${tokenizer_dir}"))
    assert (report.errors, report.warnings) == ([], ["unfilled-optional"]) and report.says("${sink} (line ")
    for name in ("gpt_model_path", "gpt_model_type"):
        assert check(*stock(**{name: "${value}"})).errors == ["unfilled-variable"]
    report = check(*stock(tokenizers=(mistral, "${tokenizer_dir}")))
    assert report.errors == ["unfilled-variable"] and report.says("postprocessing/config.pbtxt:11", "${tokenizer_dir}")
    option, repository = stock()
    write_model(repository, "other", 'name: "other"\n\nmax_batch_size: ${n}\nbackend: "${backend}"\n')
    report = check(option, repository)
    assert report.errors == ["unfilled-variable"] * 2 and report.says("other/config.pbtxt:3", "${n}", "pbtxt:4")


def test_tensor_names_of_another_release(check, stock):
    report = check(*stock("0.19.0"))
    assert report.errors == ["tensor-from-other-release"] * 2 and report.says("random_seed", "the name min_tokens")
    report = check(*stock(ensemble="0.19.0"))
    assert report.errors == ["tensor-from-other-release"] * 2 and report.says("maps random_seed", "that has seed")
    assert check(*stock(), runtime="0.18.2").says("declares seed", "the name random_seed")
    assert check(*stock("0.19.0"), runtime="0.20.0rc1").warnings == ["tensor-from-other-release"] * 2
    option, repository = stock()
    config = repository / "tensorrt_llm/config.pbtxt"
    config.write_text(config.read_text().replace('"end_id" data_type: TYPE_INT32', '"end_id" data_type: TYPE_UINT32'))
    assert check(option, repository).says("end_id as TYPE_UINT32")


@pytest.mark.parametrize(("names", "warnings"), [("0.19.0", 0), ("0.20.0", 2)])
def test_the_25_05_image_may_read_either_name(check, stock, tmp_path, names, warnings):
    arguments = stock(names, gpt_model_path=make_engine(tmp_path / "older", "0.19.0"))
    report = check(*arguments, "--image", "25.05", runtime=None)
    assert (report.errors, report.warnings) == ([], ["tensor-from-other-release"] * warnings)


@pytest.mark.parametrize(
    ("key", "value", "errors", "warnings"),
    [
        ("kv_cache_free_gpu_mem_fraction", "90", ["parameter-out-of-range"], []),
        ("kv_cache_free_gpu_mem_fraction", "90%", ["parameter-out-of-range"], []),
        ("kv_cache_free_gpu_mem_fraction", "1.0", ["parameter-out-of-range"], []),
        ("kv_cache_free_gpu_mem_fraction", "0,8", ["parameter-out-of-range"], []),
        ("kv_cache_free_gpu_mem_fraction", "8e-1", [], []),
        ("kv_cache_free_gpu_mem_fraction", "", [], []),
        ("kv_cache_free_gpu_mem_fraction", "most", [], ["parameter-ignored"]),
        ("kv_cache_free_gpu_memory_fraction", "0.5", [], ["parameter-ignored"]),
        ("kv_cache_host_memory_bytes", "45GB", [], ["parameter-ignored"]),
        ("gpu_weights_percent", "1.0", [], []),
        ("gpu_weights_percent", "50", ["parameter-out-of-range"], []),
        ("max_beam_width", "0", ["parameter-out-of-range"], []),
        ("enable_kv_cache_reuse", "False", [], []),
        ("enable_kv_cache_reuse", "no", [], ["parameter-ignored"]),
        ("decoding_mode", "lookahead", ["parameter-missing"] * 3, []),
        ("owner", "the tide team", [], []),
        ("gpt_model_type", "gpt", ["parameter-invalid"], []),
        ("gpt_model_type", "inflight_batching", [], []),
        ("gpt_model_type", None, ["parameter-missing"], []),
        ("xgrammar_tokenizer_info_path", None, ["parameter-missing"], []),
    ],
)
def test_the_backends_parameters(check, stock, tmp_path, byte_model, key, value, errors, warnings):
    engine = make_engine(tmp_path / "small", model={"vocab_size": 258})
    report = check(*stock(tokenizers=[byte_model] * 2, gpt_model_path=engine, **{key: value}))
    assert (report.errors, report.warnings) == (errors, warnings)
    assert report.says(key) == bool(errors or warnings)


def test_the_guides_parameters_are_needed_only_from_0_19(check, stock, tmp_path):
    engine = make_engine(tmp_path / "older", "0.18.2")
    assert not check(*stock("0.18.2", gpt_model_path=engine, tokenizer_dir=None), runtime="0.18.2").data["findings"]


def test_the_backends_tensors(check, tmp_path, mistral):
    main(["init", str(mistral), "--engine", str(make_engine(tmp_path / "engine")), "-o", str(tmp_path / "models")])
    config = tmp_path / "models/tensorrt_llm/config.pbtxt"
    written = config.read_text()
    assert not check("--model-repository", tmp_path / "models").data["findings"]
    for old, new, code in (
        ('"request_output_len"', '"max_new_tokens"', "tensor-missing"),
        ('"sequence_length"', '"lengths"', "tensor-missing"),
        ('"end_id" data_type: TYPE_INT32', '"end_id" data_type: TYPE_FP32', "tensor-type"),
    ):
        config.write_text(written.replace(old, new))
        report = check("--model-repository", tmp_path / "models")
        assert report.errors == [code] and report.says(old.split('"')[1])


@pytest.mark.parametrize(
    ("arguments", "errors", "warnings", "words"),
    [
        ("tensor_parallel_size: 2", [], [], ""),
        ("{tensor_parallel_size: 2, pipeline_parallel_size: 2}", ["too-few-gpus"], [], "4 GPUs"),
        ("{tensor_parallel_size: 2, moe_expert_parallel_size: 2}", [], [], ""),
        ("tensor_paralel_size: 2", ["llm-argument-unknown"], [], "Write tensor_parallel_size."),
        ("max_model_len: 64", ["llm-argument-unknown"], [], "Write max_seq_len."),
        ("kv_cache_config: {free_gpu_mem_fraction: 0.5}", ["llm-argument-unknown"], [], "free_gpu_memory_fraction"),
        ("kv_cache_config: {free_gpu_memory_fraction: 90}", ["parameter-out-of-range"], [], "between 0 and 1"),
        ("tensor_parallel_size: two", ["parameter-out-of-range"], [], "whole number"),
        ("of_a_later_release: 1", [], ["llm-argument-unknown"], "unless your release has it"),
    ],
)
def test_the_arguments_of_llm(check, tmp_path, byte_model, arguments, errors, warnings, words):
    main(["init", str(byte_model), "--backend=llmapi", "--llm-args", arguments, "-o", str(tmp_path / "ours")])
    nvidias = tmp_path / "nvidias"
    write_model(nvidias, "tensorrt_llm", 'backend: "python"')
    files = {"model.py": "class TritonPythonModel: ...", "model.yaml": f"triton_config: {{}}\n{as_block(arguments)}"}
    make_folder(nvidias / "tensorrt_llm/1", files)
    for repository in (tmp_path / "ours", nvidias):
        report = check("--model-repository", repository, gpus=2)
        assert (report.errors, report.warnings) == (errors, warnings) and report.says(words)


def as_block(text):
    return yaml.safe_dump(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("name", "architecture", "size", "errors"),
    [
        ("llama-3-instruct", "Qwen2ForCausalLM", 151936, ["wrong-tokenizer"]),
        ("glm-4-9b-chat", "Qwen2ForCausalLM", 166000, ["wrong-tokenizer"]),
        ("llama-3-instruct", "MedusaForCausalLM", 151936, []),
        ("mistral-7b-instruct-v0.2", "LlamaForCausalLM", 32064, []),
        ("qwen2.5-instruct", "Qwen2ForCausalLM", 166000, []),
    ],
)
def test_another_familys_tokenizer(check, tmp_path, name, architecture, size, errors):
    engine = make_engine(tmp_path, model={"architecture": architecture, "vocab_size": size})
    report = check("--engine", engine, "--model", checkpoint(name))
    assert (report.errors, report.warnings) == (errors, []) and report.says(architecture) == bool(errors)


def test_stages_must_share_a_tokenizer(check, stock, tmp_path, mistral):
    copy = shutil.copytree(mistral, tmp_path / "copy")
    assert not check(*stock(tokenizers=(mistral, copy))).errors
    make_folder(copy, {"added_tokens.json": {"<new>": 32000}})
    report = check(*stock(tokenizers=(mistral, copy)))
    assert report.errors == ["tokenizers-differ"] and report.says(mistral, copy)


def test_other_findings_in_a_repository(check, stock, tmp_path, mistral, monkeypatch):
    assert check(*stock(max_beam_width=4)).errors == ["beam-width"]
    assert check(*stock(gpt_model_path="")).errors == ["not-an-engine"]
    guided = {"guided_decoding_backend": "xgrammar", "xgrammar_tokenizer_info_path": tmp_path / "moved.json"}
    assert check(*stock(**guided)).errors == ["file-missing"]
    monkeypatch.chdir(tmp_path)
    assert check(*stock(gpt_model_path="engine")).warnings == ["relative-path"]
    assert check("--model-repository", mistral).errors == ["not-a-repository"]
    option, repository = stock()
    write_model(repository, "other", 'name: "other"\ninput [ { name: "a"\n')
    report = check(option, repository)
    assert report.errors == ["config-unreadable"] and report.says("other/config.pbtxt:3")


def test_llmapi_needs_1_0(check, tmp_path, mistral):
    main(["init", str(mistral), "--backend", "llmapi", "-o", str(tmp_path)])
    assert not check("--model-repository", tmp_path, runtime="1.3.0").errors
    assert check("--model-repository", tmp_path, runtime="0.21.0").errors == ["release-too-old"]


def test_pbtxt_spellings(tmp_path):
    text = "\ufeffparameters [{ key: 'a', value < string_value: 'x#' \"\\303\\251\\\"é\" > }, {key: 'b' value {}}];\r\n"
    (tmp_path / "config.pbtxt").write_text(text, encoding="utf-8")
    config = pbtxt.read(tmp_path / "config.pbtxt")
    assert (config.parameter("a"), config.parameter("b")) == ('x#é"é', "")
