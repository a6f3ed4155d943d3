"""Real Triton with a stand-in for each of TensorRT-LLM's two backends."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.support import nvidia
from tests.support.data import ROOT, make_folder
from tests.support.server import Served, free_ports, tritok
from tritok.cli import main

TEXT = "one two three four five"
# Seeds that the stand-ins take as orders.
SLOW, BROKEN, SLOW_TO_SUBMIT, HANG, DROPPED, SILENT, STALLS = range(1001, 1008)


def double_environment(folder, release="1.2.1"):
    """An environment in which the double of `tensorrt_llm.LLM` is installed as that release."""
    site = nvidia.install(folder / "site", tensorrt_llm=release)["PYTHONPATH"]
    path = os.pathsep.join([str(ROOT / "tests/support/llm_double"), site])
    return os.environ | {"PYTHONPATH": path, "LLM_DOUBLE_LOG": str(folder / "calls.jsonl")}


def calls_in(log, event):
    lines = log.read_text().split("\n")[:-1]
    return [call for call in map(json.loads, lines) if call["event"] == event]


def refused(*arguments, **options):
    """What `serve` says when it does not start."""
    ports = (f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    done = tritok("serve", *arguments, *ports, **options)
    assert done.returncode == 1 and "Traceback" not in done.stderr and "Ready" not in done.stdout, done.stderr
    return done.stderr


class WithDouble(Served):
    """The llmapi backend. `arguments` is the YAML for --llm-args."""

    def __init__(self, folder, model, arguments, *options, release="1.2.1", openai=False):
        (folder / "llm.yaml").write_text(arguments)
        self._calls = folder / "calls.jsonl"
        environment = double_environment(folder, release)
        super().__init__(model, "--llm-args", folder / "llm.yaml", *options, openai=openai, env=environment)

    def calls(self, event="generate"):
        return calls_in(self._calls, event)

    def asked(self, **body):
        """What LLM was given for a request."""
        self.generate(**{"text_input": TEXT, **body})
        return self.calls()[-1]


def write_adapter(folder, *modules):
    """An adapter as PEFT saves it, for modules such as `self_attn.q_proj`."""
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    names = [f"base_model.model.model.layers.0.{module}.lora_{side}.weight" for module in modules for side in "AB"]
    weights = safetensors.numpy.save({name: np.ones((2, 2), np.float16) for name in names})
    return make_folder(folder, {"adapter_config.json": config, "adapter_model.safetensors": weights})


class Rig(Served):
    """Writes a repository for an engine, and serves it. Each gets its own Triton, since 2.51 may fail to unload."""

    def __init__(self, folder, model):
        self.model, self.repository, self.engine = model, folder / "models", folder / "engine"
        self.stack = contextlib.ExitStack()
        super().__init__("--model-repository", self.repository)

    def init(self, *options):
        assert main(["init", str(self.model), "-o", str(self.repository), *map(str, options)]) == 0
        shutil.rmtree(self.repository / "ensemble_unary", ignore_errors=True)

    def write_ours(self, version, *options, **build):
        nvidia.make_engine(self.engine, version, **build)
        self.init("--backend", "tensorrtllm", "--engine", self.engine, *options)
        nvidia.put_stand_in(self.repository, version)

    def write_stock(self, version, **parameters):
        """Only NVIDIA's tensorrt_llm/config.pbtxt names the engine."""
        nvidia.make_engine(self.engine, version)
        self.init("--backend", "transformers")
        nvidia.write_model(self.repository, "ensemble", nvidia.ensemble_config(version))
        (self.repository / "ensemble/1/model.py").unlink()
        unfilled = ("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path", "sink_token_length")
        parameters = {name: f"${{{name}}}" for name in unfilled} | parameters
        parameters |= {"gpt_model_path": self.engine, "gpt_model_type": "inflight_fused_batching", "max_beam_width": 2}
        nvidia.put_stand_in(self.repository, version, parameters)

    def start(self, *options):
        self.command += map(str, options)
        return self.stack.enter_context(self)

    def ours(self, version, *options, **build):
        self.write_ours(version, *options, **build)
        return self.start()

    def stock(self, version, **parameters):
        self.write_stock(version, **parameters)
        return self.start()

    def requests(self):
        """Those that the engine got."""
        return [json.loads(line) for line in (self.engine / "seen.jsonl").read_text().splitlines()]

    def seen(self):
        return self.requests()[-1]

    def call(self, **tensors):
        """Over gRPC, which carries FP16."""
        return list(self.infer_stream("ensemble", **{"text_input": [[TEXT]], "max_tokens": [[9]], **tensors}))


class ServeDouble:
    """The double of `trtllm-serve`, on a port that it keeps from one start to the next."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        [self._port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self, model, *options, release="1.3.0"):
        self.stop()
        command = [sys.executable, "-m", "tensorrt_llm.serve", str(model), f"--port={self._port}", *options]
        environment = double_environment(Path(tempfile.mkdtemp(dir=self._folder)), release)
        environment["LLM_DOUBLE_LOG"] = str(self._folder / "calls.jsonl")
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, cwd=self._folder)
        assert self._process.stdout.readline() == b"listening\n"

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process.stdout.close()

    def calls(self, event):
        return calls_in(self._folder / "calls.jsonl", event)

    def last_body(self):
        return self.calls("completion")[-1]["body"]
