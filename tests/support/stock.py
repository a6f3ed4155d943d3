"""Repositories in NVIDIA's style, small checkpoints for them, and a Triton that is started by hand."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import requests
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tests.support import nvidia
from tests.support.data import make_folder
from tests.support.server import free_ports, wait_for
from tritok.triton.launcher.setup import find_triton

_WORDS = "At the has low tide ebb Count: one two three four five Hi"
_PREPROCESSING_INPUTS = """
QUERY | STRING | 1 |
REQUEST_OUTPUT_LEN | INT32 | 1 |
DECODER_QUERY | STRING | 1 | O
BAD_WORDS_DICT STOP_WORDS_DICT EMBEDDING_BIAS_WORDS | STRING | -1 | O
EMBEDDING_BIAS_WEIGHTS | FP32 | -1 | O
END_ID PAD_ID | INT32 | 1 | O
PROMPT_TABLE_EXTRA_ID | UINT64 | 1 | O
"""
_PREPROCESSING_OUTPUTS = """
INPUT_ID DECODER_INPUT_ID REQUEST_OUTPUT_LEN | INT32 | -1 |
REQUEST_INPUT_LEN REQUEST_DECODER_INPUT_LEN OUT_END_ID OUT_PAD_ID | INT32 | 1 |
BAD_WORDS_IDS STOP_WORDS_IDS | INT32 | 2,-1 |
EMBEDDING_BIAS | FP32 | -1 |
OUT_PROMPT_TABLE_EXTRA_IDS | UINT64 | -1 |
PIXEL_VALUES | FP16 | -1,-1,-1,-1 |
"""
_TENSORS = {
    "preprocessing": (_PREPROCESSING_INPUTS, _PREPROCESSING_OUTPUTS),
    "postprocessing": ("TOKENS_BATCH | INT32 | -1,-1 |\nSEQUENCE_LENGTH | INT32 | -1 |", "OUTPUT | STRING | -1 |"),
}
STAGES = ("preprocessing", "tensorrt_llm", "postprocessing")


def _merges(words):
    """A vocabulary in which each of the words is one token."""
    merges = dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word)))
    return list(dict.fromkeys(left + right for left, right in merges)), list(merges)


def _bpe(alphabet, words, **options):
    pieces, merges = _merges(words)
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys([*alphabet, *pieces]))}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))


def make_chatml_model(path):
    """Like Qwen's: bytes, no BOS, and an EOS that is not the end of a turn."""
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), [f"Ġ{word}" for word in _WORDS.split()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    config = {"eos_token": "<|endoftext|>", "chat_template": template}
    return make_folder(path, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config})


def make_pieces_model(path):
    """Like Llama 2's: a BOS, and words that carry their space."""
    alphabet = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = _bpe(alphabet, [f"▁{word}" for word in _WORDS.split()], byte_fallback=True, unk_token="<unk>")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(alphabet[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}</s>{% endif %}"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template + "{% endfor %}"}
    return make_folder(path, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config})


def _write_python(repository, name, config):
    nvidia.write_model(repository, name, config)
    shutil.copy(Path(__file__).with_name("stock_model.py"), repository / name / "1/model.py")


def write_stage(repository, role, model, name=None, **parameters):
    inputs, outputs = (nvidia.tensors(table, "1.0") for table in _TENSORS[role])
    config = f'name: "{name or role}"\nbackend: "python"\nmax_batch_size: 8\n'
    config += nvidia._declare("input", inputs) + nvidia._declare("output", outputs)
    switch = {"preprocessing": "add_special_tokens", "postprocessing": "skip_special_tokens"}[role]
    config += nvidia.parameters_text({"tokenizer_dir": model, switch: f"${{{switch}}}"} | parameters)
    _write_python(repository, name or role, config + "instance_group [ { count: 1 kind: KIND_CPU } ]\n")


def write_engine(repository, folder, name="tensorrt_llm", version="1.2.1", decoupled=False, **parameters):
    parameters |= {"gpt_model_type": "inflight_fused_batching", "gpt_model_path": folder}
    config = nvidia.engine_config(version, parameters, decoupled=decoupled)
    _write_python(repository, name, config.replace('"tensorrt_llm"', f'"{name}"'))


def write_ensemble(repository, name="ensemble", steps=STAGES, version="1.2.1", without=()):
    """`without` names tensors whose every line is left out."""
    config = nvidia.ensemble_config(version).replace('name: "ensemble"', f'name: "{name}"')
    for usual, actual in zip(STAGES, steps, strict=True):
        config = config.replace(f'model_name: "{usual}"', f'model_name: "{actual}"')
    for tensor in without:
        config = re.sub(rf'.*"{tensor}".*\n', "", config)
    nvidia.write_model(repository, name, config)


def write_repository(repository, model, engine, **parameters):
    """`parameters` are those of preprocessing."""
    write_stage(repository, "preprocessing", model, **parameters)
    write_stage(repository, "postprocessing", model)
    write_engine(repository, engine)
    write_ensemble(repository)
    return repository


class PlainTriton:
    """`with PlainTriton(scratch, repository) as triton:`. It stays up although models fail to load."""

    def __init__(self, scratch, repository, *options):
        (scratch / "cwd").mkdir(parents=True)
        binary, (port,) = find_triton(scratch), free_ports(1)
        self.address, self.log_file = f"127.0.0.1:{port}", scratch / "triton.log"
        self._memory = f"plain_{os.getpid()}_{port}_"
        command = [
            *binary.command,
            f"--model-repository={repository}",
            *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
            *("--disable-auto-complete-config", "--exit-on-error=false"),
            f"--backend-config=python,shm-region-prefix-name={self._memory}",
            *options,
        ]
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=scratch / "cwd",
                env=os.environ | binary.environment | {"OPENBLAS_NUM_THREADS": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_for(lambda: self._listens() or self.process.poll() is not None, 400)
            assert self.process.poll() is None, self.log_file.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _listens(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.post("repository/index").ok
        return False

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for region in Path("/dev/shm").glob(f"{self._memory}*"):
            region.unlink(missing_ok=True)

    def post(self, path, **body):
        return requests.post(f"http://{self.address}/v2/{path}", json=body, timeout=120)
