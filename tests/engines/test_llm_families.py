"""What each release of `LLM` loads, adapts and samples, and that the user learns it before a download."""

import json
import os
import socket

import pytest
from PIL import Image

from tests.media.generic_families import gemma3
from tests.media.samples import asking
from tests.support.data import edited, make_folder, prepare
from tests.support.server import Served
from tests.support.tensorrt_llm import TEXT, WithDouble, calls_in, double_environment, refused, write_adapter
from tritok import RequestError
from tritok.checkpoint import files
from tritok.checkpoint.model import Checkpoint
from tritok.cli import main
from tritok.contract.llm_args import llm_abilities
from tritok.engines.llmapi.arguments import llm_arguments
from tritok.engines.llmapi.request import needs_text
from tritok.errors import TritokError
from tritok.repository.deployment import resolve
from tritok.settings import Settings

ATTENTION, MLP = "self_attn.q_proj", "mlp.up_proj"
MTP = "speculative_config: {decoding_type: MTP}"


@pytest.fixture
def family(tmp_path, byte_model):
    def make(name, **config):
        return make_folder(tmp_path / name, edited(byte_model, "config.json", model_type=name, **config), byte_model)

    return make


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes the double seem installed in this process."""

    def install(release):
        for path in double_environment(tmp_path, release)["PYTHONPATH"].split(os.pathsep):
            monkeypatch.syspath_prepend(path)

    return install


@pytest.fixture
def hub(monkeypatch, family):
    """Serves `org/FAMILY`, and lists the files that were asked for."""
    asked, folders = [], {}

    def download(model, patterns, progress):
        asked.extend(patterns)
        return folders.get(model) or folders.setdefault(model, family(model.partition("/")[2]))

    monkeypatch.setattr(files, "_download", download)
    return asked


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "deepseek_v4", "kimi_k25", "glm_moe_dsa"])
def test_serve_names_the_release_and_the_image_before_it_downloads_weights(installed, hub, name):
    installed("1.2.1")
    with pytest.raises(TritokError, match=r"needs 1\.3 or later.*tensorrt-llm/release:1\.3\.0.*gpu-1\.3"):
        resolve(Settings(model=f"org/{name}", backend="llmapi"), serving=True)
    assert hub and "*.safetensors" not in hub


@pytest.mark.parametrize(
    ("name", "release", "backend"),
    [
        ("gemma2", "1.2.1", "transformers"),
        ("cohere2", "1.2.1", "transformers"),
        ("cohere2", "1.3.0", "llmapi"),
        ("next_years", "1.2.1", "llmapi"),
        ("gemma2", "1.9.0", "llmapi"),
    ],
)
def test_auto_falls_back_in_one_line_and_tries_what_is_newer(installed, family, caplog, name, release, backend):
    installed(release)
    assert resolve(Settings(model=str(family(name))), serving=False).backend == backend
    assert [name in line for line in caplog.messages] == [True] * (backend == "transformers")


def test_auto_refuses_what_neither_backend_loads(installed, family):
    installed("1.2.1")
    with pytest.raises(TritokError, match="cannot load chatglm"):
        resolve(Settings(model=str(family("chatglm"))), serving=True)


def test_the_installed_package_wins_over_the_table(tmp_path, family, monkeypatch):
    sources = {"__init__.py": "__version__ = '1.2.1'"}
    package = make_folder(tmp_path / "site/tensorrt_llm", sources)
    make_folder(package / "_torch/models", {"modeling_gemma2.py": '@register_auto_model("Gemma2ForCausalLM")'})
    monkeypatch.syspath_prepend(package.parent)
    model = family("gemma2", architectures=["Gemma2ForCausalLM"])
    assert resolve(Settings(model=str(model)), serving=True).backend == "llmapi"


def test_check_and_init_name_the_release(tmp_path, family, capsys):
    model = str(family("qwen3_5"))
    assert main(["check", "--model", model, "--image", "26.07"]) == 1
    assert "release:1.3.0" in capsys.readouterr().out
    assert main(["check", "--model", model]) == 0
    assert "needs 1.3" in capsys.readouterr().out
    assert main(["check", "--model", model, "--image", "nvcr.io/nvidia/tensorrt-llm/release:1.3.0"]) == 0
    assert "needs 1.3" not in capsys.readouterr().out
    assert main(["init", model, "--backend=llmapi", "--image=26.07", f"-o{tmp_path}/models"]) == 0
    assert capsys.readouterr().err.count("release:1.3.0") == 1


@pytest.mark.parametrize(
    ("name", "release", "module", "works"),
    [
        ("qwen2", "1.1.0", ATTENTION, False),
        ("qwen2", "1.3.0", ATTENTION, False),
        ("qwen3", "1.2.1", ATTENTION, False),
        ("qwen3", "1.3.0", MLP, True),
        ("mistral", "1.2.1", ATTENTION, True),
        ("mistral", "1.3.0", MLP, False),
        ("llama", "1.0.0", MLP, True),
    ],
)
def test_an_adapter_is_refused_unless_the_release_applies_it(tmp_path, installed, family, name, release, module, works):
    installed(release)
    lora = (f"a={write_adapter(tmp_path / 'adapter', module)}",)
    settings = Settings(model=str(family(name)), backend="llmapi", lora=lora)
    if works:
        assert resolve(settings, serving=True).lora == lora
    else:
        with pytest.raises(TritokError, match=f"not known to apply .* to {name}.*merge_and_unload"):
            resolve(settings, serving=True)


def test_an_adapter_for_qwen_reaches_llm_on_1_2_only_if_the_operator_insists(tmp_path, family):
    arguments = (family("qwen3"), f"--lora=a={write_adapter(tmp_path / 'adapter', ATTENTION)}")
    environment = double_environment(tmp_path)
    assert "not known to apply" in refused(*arguments, env=environment)
    assert not (tmp_path / "calls.jsonl").exists()
    with Served(*arguments, "--skip-version-check", env=environment) as server:
        assert "layer_idx is required for lora" in server.log


def arguments_for(model, release="1.2.1", **settings):
    settings = Settings(model=str(model), backend="llmapi", runtime_version=release, **settings)
    return llm_arguments(settings, Checkpoint.load(settings))


@pytest.mark.parametrize(
    ("window", "text", "batch"),
    [(4096, "", 256), (65536, "", 128), (262144, "", 64), (262144, "max_batch_size: 512", 512)],
)
def test_the_cpp_sampler_is_sized_for_the_window(family, window, text, batch):
    model = family("llama", max_position_embeddings=window)
    assert arguments_for(model, llm_args=text)["max_batch_size"] == batch
    assert "max_batch_size" not in arguments_for(model, "1.3.0")


def test_beams_with_log_probs_need_a_batch_of_one(byte_model):
    def ask(text):
        settings = {"backend": "llmapi", "runtime_version": "1.2.1", "llm_args": text}
        return prepare(byte_model, settings, text_input="a", beam_width=2, return_log_probs=True)

    with pytest.raises(RequestError, match="return_log_probs cannot be used with beam_width"):
        ask("max_beam_width: 2")
    assert ask("{max_beam_width: 2, max_batch_size: 1}").options["return_log_probs"]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_next", "nemotron_h"])
def test_a_family_gets_its_arguments_beneath_the_users(family, name):
    arguments = arguments_for(family(name), llm_args="kv_cache_config: {free_gpu_memory_fraction: 0.5}")
    assert arguments["kv_cache_config"] == {"enable_block_reuse": False, "free_gpu_memory_fraction": 0.5}
    assert arguments.get("attn_backend") == {"gemma3": "FLASHINFER"}.get(name)


def test_overriding_what_a_family_needs_is_a_warning(family, caplog):
    resolve(Settings(model=str(family("gemma3")), backend="llmapi", llm_args="enable_chunked_prefill: true"), False)
    assert '{"enable_chunked_prefill": false}' in caplog.text


def test_gemma_3_loads_and_a_prompt_with_an_image_has_one_bos(tmp_path):
    model = gemma3(make_folder(tmp_path / "gemma3")).folder
    bos = Checkpoint.load(Settings(model=str(model))).tokenizer.token_id("<bos>")
    with WithDouble(tmp_path, model, "max_seq_len: 256") as server:
        for messages in (asking("Hi"), asking("Colour?", Image.new("RGB", (28, 28)))):
            server.generate(messages=messages, max_tokens=1)
            first, second, *_ = server.calls()[-1]["prompt"]
            assert first == bos != second


@pytest.mark.parametrize(("release", "as_text"), [("1.2.1", True), ("1.3.0", False)])
def test_mrope_models_get_ids_from_1_3(family, release, as_text):
    folder = files.Folder(family("qwen3_5", rope_parameters={"mrope_section": [1]}))
    assert needs_text(folder, llm_abilities(Settings(runtime_version=release))) == as_text


def test_cache_salt_works_from_1_1(byte_model):
    settings = {"backend": "llmapi", "runtime_version": "1.1.0"}
    assert prepare(byte_model, settings, text_input="a", cache_salt="b").options["cache_salt"] == "b"


def test_enable_penalty_lets_penalties_through(byte_model):
    text = "speculative_config: {decoding_type: Eagle3, enable_penalty: true}"
    settings = {"backend": "llmapi", "runtime_version": "1.4.0", "llm_args": text}
    assert prepare(byte_model, settings, text_input="a", presence_penalty=1).options["presence_penalty"] == 1


@pytest.fixture(scope="module")
def on_1_3(tmp_path_factory, byte_model):
    """A hybrid model with a penalty of its own, under speculation, with a small cache."""
    folder = tmp_path_factory.mktemp("1.3")
    own = {"config.json": {"model_type": "qwen3_next"}, "generation_config.json": {"repetition_penalty": 1.05}}
    arguments = f"{MTP}\nmax_seq_len: 64\nkv_cache_config: {{max_tokens: 32}}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PMIX_INSTALL_PREFIX", "/opt/mpi")
        patch.setenv("PMIX_RANK", "0")
        with WithDouble(folder, make_folder(folder / "model", own, byte_model), arguments, release="1.3.0") as served:
            yield served


def test_a_checkpoints_penalty_does_not_fail_every_request_under_speculation(on_1_3):
    assert on_1_3.generate(text_input="xyz", temperature=0.5, seed=1)["text_output"] == "yz"


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 2},
        {"bad_words": ["a"]},
        {"logit_bias": {"5": 1}},
        {"return_log_probs": True},
        {"presence_penalty": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_one_model_speculation_lacks_is_a_400(on_1_3, fields):
    message = on_1_3.refusal(text_input=TEXT, **fields)
    assert next(iter(fields)) in message and "speculative_config" in message


def test_the_second_cache_manager_lowers_the_window(on_1_3):
    assert "lowered the window to 32" in on_1_3.log and "holds only 32" in on_1_3.refusal(text_input="a" * 40)


def test_the_workers_get_a_short_host_name_and_report_no_usage(on_1_3):
    environment = on_1_3.calls("worker")[0]["environment"]
    assert socket.gethostname().startswith(environment["PMIX_HOSTNAME"]) and len(environment["PMIX_HOSTNAME"]) < 32
    assert environment["PMIX_INSTALL_PREFIX"] == "/opt/mpi" and "PMIX_RANK" not in environment
    assert environment["TRTLLM_NO_USAGE_STATS"] == "1"


def test_1_4_scores_a_prompt_and_the_operator_can_turn_usage_reports_on(tmp_path, byte_model, monkeypatch):
    monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", "0")
    with WithDouble(tmp_path, byte_model, "{}", release="1.4.0") as server:
        body = {"logprobs": True, "top_logprobs": 2, "exclude_input_in_output": False, "max_tokens": 1}
        scores = json.loads(server.generate(text_input="abc", **body)["logprobs"])
    assert [score["logprob"] for score in scores] == [None, -0.5, -0.5, -0.25]
    assert len(scores[1]["top_logprobs"]) == 2
    assert calls_in(tmp_path / "calls.jsonl", "worker")[0]["environment"]["TRTLLM_NO_USAGE_STATS"] == "0"
