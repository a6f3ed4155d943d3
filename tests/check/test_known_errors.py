"""The table of known errors: which line gets which cause, and which gets none."""

import json
import re

import pytest

from tritok.check.known_errors import KNOWN_ERRORS, explain, explain_all, recognise
from tritok.check.log import explain_log

LOAD = "E0101 10:00:00.1 7 model_lifecycle.cc:1] failed to load 'tensorrt_llm' version 1: "
OPTIONAL_KEY = "[json.exception.out_of_range.403] key 'max_draft_len' not found"
UNREADABLE = "[TensorRT-LLM][ERROR] Assertion failed: Failed to deserialize cuda engine"
FULL = "[TensorRT-LLM][ERROR] 1: Error Code 1: Cuda Runtime (out of memory)"
UNFILLED = "Error parsing text-format inference.ModelConfig: 9:3: Expected integer or identifier, got: $"


def codes(log):
    return [finding.code for finding in explain_log(log).findings]


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("no-engine-config", "modelInstanceState: [json.exception.parse_error.101] parse error at line 1, column 1: "),
        ("no-engine-path", "Assertion failed: Both encoder and decoder model paths are empty"),
        ("engine-inputs-mismatch", "Input tensor 'host_tide' not found; expected shape: (1)"),
        ("wrong-gpu", "The engine plan file is generated on an incompatible device"),
        ("backend-missing", "unable to find 'tensorrtllm/model.py' for model 'tensorrt_llm'"),
        ("kv-cache-too-small", "maxTokensInPagedKvCache (64) must be large enough"),
        ("cross-cache-fraction", "Assertion failed: Must set crossKvCacheFraction for encoder-decoder model"),
        ("out-of-memory", "Executor creation failed due to insufficient GPU memory."),
        ("no-gpu", "ImportError: libcuda.so.1: cannot open shared object file"),
        ("too-few-gpus", "RuntimeError: Only 2 GPUs are available, but 8 are required."),
        ("no-kernel-for-gpu", "no kernel image is available for execution on the device"),
        ("gpu-unsupported", "Assertion failed: Unsupported architecture"),
        ("no-peer-access", "peer access is not supported between these two devices"),
        ("no-memory-pools", "cudaDeviceGetDefaultMemPool(&pool, device): operation not supported"),
        ("library-mismatch", "unable to load shared library: /opt/libtide.so: undefined symbol: _ZN4tide"),
        ("library-missing", "unable to load shared library: libtide.so.9: cannot open shared object file"),
        ("bindings-missing", "ModuleNotFoundError: No module named 'tensorrt_llm.bindings'"),
        ("package-version", "ImportError: cannot import name 'Tide' from 'transformers.utils'"),
        ("mpi-slots", "There are not enough slots available in the system"),
        ("mpi-spawn", "MPI_ERR_SPAWN: could not spawn processes"),
        ("mpi-as-root", "mpirun has detected an attempt to run as root."),
        ("rank-killed", "process rank 1 exited on signal 9 (Killed)."),
        ("shared-memory", "NCCL WARN Error while creating shared memory segment"),
        ("port-in-use", "OSError: [Errno 98] Address already in use"),
        ("llm-argument-unknown", "1 validation error for KvCacheConfig\ntide\n  Extra inputs are not permitted"),
        ("architecture-unknown", "ValueError: Unknown architecture for AutoModelForCausalLM: TideForCausalLM"),
        ("architecture-not-for-engines", "architecture TideForCausalLM is not supported in TRT-LLM yet"),
        ("model-type-unknown", "model type `tide` but Transformers does not recognize this architecture."),
        ("checkpoint-not-converted", "KeyError: 'architecture'"),
        ("quantization-unsupported", "NotImplementedError: Unsupported quantization_config: {}"),
        ("checkpoint-not-found", "HFValidationError: Repo id must be in the form 'repo_name'"),
        ("checkpoint-gated", "OSError: You are trying to access a gated repo."),
        ("block-reuse-unsupported", "AssertionError: mamba hybrid cache requires block reuse to be disabled"),
        ("attention-backend", "AssertionError: Only FlashInfer backend supports custom attention mask currently."),
        ("moe-backend", "NotImplementedError: TRTLLMGenFusedMoE does not support SM120 and above."),
        ("lora-unsupported", "AssertionError: layer_idx is required for lora"),
        ("no-cache-transceiver", "AssertionError: kv_cache_transceiver is disabled"),
        ("no-harmony-vocabulary", "HarmonyError: error downloading or loading vocab file"),
        ("sequence-too-long", "(900) exceeds the KV cache manager's maximum supported length (512)."),
        ("sequence-too-long", "ValueError: `default_max_tokens` (-7) must be greater than 0"),
        ("beam-width", "Request with beam width 2 differs from the max beam width 4"),
        ("beam-width", "Request beam width 1 is not equal to max_beam_width 4."),
        ("beams-with-logprobs", "Beam search is not supported for multiple prompts and logprobs"),
        ("lora-not-cached", "LoRA task 5 not found in cache."),
        ("lora-cache-full", "Error storing task=5 in PEFT cache -- Cache is full."),
        ("no-guided-decoder", "but GuidedDecoder is not setup."),
        ("id-outside-model", "EndId (99) is not within acceptable range [-1, 64)."),
        ("unfilled-variable", UNFILLED),
        ("unfilled-variable", "unable to find backend library for backend '${triton_backend}'"),
        ("modality-unknown", "Unknown modality: image"),
        ("input-unknown", "unexpected inference input 'tide' for model 'e'"),
        ("input-missing", "expected 4 inputs but got 1 inputs for model 'e'"),
        ("output-not-written", "output 'x' for ensemble 'e' is not written"),
        ("output-not-set", "at least one output is not set while no more ensemble steps can be made"),
    ],
)
def test_a_line_gets_its_cause_and_no_other(code, line):
    wrapped = "\n".join(line[start : start + 17] for start in range(0, len(line), 17))
    assert codes(LOAD + line) == codes(json.dumps({"error": line})) == codes(wrapped) == [code]
    assert recognise(line).code == code


@pytest.mark.parametrize(
    "line",
    [
        f"[TensorRT-LLM][WARNING] {OPTIONAL_KEY}",
        f"[TensorRT-LLM][DEBUG] {OPTIONAL_KEY}",
        f"triton-1  | [TensorRT-LLM][WARNING][1]\n{OPTIONAL_KEY}",
        "[TensorRT-LLM][WARNING] Cannot find parameter with name: guided_decoding_backend",
        "[TensorRT-LLM][WARNING] Prompt length + number of draft tokens (8 + 4) exceeds maximum input length (9).",
        "[01/01/2026-10:00:00] [TRT-LLM] [RANK 0] [W] Skipping a tactic: RuntimeError: CUDA out of memory.",
        "tide.py:1: UserWarning: No plugin: ImportError: /opt/libtide.so: undefined symbol: _ZN4tide",
        "host:1:1 [0] NCCL INFO NET/Plugin : dlerror=libnccl-net.so: cannot open shared object file",
    ],
)
def test_what_a_sound_server_logs_is_no_error(line):
    explanation = explain_log(line)
    assert (explanation.findings, explanation.unknown, explain(line)) == ([], [], "")


@pytest.mark.parametrize("between", ["\n", "\r\r\n", "\\n", " "])
def test_a_warning_does_not_hide_the_error_after_it(between):
    error = LOAD + OPTIONAL_KEY.replace("max_draft_len", "num_layers")
    [finding] = explain_log(f"[TensorRT-LLM][WARNING] {OPTIONAL_KEY}{between}{error}").findings
    assert "more" not in finding.found and "num_layers" in finding.received
    assert "versions differ, or it is a kind of model that the backend cannot run" in finding.found


def test_a_warning_that_is_the_only_sign_of_an_error():
    assert codes("UserWarning: CUDA initialization: The NVIDIA driver on your system is too old") == ["driver-too-old"]
    too_new = "UserWarning:\nNVIDIA Tide is not compatible with the current PyTorch installation."
    assert codes(too_new) == ["no-kernel-for-gpu"]
    assert codes("[TensorRT-LLM][WARNING] Missing kv_cache_type field") == ["engine-older"]


@pytest.mark.parametrize(
    ("code", "cause", "consequence"),
    [
        ("out-of-memory", FULL, UNREADABLE),
        ("wrong-gpu", "The engine plan file is generated on an incompatible device", UNREADABLE),
        ("unfilled-variable", UNFILLED, "ensemble e contains models that are not available: tensorrt_llm"),
        ("mpi-slots", "There are not enough slots available in the system", "MPI.Exception: MPI_ERR_SPAWN"),
    ],
)
def test_a_consequence_gets_no_cause_of_its_own(code, cause, consequence):
    explanation = explain_log(f"{cause}\n{consequence}")
    assert ([finding.code for finding in explanation.findings], explanation.unknown) == ([code], [])
    assert explain_all([cause, consequence]) == [explain(cause)]
    assert codes(consequence) not in ([], [code])


@pytest.mark.parametrize(
    "line",
    [
        "[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaHostAlloc(ptr, n, cudaHostAllocDefault): out of memory",
        f"{LOAD}modelInstanceState: [json.exception.parse_error.101] parse error at line 1, column 17",
        "failed to load 'tide' version 1: Invalid argument: unable to find 'tide/model.py'",
        "mpi4py.MPI.Exception: MPI_ERR_UNKNOWN: unknown error",
        "AssertionError",
        '{"object":"error","message":"the tide is out"}',
    ],
)
def test_an_error_that_only_resembles_a_known_one_is_listed_as_unknown(line):
    explanation = explain_log(line)
    assert not explanation.findings and len(explanation.unknown) == 1


def test_the_table_is_consistent():
    names = [known.code for known in KNOWN_ERRORS]
    assert len(set(names)) == len(names)
    assert {code for known in KNOWN_ERRORS for code in known.follows} <= set(names)


def test_every_repetition_is_bounded():
    """Spaces are optional, so even a word's letters can run on through a whole hostile log."""
    for known in KNOWN_ERRORS:
        operators = re.sub(r"\\.|\[[^\]]*\]", "", known.pattern)
        assert not re.search(r"[*+]|,\}", operators), known.code


def test_a_clients_long_text_in_an_error_is_not_searched():
    assert explain(f"{FULL} {'tide ' * 10_000}") and not explain(f"{'tide ' * 10_000} {FULL}")
