"""Runs Triton in the foreground and watches over it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tritok import contract
from tritok.errors import LOG_PREFIX, TritokError
from tritok.guard.diagnose import explain
from tritok.triton import quirks
from tritok.triton.server import processes
from tritok.triton.server.ask import Port
from tritok.triton.server.binary import find_triton
from tritok.triton.server.engine_log import EngineLog
from tritok.triton.server.engine_watch import EngineWatch

_CHILD = Path(__file__).with_name("child.py")
_ERROR_LINE = re.compile(
    r"^(E\d{4} [^\]]*\] |error:|terminate called)|error while loading shared|.*\[TRT-LLM\].*\[E\] "
)
_NO_GPU_NOISE = re.compile(r"CUDA|NVML|DCGM|[cC]uda[A-Z]|pinned")
# When LLM fails to load, its workers end first, and its error with the cause comes a little later.
_WAIT_FOR_CAUSE_SECONDS = 5
_WORKER_DIED = "A worker process of TensorRT-LLM died. It may have run out of memory, on the GPU or on the host."


@dataclass(frozen=True)
class Endpoints:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002

    @property
    def local_host(self) -> str:
        """Where a client on this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def port(self, number: int) -> Port:
        return Port(self.local_host, number)

    def address(self, port: int) -> str:
        return f"[{self.local_host}]:{port}" if ":" in self.local_host else f"{self.local_host}:{port}"


def check_ports(host: str, ports: dict[str, int]) -> None:
    """`ports` maps each flag to its port."""
    for flag, port in ports.items():
        if twins := [other for other in ports if other != flag and ports[other] == port]:
            raise TritokError(f"{flag} and {twins[0]} are both {port}. Give each its own port.")
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise TritokError(
                    f"Port {port} is in use. Stop what listens there, or choose another with {flag}."
                ) from None
            raise TritokError(
                f"Cannot listen on {host} port {port}: {error.strerror}. Check --host and {flag}."
            ) from None


class Server:
    """Triton and its companions, as a context that leaves no process behind. Use it on the main thread."""

    def __init__(self, scratch: Path, endpoints: Endpoints, verbose: bool = False, drain_seconds: int = 30) -> None:
        self._scratch, self._endpoints = scratch, endpoints
        self._verbose, self._drain = verbose, drain_seconds
        self._binary = find_triton(scratch)
        self._memory_prefix = f"tritok_{os.getpid()}_{scratch.name}_"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stubs: dict[psutil.Process, str] = {}
        self._workers: set[psutil.Process] = set()
        self.engine_log = EngineLog(scratch / quirks.WINDOW_FILE)
        self._errors: deque[str] = deque(maxlen=8)
        self._said: set[str] = set()
        self._reader: threading.Thread | None = None
        self._signals = 0
        self._ready = self._under_mpi = False

    def __enter__(self) -> Server:
        self._handlers = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            family = processes.family(process.pid) if process.poll() is None else []
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for member in [*family, *self._stubs, *self._workers]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()
        deadline = time.monotonic() + 2
        while any(map(processes.is_alive, self._stubs)) and time.monotonic() < deadline:
            time.sleep(0.02)
        for region in Path("/dev/shm").glob(f"{self._memory_prefix}*"):
            region.unlink(missing_ok=True)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def command(self, repository: Path, extra: Sequence[str] = (), ranks: Mapping[str, int] | None = None) -> list[str]:
        """The command line. `ranks` has, for each model that loads an engine, how many processes that takes."""
        shared = {model: count for model, count in (ranks or {}).items() if count > 1}
        # As an orchestrator, the backend starts its own ranks.
        if not shared or os.environ.get("TRTLLM_ORCHESTRATOR", "0") != "0":
            return self._triton(repository, extra)
        if not shutil.which("mpirun"):
            raise TritokError(
                f"The engine has {max(shared.values())} ranks, which need mpirun, and there is none on PATH. "
                "Serve in NVIDIA's TensorRT-LLM image."
            )
        self._under_mpi = True
        # By default, mpirun would confine each rank to one core.
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command += ["-n", "1", *self._triton(repository, extra)]
        # The other ranks never finish loading, so they never open their ports.
        for rank in range(1, max(shared.values())):
            only = ["--model-control-mode=explicit", *(f"--load-model={model}" for model in shared)]
            command += [":", "-n", "1", *self._triton(repository, only, f"rank{rank}_")]
        return command

    def _triton(self, repository: Path, extra: Sequence[str], rank: str = "") -> list[str]:
        """`extra` comes last, so it wins."""
        ends = self._endpoints
        return [
            *self._binary.command,
            f"--model-repository={repository.absolute()}",
            f"--http-address={ends.host}",
            f"--grpc-address={f'[{ends.host}]' if ':' in ends.host else ends.host}",
            f"--metrics-address={ends.host}",
            f"--http-port={ends.http_port}",
            f"--grpc-port={ends.grpc_port}",
            f"--metrics-port={ends.metrics_port}",
            f"--exit-timeout-secs={self._drain}",
            f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}{rank}",
            "--disable-auto-complete-config",
            *extra,
        ]

    def start(self, command: Sequence[str]) -> None:
        # The working directory comes first on the stub's import path, so it must be empty.
        (self._scratch / "cwd").mkdir()
        environment = {"TOKENIZERS_PARALLELISM": "false", **os.environ, **self._binary.environment}
        environment[quirks.FAULT_VARIABLE] = str(self._scratch / "fault")
        if os.environ.get("PYTHONPATH"):
            entries = os.environ["PYTHONPATH"].split(os.pathsep)
            environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)
        stack_bytes = 0
        if quirks.PARSES_ON_THE_STACK.affects(self._binary.version):
            stack_bytes = quirks.STACK_BYTES
        self._spawn(
            command,
            stack_bytes,
            cwd=self._scratch / "cwd",
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def start_companion(self, command: Sequence[str]) -> None:
        """A process that lives and dies with the server, such as the gateway."""
        self._spawn(command)

    def _spawn(self, command: Sequence[str], stack_bytes: int = 0, **options: Any) -> None:
        child = [sys.executable, "-I", "-S", str(_CHILD), str(stack_bytes), *command]
        self._processes.append(subprocess.Popen(child, stdin=subprocess.DEVNULL, start_new_session=True, **options))

    def _read_log(self) -> None:
        stream = self._processes[0].stdout
        assert stream
        for raw in stream:
            line = raw.decode(errors="replace").rstrip()
            if not self._ready:
                self.engine_log.read(line)
            if self._verbose:
                _say(line)
            elif line.startswith(LOG_PREFIX):
                self._say_once(line)
            # A true ensemble hands the engine's error to the client as it is.
            if (advice := explain(line)) and self._ready:
                self._say_once(f"{LOG_PREFIX}The engine failed a request. {advice}")
            if advice or (_ERROR_LINE.search(line) and not _NO_GPU_NOISE.search(line)):
                # Triton appends the Python stack to a model's error.
                self._errors.append(_ERROR_LINE.sub("", line).strip(' "').partition("\\n\\nAt:")[0][:600])

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            _say(line)
            if len(self._said) < 4096:
                self._said.add(line)

    def wait_until_ready(self, port: int, path: str) -> bool:
        """False if a signal came first. Raises if a process ends."""
        started = told = workers_seen_at = time.monotonic()
        while not self._signals:
            if any(process.poll() is not None for process in self._processes):
                raise TritokError(self._describe_exit("The server did not start"))
            is_ready = self._endpoints.port(port).get(path) is not None
            self._workers.update(processes.llm_workers(self._processes[0].pid))
            if is_ready:
                self._stubs, self._ready = processes.stubs(self._processes[0].pid), True
                return True
            if all(map(processes.is_alive, self._workers)):
                workers_seen_at = time.monotonic()
            elif time.monotonic() - workers_seen_at > _WAIT_FOR_CAUSE_SECONDS:
                raise TritokError(self._with_reasons(f"The server did not start. {_WORKER_DIED}"))
            if time.monotonic() - told > 10:
                told = time.monotonic()
                print(f"{LOG_PREFIX}Still loading ({told - started:.0f} s).", file=sys.stderr, flush=True)
            time.sleep(0.1)
        return False

    def while_watching(self, work: Callable[[], str]) -> str | None:
        """What `work` returns, or None if a signal came first. Raises if a process dies."""
        outcome: Future[str] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        while not self._signals:
            thread.join(0.1)
            self._check_processes()
            if outcome.done():
                return outcome.result()
        return None

    def supervise(self, watch: EngineWatch, stall_seconds: float = 0) -> None:
        """Returns after a signal, when running streams have finished. Raises if a process dies or the engine hangs."""
        while not self._signals:
            self._check_processes()
            if stall_seconds and watch.hangs(stall_seconds):
                self._give_up(f"The engine has open requests, and has made no step in {stall_seconds:g} s.")
            time.sleep(0.2)
        # Companions go first, since their streams need Triton. A second signal ends the wait.
        deadline = time.monotonic() + self._drain + 10
        for process in reversed(self._processes):
            self._ask_to_end(process)
            while process.poll() is None and self._signals < 2 and time.monotonic() < deadline:
                if process is self._processes[0] and self._only_an_idle_engine_is_left(watch):
                    return
                time.sleep(0.05)

    def _check_processes(self) -> None:
        """See `quirks.LETS_REQUESTS_HANG`. LLM does not notice a dead worker either."""
        if any(process.poll() is not None for process in self._processes):
            raise TritokError(self._describe_exit("The server ended"))
        for stub, model in self._stubs.items():
            if not processes.is_alive(stub):
                self._give_up(f"The process of the model {model} died.")
        if not all(map(processes.is_alive, self._workers)):
            self._give_up(_WORKER_DIED)

    def _give_up(self, message: str) -> None:
        """Has the running requests fail with this message, and raises. After a signal, processes are meant to end."""
        if self._signals:
            return
        # It appears whole, so that no reader finds it empty.
        (self._scratch / "draft").write_text(message)
        (self._scratch / "draft").rename(self._scratch / "fault")
        time.sleep(1)
        raise TritokError(f"{message} Stopping, so that a supervisor can start the server again.")

    def _only_an_idle_engine_is_left(self, watch: EngineWatch) -> bool:
        """Once NVIDIA's backend has stopped or refused a request, it never unloads, and Triton waits out its time."""
        others = [stub for stub, model in self._stubs.items() if model != contract.ENGINE]
        return bool(others) and not any(map(processes.is_alive, others)) and watch.nvidias_backend_is_idle()

    def _ask_to_end(self, process: subprocess.Popen[bytes]) -> None:
        """mpirun would kill its ranks a second after a signal. The first rank drains, then ends the others."""
        first_rank = f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}"
        if self._under_mpi:
            for member in processes.family(process.pid):
                with contextlib.suppress(psutil.Error):
                    if first_rank in member.cmdline():
                        member.terminate()
                        return
        process.terminate()

    def _describe_exit(self, what: str) -> str:
        status = next(process.returncode for process in self._processes if process.returncode is not None)
        if self._reader and self._processes[0].returncode is not None:
            self._reader.join(2)
        how = f"exit status {status}"
        if status < 0:
            how = f"signal {-status}"
        return self._with_reasons(f"{what} ({how}).")

    def _with_reasons(self, message: str) -> str:
        """The message, and under it the last errors in Triton's log."""
        reasons = list(dict.fromkeys(self._errors))
        lines = [message, *reasons, *dict.fromkeys(filter(None, map(explain, reasons)))]
        if not self._verbose:
            lines.append("Run with --verbose for Triton's whole log.")
        return "\n  ".join(lines)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)
