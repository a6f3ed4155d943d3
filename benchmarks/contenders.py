"""Starts tritok and Dynamo on stand-in engines, and says which of their processes count."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import requests

from benchmarks.costly import CHAT
from benchmarks.paced.pace import STEP_SECONDS
from tests.support.server import Served, free_ports, tritok, wait_for

ENGINE = "tensorrt_llm"
_PACED = Path(__file__).with_name("paced")
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Contender:
    port: int
    # By the name that a profile gives each.
    processes: dict[str, list[psutil.Process]]
    path: str = CHAT
    more_fields: dict = field(default_factory=dict)

    def without(self, name):
        return replace(self, processes={key: value for key, value in self.processes.items() if key != name})

    def body(self, messages, tokens):
        body = {"messages": messages, "max_tokens": tokens, "stream": True, **self.more_fields}
        if self.path == CHAT:
            return body | {"model": "model"}
        return body | {"messages": json.dumps(messages)}

    def cpu_seconds(self):
        clocks = Counter()
        for name, processes in self.processes.items():
            clocks[name] = sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)
        return clocks

    def megabytes(self):
        """With shared pages divided among their users."""
        return sum(process.memory_full_info().pss for group in self.processes.values() for process in group) / 1e6


def _name_of(process):
    command = process.cmdline()
    if "stub" in command[0]:
        return Path(command[1]).parent.parent.name
    if "gateway" in command:
        return "gateway"
    if command[0].endswith("tritonserver"):
        return "Triton"
    return "launcher"


@contextlib.contextmanager
def tritok_on(checkpoint, repository, stand_in):
    """Through the gateway, and through `/generate_stream`. Without the stand-in, the engine is `echo`."""
    tritok("init", checkpoint, "-o", repository, "--backend", "echo", "--echo-step-ms", 1000 * STEP_SECONDS, check=True)
    if stand_in:
        for name in ("pace.py", "triton_engine.py"):
            shutil.copy(_PACED / name, repository / ENGINE / "1")
        with (repository / ENGINE / "config.pbtxt").open("a") as config:
            config.write('default_model_filename: "triton_engine.py"\n')
    with Served("--model-repository", repository, openai=True) as server:
        processes = {}
        for process in (psutil.Process(server.process.pid), *server.processes()):
            processes.setdefault(_name_of(process), []).append(process)
        # `echo` replays the prompt, which has turn ends in it.
        gateway = Contender(server.openai_port, processes, more_fields={} if stand_in else {"ignore_eos": True})
        direct = replace(gateway.without("gateway"), port=server.http_port, path="/v2/models/ensemble/generate_stream")
        yield gateway, direct


@contextlib.contextmanager
def dynamo_on(checkpoint, python, scratch):
    """With fastokens, its fastest tokenizer, and neither etcd nor NATS."""
    http_port, *ports = free_ports(4)
    environment = os.environ | {"HOME": str(scratch), "DYN_FILE_KV": str(scratch / "discovery"), "DYN_LOG": "warn"}
    environment |= {"DYN_TOKENIZER": "fastokens", "DYN_TOKENIZER_FALLBACK": "false", "DYN_SYSTEM_PORT": "-1"}
    for part in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"):
        environment[f"DYN_{part}_HOST"] = _LOOPBACK
    front_end = [python, "-m", "dynamo.frontend", f"--http-host={_LOOPBACK}", f"--http-port={http_port}"]
    front_end += ["--discovery-backend=file", "--request-plane=tcp", "--event-plane=zmq"]
    commands = {
        "front end": (front_end, {"DYN_TCP_RPC_PORT": str(ports[0]), "DYN_TCP_RESPONSE_STREAM_PORT": str(ports[1])}),
        ENGINE: ([python, _PACED / "dynamo_worker.py", checkpoint], {"DYN_TCP_RPC_PORT": str(ports[2])}),
    }
    log = scratch / "dynamo.log"
    with contextlib.ExitStack() as stack, log.open("wb") as output:
        processes = {}
        for name, (command, own) in commands.items():
            process = psutil.Popen(command, env=environment | own, stdout=output, stderr=subprocess.STDOUT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes[name] = [process]
        try:
            wait_for(lambda: _lists_a_model(http_port), 120)
        except AssertionError:
            raise SystemExit(f"Dynamo did not start:\n{log.read_text()[-2000:]}") from None
        yield Contender(http_port, processes)


def _lists_a_model(port):
    with contextlib.suppress(requests.ConnectionError):
        return bool(requests.get(f"http://{_LOOPBACK}:{port}/v1/models", timeout=5).json()["data"])
    return False
