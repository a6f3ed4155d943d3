"""Runs `tritok serve`, and so a real Triton, on free loopback ports."""

import contextlib
import itertools
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import requests
import tritonclient.grpc

from tests.support.data import ROOT

TRITOK = (sys.executable, "-m", "tritok")


def tritok(*arguments, **options):
    return subprocess.run([*TRITOK, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def run_script(name, *arguments, **options):
    command = [sys.executable, ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def _port_numbers():
    """Below those that the system hands out, since Triton binds them seconds later. Each worker has its own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for number in itertools.count(os.getpid() * 101):
        yield 10_000 + 5_000 * (worker % 4) + number % 5_000


_PORT_NUMBERS = _port_numbers()


def free_ports(count):
    ports = []
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", next(_PORT_NUMBERS)))
            ports.append(trial.getsockname()[1])
    return ports


def wait_for(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def command_of(process):
    """Empty for one that has ended."""
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def as_body(body):
    """Triton takes nested JSON only as a string."""
    nested = ("messages", "tools", "tool_choice", "chat_template_kwargs", "mm_processor_kwargs", "logit_bias")
    is_nested = lambda value: isinstance(value, dict) or (isinstance(value, list) and not isinstance(value[0], str))  # noqa: E731
    return {
        key: json.dumps(value) if key in nested and value and is_nested(value) else value for key, value in body.items()
    }


def triton_inputs(client_module, tensors):
    """Lists of strings, ints, floats and bools become BYTES, INT32, FP32 and BOOL; arrays keep their type."""
    inputs = []
    for name, value in tensors.items():
        array = np.array(value)
        if not isinstance(value, np.ndarray):
            array = np.array(
                value, {"U": object, "S": object, "i": np.int32, "f": np.float32, "b": bool}[array.dtype.kind]
            )
        kind = tritonclient.utils.np_to_triton_dtype(array.dtype)
        inputs.append(client_module.InferInput(name, list(array.shape), kind).set_data_from_numpy(array))
    return inputs


def arrays_of(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


class Served:
    """`with Served(MODEL, "--backend", "echo") as server:`. With `openai=True`, the gateway runs too."""

    def __init__(self, *arguments, openai=False, command=(*TRITOK, "serve"), **popen):
        self.http_port, self.grpc_port, self.metrics_port, self.openai_port = free_ports(4)
        ports = {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}
        ports |= {"openai": self.openai_port} if openai else {}
        self.command = [*map(str, (*command, *arguments)), *(f"--{name}-port={port}" for name, port in ports.items())]
        self.url, self.grpc_url = f"http://127.0.0.1:{self.http_port}", f"127.0.0.1:{self.grpc_port}"
        self._popen = popen

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(self.command, stdout=self._log, stderr=subprocess.STDOUT, **self._popen)
        try:
            wait_for(lambda: "Ready:" in self.log or self.process.poll() is not None, 400)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        # The second signal ends the server without waiting for streams.
        for _ in range(2):
            self.process.send_signal(signal.SIGTERM)
            time.sleep(0.1)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stub(self, model):
        return next(p for p in self.processes() if f"/{model}/1/model.py" in command_of(p))

    def post(self, route="generate", model="ensemble", **body):
        url = f"{self.url}/v2/models/{model}/{route}"
        return requests.post(url, json=as_body(body), stream=route == "generate_stream", timeout=120)

    def generate(self, **body):
        response = self.post(**body)
        assert response.status_code == 200 and "error" not in response.json(), response.text
        return response.json()

    def refusal(self, **body):
        response = self.post(**body)
        assert response.status_code == 400, response.text
        message = response.json()["error"]
        assert "\n" not in message and ".py" not in message, message
        return message

    def events(self, **body):
        """Streams. Closing the generator drops the connection."""
        with self.post("generate_stream", **{"stream": True, **body}) as response:
            for line in response.iter_lines(chunk_size=None):
                if line:
                    yield json.loads(line.removeprefix(b"data: "))

    def stream(self, **body):
        """The events joined as one reply."""
        events = list(self.events(**body))
        assert not any("error" in event for event in events), events[-1]
        assert not any("finish_reason" in event for event in events[:-1])
        joined = {key: "".join(event.get(key, "") for event in events) for key in ("text_output", "reasoning_output")}
        return events[-1] | {key: text for key, text in joined.items() if text or key == "text_output"}

    def infer(self, model, outputs=(), **tensors):
        """Unary gRPC."""
        wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs]
        with tritonclient.grpc.InferenceServerClient(self.grpc_url) as client:
            inputs = triton_inputs(tritonclient.grpc, tensors)
            return arrays_of(client.infer(model, inputs, outputs=wanted or None, client_timeout=120))

    def infer_stream(self, model, request_id="", **tensors):
        """Each response of a gRPC stream. Closing the generator cancels the request."""
        results = queue.SimpleQueue()
        with tritonclient.grpc.InferenceServerClient(self.grpc_url) as client:
            client.start_stream(lambda result, error: results.put((result, error)))
            inputs = triton_inputs(tritonclient.grpc, tensors)
            client.async_stream_infer(model, inputs, request_id=request_id, enable_empty_final_response=True)
            try:
                while True:
                    result, error = results.get(timeout=120)
                    if error:
                        raise error
                    if result.get_response().outputs:
                        yield arrays_of(result)
                    if result.get_response().parameters["triton_final_response"].bool_param:
                        return
            finally:
                client.stop_stream(cancel_requests=True)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        text = requests.get(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=10).text
        series = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
        return sum(float(value) for found, value in series if all(f'{k}="{v}"' in found for k, v in labels.items()))
