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
    # The processes that were started. Their descendants count too, each under the name of its role.
    roots: dict[psutil.Process, str]
    path: str = CHAT
    more_fields: dict = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def without(self, name):
        return replace(self, left_out=(*self.left_out, name))

    def processes(self):
        """Each with its role. Workers come and go, so this looks anew."""
        found = dict(self.roots)
        for root in self.roots:
            found |= {child: _name_of(child) for child in root.children(recursive=True)}
        return {process: name for process, name in found.items() if name not in self.left_out}

    def body(self, messages, tokens):
        body = {"messages": messages, "max_tokens": tokens, "stream": True, **self.more_fields}
        if self.path == CHAT:
            return body | {"model": "model"}
        return body | {"messages": json.dumps(messages)}

    def cpu_seconds(self):
        clocks = Counter()
        for process, name in self.processes().items():
            clocks[name] += time.clock_gettime(~process.pid << 3 | 2)
        return clocks

    @contextlib.contextmanager
    def counting_cpu(self):
        """Yields a counter, which afterwards has the seconds spent inside, by role."""
        before, spent = self.cpu_seconds(), Counter()
        yield spent
        spent.update(self.cpu_seconds() - before)

    def megabytes(self):
        """With shared pages divided among their users."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 1e6


def _name_of(process):
    command = process.cmdline()
    if "stub" in command[0]:
        return Path(command[1]).parent.parent.name
    if "gateway" in command:
        return "gateway"
    if command[0].endswith("tritonserver"):
        return "Triton"
    return "workers"


@contextlib.contextmanager
def tritok_on(checkpoint, repository, stand_in, step_seconds=STEP_SECONDS):
    """Through the gateway, and through `/generate_stream`. Without the stand-in, the engine is `echo`."""
    tritok("init", checkpoint, "-o", repository, "--backend", "echo", "--echo-step-ms", 1000 * step_seconds, check=True)
    if stand_in:
        for name in ("pace.py", "triton_engine.py"):
            shutil.copy(_PACED / name, repository / ENGINE / "1")
        with (repository / ENGINE / "config.pbtxt").open("a") as config:
            config.write('default_model_filename: "triton_engine.py"\n')
    with Served("--model-repository", repository, openai=True) as server:
        roots = {psutil.Process(server.process.pid): "launcher"}
        # `echo` replays the prompt, which has turn ends in it.
        gateway = Contender(server.openai_port, roots, more_fields={} if stand_in else {"ignore_eos": True})
        direct = replace(gateway.without("gateway"), port=server.http_port, path="/v2/models/ensemble/generate_stream")
        yield gateway, direct


@contextlib.contextmanager
def dynamo_on(checkpoint, python, scratch, echo_step_seconds=""):
    """With fastokens, its fastest tokenizer, and neither etcd nor NATS. Given a pace, its engine works as `echo`."""
    worker = [python, _PACED / "dynamo_worker.py", checkpoint, str(echo_step_seconds)]
    http_port, *ports = free_ports(4)
    environment = os.environ | {"HOME": str(scratch), "DYN_FILE_KV": str(scratch / "discovery"), "DYN_LOG": "warn"}
    environment |= {"DYN_TOKENIZER": "fastokens", "DYN_TOKENIZER_FALLBACK": "false", "DYN_SYSTEM_PORT": "-1"}
    for part in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM"):
        environment[f"DYN_{part}_HOST"] = _LOOPBACK
    front_end = [python, "-m", "dynamo.frontend", f"--http-host={_LOOPBACK}", f"--http-port={http_port}"]
    front_end += ["--discovery-backend=file", "--request-plane=tcp", "--event-plane=zmq"]
    commands = {
        "front end": (front_end, {"DYN_TCP_RPC_PORT": str(ports[0]), "DYN_TCP_RESPONSE_STREAM_PORT": str(ports[1])}),
        ENGINE: (worker, {"DYN_TCP_RPC_PORT": str(ports[2])}),
    }
    log = scratch / "dynamo.log"
    with contextlib.ExitStack() as stack, log.open("wb") as output:
        roots = {}
        for name, (command, own) in commands.items():
            process = psutil.Popen(command, env=environment | own, stdout=output, stderr=subprocess.STDOUT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            roots[process] = name
        try:
            wait_for(lambda: _lists_a_model(http_port), 120)
        except AssertionError:
            raise SystemExit(f"Dynamo did not start:\n{log.read_text()[-2000:]}") from None
        yield Contender(http_port, roots)


def _lists_a_model(port):
    with contextlib.suppress(requests.ConnectionError):
        return bool(requests.get(f"http://{_LOOPBACK}:{port}/v1/models", timeout=5).json()["data"])
    return False
