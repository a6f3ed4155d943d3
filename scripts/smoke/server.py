"""One run of `tritok serve` on loopback ports, and a client of it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

DRAIN_SECONDS = 120
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(
        self, arguments: Sequence[str], log_file: Path, long_reply_tokens: int, engine_arguments: Sequence[str] = ()
    ) -> None:
        """A reply of `long_reply_tokens` lasts for some seconds. With `engine_arguments`, trtllm-serve runs too."""
        self.long_reply_tokens = long_reply_tokens
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            http, grpc, metrics, engine = (listener.getsockname()[1] for listener in listeners)
        self._url, self._metrics_url = f"http://127.0.0.1:{http}/v2/models/ensemble", f"http://127.0.0.1:{metrics}"
        self._log_file = log_file
        command = [sys.executable, "-m", "tritok", "serve", *arguments, f"--drain-seconds={DRAIN_SECONDS}", "--verbose"]
        command += [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
        self.engine = None
        with log_file.open("w") as log:
            if engine_arguments:
                command.append(f"--engine-url=http://127.0.0.1:{engine}")
                start = ["trtllm-serve", *engine_arguments, "--host=127.0.0.1", f"--port={engine}"]
                environment = {"TRTLLM_NO_USAGE_STATS": "1", **os.environ}
                self.engine = subprocess.Popen(start, stdout=log, stderr=log, env=environment, start_new_session=True)
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def becomes_ready(self) -> bool:
        assert self.process.stdout
        # tritok would wait for ever for an engine that has ended.
        while not select.select([self.process.stdout], [], [], 1)[0]:
            if self.engine and self.engine.poll() is not None:
                return False
        return any(line.startswith("Ready") for line in self.process.stdout)

    def kill_engine(self) -> None:
        """With its workers, which hold the GPU."""
        engine, self.engine = self.engine, None
        if engine:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)
            engine.wait()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.kill_engine()

    def exit_status(self, seconds: float) -> int | None:
        """None if it is still running by then."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    def metric(self, name: str) -> float:
        """The sum of the series whose name and labels hold each word of `name`."""
        with _OPENER.open(f"{self._metrics_url}/metrics", timeout=10) as response:
            lines = [line for line in response.read().decode().splitlines() if not line.startswith("#")]
        return sum(float(line.split()[-1]) for line in lines if all(word in line for word in name.split()))

    def ask(self, **body: Any) -> Any:
        with self._open("generate", body) as response:
            return json.load(response)

    def status(self, **body: Any) -> int:
        try:
            self.ask(**body)
        except urllib.error.HTTPError as error:
            return error.code
        return 200

    def stream(self, **body: Any) -> Iterator[Any]:
        """Dropping the iterator drops the connection."""
        with self._open("generate_stream", {"stream": True, **body}) as response:
            for line in response:
                if line.strip():
                    yield json.loads(line.removeprefix(b"data: "))

    def _open(self, route: str, body: dict[str, Any]) -> IO[bytes]:
        data = json.dumps({"temperature": 0, **body}).encode()
        response: IO[bytes] = _OPENER.open(f"{self._url}/{route}", data, timeout=300)
        return response
