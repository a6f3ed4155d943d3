"""--engine-param and --llm-args, and the table of what each release can do."""

import pytest

from tests.support.data import ROOT, edited, make_folder
from tests.support.nvidia import make_engine, parameters_of, read_config
from tritok.cli import main
from tritok.contract import abilities, backends
from tritok.repository.deployment import resolve
from tritok.settings import Settings


@pytest.fixture
def init(tmp_path, byte_model):
    def run(*options, status=0):
        assert main(["init", str(byte_model), "-o", str(tmp_path / "models"), *map(str, options)]) == status
        if status:
            return None
        return parameters_of(read_config(tmp_path / "models", "tensorrt_llm"))

    return run


@pytest.fixture
def engine(tmp_path):
    return f"--engine={make_engine(tmp_path / 'engine', '0.17.0', model={'vocab_size': 258})}"


def test_engine_parameters_reach_nvidias_config_as_it_reads_them(init, engine, capsys):
    given = ("kv_cache_free_gpu_mem_fraction=0.5", "enable_chunked_context = True", "a_newer_knob=x=y")
    written = init(engine, *(f"--engine-param={entry}" for entry in given))
    assert (written["kv_cache_free_gpu_mem_fraction"], written["enable_chunked_context"]) == ("0.5", "true")
    assert written["a_newer_knob"] == "x=y" and "does not know the --engine-param" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("kv_cache_free_gpu_memory_fraction=0.5", "Did you mean kv_cache_free_gpu_mem_fraction?"),
        ("enable-chunked-context=true", "Did you mean enable_chunked_context?"),
        ("kv_cache_free_gpu_mem_fraction=90", "between 0 and 1"),
        ("batch_scheduler_policy=fifo", "guaranteed_no_evict, max_utilization"),
        ("enable_kv_cache_reuse", "KEY=VALUE"),
        ("gpt_model_path=/elsewhere", "cannot set gpt_model_path"),
        ("lora_prefetch_dir=/adapters", "only from 0.19"),
    ],
)
def test_a_parameter_that_the_backend_would_pass_over_is_refused(init, engine, capsys, entry, words):
    init(engine, "--engine-param", entry, status=1)
    assert words in capsys.readouterr().err


def test_engine_parameters_are_only_for_engines(init, capsys):
    init("--backend=llmapi", "--engine-param=max_beam_width=1", status=1)
    assert "is for --backend tensorrtllm" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["max_seq_len: 99", '{"max_seq_len": 99}', "{max_seq_len: 99, dtype: auto}", "FILE"])
def test_llm_args_are_inline_or_in_a_file(init, tmp_path, text):
    (tmp_path / "llm.yaml").write_bytes(b"\xef\xbb\xbfmax_seq_len: 99\r\n")
    text = text.replace("FILE", str(tmp_path / "llm.yaml"))
    assert init("--backend=llmapi", "--llm-args", text)["max_sequence_tokens"] == "99"


@pytest.mark.parametrize(("text", "words"), [("missing.yaml", "missing.yaml"), ("max_seq_len=99", "names and values")])
def test_llm_args_that_are_neither(init, capsys, text, words):
    init("--backend=llmapi", "--llm-args", text, status=1)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("family", "backend"), [("llama", "llmapi"), ("paligemma", "transformers")])
def test_auto_passes_over_llm_for_a_family_that_it_lacks(tmp_path, byte_model, monkeypatch, family, backend):
    monkeypatch.setattr(backends, "tensorrt_llm_folder", lambda: tmp_path)
    model = make_folder(tmp_path / "model", edited(byte_model, "config.json", model_type=family), byte_model)
    assert resolve(Settings(model=str(model)), serving=False).backend == backend


def test_the_docs_have_the_table_that_the_code_reads():
    def cell(first):
        if first == abilities.NEVER:
            return "no"
        if first in (abilities.ALWAYS, abilities.OLDEST, abilities.FIRST_WITH_LLM_API):
            return "yes"
        return f"from {abilities.in_words(first)}"

    rows = [["Option", *abilities.COLUMNS], *([row.label, *map(cell, row.firsts)] for row in abilities.ROWS)]
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    assert "".join(lines) in (ROOT / "docs/tensorrt-llm.md").read_text(), "".join(lines)
