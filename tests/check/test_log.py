"""`check --log`, on errors as their programs word them."""

import json
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tritok.check.known_errors import KNOWN_ERRORS, explain
from tritok.check.log import explain_log
from tritok.cli import main

TOKEN_TEXT = "ValueError: invalid literal for int() with base 10: '<|im_end|>'"
RANKS = "[TensorRT-LLM][ERROR] Assertion failed: input_ids: expected 2 dims, provided 1 dims (tllmRuntime.cpp:138)"
SOUND = """\
W0101 10:00:00.1 7 pinned_memory_manager.cc:273] "Unable to allocate pinned system memory, pinned memory pool will \
not be available: CUDA driver version is insufficient for CUDA runtime version"
E0101 10:00:00.2 7 ensemble_scheduler.cc:1468] "unable to create stream for a: CUDA driver version is insufficient"
[TensorRT-LLM][WARNING] Cannot find parameter with name: batch_scheduler_policy
[TensorRT-LLM][WARNING] 'max_num_images' parameter is not set correctly (value is ${max_num_images}).
| preprocessing  | 1       | READY  |
"""


@pytest.fixture
def explained(check, tmp_path):
    def run(content):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return check("--log", tmp_path / "log")

    return run


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("token-text-as-id", TOKEN_TEXT),
        ("token-text-as-id", "ValueError: invalid literal for int() with base 10: np.str_('</s>')"),
        ("text-as-number", "ValueError: invalid literal for int() with base 10: 'four'"),
        ("unfilled-variable", "ValueError: invalid literal for int() with base 10: '${max_beam_width}'"),
        ("unfilled-variable", "Error parsing text-format inference.ModelConfig: 29:17: Expected integer, got: $"),
        ("unfilled-variable", "HFValidationError: Repo id must use alphanumeric chars or '-': '${tokenizer_dir}'."),
        ("config-invalid", 'Error parsing text-format inference.ModelConfig: 3:15: Message type has no field "a".'),
        ("engine-rank-mismatch", RANKS),
        ("tensorrt-mismatch", "Serialization assertion failed.Version tag does not match. Note: Current Version: 228"),
        ("plugin-mismatch", "Assertion failed: d == a + length (gptAttentionCommon.cpp:326)"),
        ("version-mismatch", "[json.exception.out_of_range.403] key 'use_context_fmha_for_generation' not found"),
        ("no-end-token", "ValueError: Input None is not valid. Should be a string, a list/tuple of strings"),
        ("tokenizer-code-outdated", "TypeError: ChatGLMTokenizer._pad() got an unexpected keyword argument 'padding'"),
        ("tokenizer-code-outdated", "AttributeError: 'BaichuanTokenizer' object has no attribute 'sp_model'"),
        ("tokenizer-needs-code", "Tokenizer class ChatGLMTokenizer does not exist or is not currently imported."),
        ("pad-token-read-only", "AttributeError: can't set attribute 'pad_token'"),
        ("id-outside-vocabulary", "OverflowError: out of range integral type conversion attempted"),
        ("no-chat-template", "Cannot use chat template functions because tokenizer.chat_template is not set"),
        ("roles-refused", "TemplateError: Conversation roles must alternate user/assistant/user/assistant/..."),
        ("message-shape", 'TypeError: can only concatenate str (not "list") to str'),
        ("media-count", "Multimodal token count mismatch: found 781 image tokens in input_ids but received 3072"),
        ("media-count", "ValueError: Image features and image tokens do not match: tokens: 40, features 64"),
        ("prompt-too-long", "Prompt length (9000) exceeds maximum input length (8192)."),
        ("batch-refused", "Expected batch dimension to be 1 for each request for input_ids"),
        ("decoupled-join", "step of model 'postprocessing' receives inputs originated from different decoupled models"),
        ("tensor-type", "inference input 'end_id' data-type is 'INT32', but model 'tensorrt_llm' expects 'UINT32'"),
    ],
)
def test_a_known_error_as_it_is_and_in_a_reply(explained, code, line):
    assert explained(f"{SOUND}{line}\n").errors == explained(json.dumps({"error": line})).errors == [code]
    assert explain(line) in " ".join(explained(line).findings[0][key] for key in ("found", "fix"))


def wrapped_in_a_table(text):
    rows = [text[start : start + 21] for start in range(0, len(text), 21)]
    return "\n".join(f"| {'pre' * (not n):3} | {'1' * (not n):1} | {row:21} |" for n, row in enumerate(rows))


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: b"\xe6\xbd \xff\n" + text.encode() + b"\xf0\x9f",
        lambda text: json.dumps(json.dumps(text)).replace("<", "\\u003c").replace("'", "\\'"),
        lambda text: text.replace("expected", "\x1b[31mexpected\x1b[0m").replace(" int", "\n  int"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        wrapped_in_a_table,
    ],
)
def test_however_it_was_pasted(explained, form):
    checked = explained(form(f"{TOKEN_TEXT} {RANKS}"))
    assert checked.errors == ["token-text-as-id", "engine-rank-mismatch"]
    assert "'<|im_end|>'" in checked.findings[0]["received"]


def test_a_repeated_error_is_one_finding(explained):
    [finding] = explained(SOUND + f"{RANKS}\n" * 3).findings
    assert finding["found"].startswith("Line 6, and 2 more: ") and finding["received"] == RANKS


def test_a_sound_log_and_an_unknown_error(explained, tmp_path, capsys):
    checked = explained(SOUND)
    assert (checked.findings, checked.data["not_examined"]) == ([], [])
    checked = explained(f"{SOUND}RuntimeError: the tide is out")
    assert not checked.findings and "Line 6 is no known error: RuntimeError" in checked.data["not_examined"][0]
    assert main(["check", "--log", str(tmp_path / "log")]) == 0 and "Passed" not in capsys.readouterr().out


def test_no_advice_reads_as_an_error():
    """`serve` prints advice into its own log."""
    assert [known.code for known in KNOWN_ERRORS if explain(f"{known.cause} {known.needed} {known.fix}")] == []


def test_no_log(check, explained, tmp_path):
    assert "empty" in explained(" \n").text("cannot-check")
    assert "No such file" in check("--log", tmp_path / "absent").text("cannot-check")


def test_standard_input_on_a_bare_python():
    command = [sys.executable, "-I", "-S", ROOT / "scripts/check_versions.py", "--log", "-"]
    done = subprocess.run(command, input=f"{TOKEN_TEXT}\n{RANKS}", capture_output=True, text=True)
    assert done.returncode == 1 and all(words in done.stdout for words in ("--into", "build_engine", "2 problems"))


def test_a_long_run_of_backslashes_is_read():
    """In quadratic time, this would outlast the tests' time limit."""
    assert explain_log("\\" * 2_000_000).findings == []
