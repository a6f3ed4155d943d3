"""Runs Triton in the foreground and watches over it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil

from tritok.check.known_errors import explain, explain_all
from tritok.contract.messages import Notices
from tritok.contract.tensors import ENGINE
from tritok.errors import LOG_PREFIX, SHUTTING_DOWN, TritokError
from tritok.serving import access_log
from tritok.support.memory import STEADY_HEAP
from tritok.triton import processes, quirks
from tritok.triton.launcher.endpoints import Address, Endpoints
from tritok.triton.launcher.monitor import WORKER_DIED, Activity, EngineLog, EngineWatch, ProcessMonitor
from tritok.triton.launcher.setup import Scratch, find_triton
from tritok.triton.probe import Probe

_CHILD = Path(__file__).with_name("child.py")
_ERROR_LINE = re.compile(
    r"^(E\d{4} [^\]]*\] |error:|terminate called)|error while loading shared|.*\[TRT-LLM\].*\[E\] "
)
_NO_GPU_NOISE = re.compile(r"CUDA|NVML|DCGM|[cC]uda[A-Z]|pinned")
# When LLM fails to load, its workers end first, and its error with the cause comes a little later.
_WAIT_FOR_CAUSE_SECONDS = 5
# After a signal, Triton says this each second until its clients have closed their connections, idle ones too.
_WAITS_FOR_CONNECTIONS = re.compile(r"Timeout \d+: Found [1-9]\d* \S+ service connections")
_MODEL_CONTROL = re.compile(r"--model-control-mode[= ](explicit|poll)", re.IGNORECASE)
# How long the error that ends a request takes to reach its client.
_ERROR_SECONDS = 1


class Server:
    """Triton and its companions, as a context that leaves no process behind. Use it on the main thread."""

    def __init__(self, scratch: Scratch, endpoints: Endpoints, verbose: bool = False, drain_seconds: int = 30) -> None:
        self._scratch, self._endpoints = scratch.folder, endpoints
        self._verbose, self._drain = verbose, drain_seconds
        self._binary = find_triton(scratch.folder)
        self._memory_prefix = scratch.memory_prefix
        self._processes: list[subprocess.Popen[bytes]] = []
        self._monitor: ProcessMonitor | None = None
        self._waited_for_connections_at = 0.0
        self._notices = Notices(str(scratch.folder))
        self.engine_log = EngineLog(self._notices)
        self._access_log = access_log.AccessLog("text")
        self._errors: deque[str] = deque(maxlen=8)
        self._said: set[str] = set()
        self._reader: threading.Thread | None = None
        self._signals = 0
        self._ready = self._under_mpi = False

    def __enter__(self) -> Server:
        self._handlers = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        return self

    def __exit__(self, *_: object) -> None:
        strays = []
        if self._monitor:
            strays = [*self._monitor.stubs, *self._monitor.workers]
        for process in self._processes:
            family = processes.descendants(process.pid) if process.poll() is None else []
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for member in [*family, *strays]:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()
        deadline = time.monotonic() + 2
        while any(map(processes.is_alive, strays)) and time.monotonic() < deadline:
            time.sleep(0.02)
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
        return [
            *self._binary.command,
            f"--model-repository={repository.absolute()}",
            *self._endpoints.triton_arguments(),
            # `shut_down` keeps the time. Triton would cut its streams without an error.
            f"--exit-timeout-secs={self._drain + 5}",
            f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}{rank}",
            "--disable-auto-complete-config",
            *extra,
        ]

    def start(self, command: Sequence[str]) -> None:
        # The working directory comes first on the stub's import path, so it must be empty.
        (self._scratch / "cwd").mkdir()
        environment = {"TOKENIZERS_PARALLELISM": "false", **STEADY_HEAP, **os.environ, **self._binary.environment}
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
        http = Probe(self._endpoints.http.url)
        self._monitor = ProcessMonitor(self._processes[0].pid, http, bool(_MODEL_CONTROL.search(" ".join(command))))
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def start_gateway(self, command: Sequence[str]) -> None:
        """It lives and dies with the server."""
        self._spawn(command, env=STEADY_HEAP | dict(os.environ))

    def _spawn(self, command: Sequence[str], stack_bytes: int = 0, **options: Any) -> None:
        child = [sys.executable, "-I", "-S", str(_CHILD), str(stack_bytes), *command]
        self._processes.append(subprocess.Popen(child, stdin=subprocess.DEVNULL, start_new_session=True, **options))

    def _read_log(self) -> None:
        stream = self._processes[0].stdout
        assert stream
        for raw in stream:
            line = raw.decode(errors="replace").rstrip()
            if line.startswith(access_log.MARK):
                self._access_log.add_line(line.removeprefix(access_log.MARK))
                continue
            if not self._ready:
                self.engine_log.read(line)
            if self._signals and _WAITS_FOR_CONNECTIONS.search(line):
                self._waited_for_connections_at = time.monotonic()
            if self._verbose or (line.startswith(LOG_PREFIX) and self._ready):
                _say(line)
            elif line.startswith(LOG_PREFIX):
                # Each model says the same of the checkpoint.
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

    def wait_until_ready(self, address: Address, path: str) -> bool:
        """False if a signal came first. Raises if a process ends."""
        assert self._monitor
        started = told = time.monotonic()
        while not self._signals:
            if any(process.poll() is not None for process in self._processes):
                raise TritokError(self._describe_exit("The server did not start: "))
            is_ready = Probe(address.url).answers(path)
            self._monitor.find_workers()
            if is_ready:
                self._monitor.find_stubs()
                self._ready = True
                # They did not keep Triton from starting, so they will not be why it ends.
                self._errors.clear()
                return True
            if self._monitor.seconds_without_a_worker() > _WAIT_FOR_CAUSE_SECONDS:
                raise TritokError(self._with_reasons(f"The server did not start. {WORKER_DIED}"))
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

    def supervise(self, watches: Sequence[EngineWatch], stall_seconds: float) -> None:
        """Returns after a signal. Raises if a process dies or the engine hangs."""
        while not self._signals:
            self._check_processes()
            if any(watch.hangs(stall_seconds) for watch in watches):
                self._give_up(f"The engine has open requests, and has made no step in {stall_seconds:g} s.")
            time.sleep(0.2)

    def shut_down(self, watches: Sequence[EngineWatch], activity: Activity) -> None:
        """Returns when running requests have finished, or have had their error. A second signal ends the wait."""
        deadline = time.monotonic() + self._drain
        triton, *gateways = self._processes
        # The gateway goes first, since its streams need Triton. It keeps the same time.
        for gateway in gateways:
            gateway.terminate()
            while gateway.poll() is None and self._signals < 2 and time.monotonic() < deadline + _ERROR_SECONDS:
                time.sleep(0.05)
        self._ask_to_end(triton)
        activity.start_watching()
        told_at = time.monotonic()
        while triton.poll() is None and self._signals < 2:
            if time.monotonic() > deadline:
                _say(f"{LOG_PREFIX}The time for running requests is over (--drain-seconds {self._drain}).")
                self._fail_requests(SHUTTING_DOWN)
                return
            # Idle connections are not worth waiting for.
            if activity.is_idle() and time.monotonic() - self._waited_for_connections_at < 2:
                return
            if self._only_an_idle_engine_is_left(watches):
                return
            if time.monotonic() > told_at + 1:
                told_at = time.monotonic() + 4
                _say(f"{LOG_PREFIX}{_waiting_for(activity.running_requests(), deadline - time.monotonic())}")
            time.sleep(0.1)

    def _check_processes(self) -> None:
        assert self._monitor
        self._reap_orphans()
        if any(process.poll() is not None for process in self._processes):
            raise TritokError(self._describe_exit("The server ended: "))
        if death := self._monitor.death():
            self._give_up(death)

    def _reap_orphans(self) -> None:
        """A container's first process inherits every orphan, which stays a zombie until it is waited for."""
        if os.getpid() != 1:
            return
        own = {process.pid for process in self._processes}
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in own:
                    # Its `Popen` needs the status.
                    return
                os.waitpid(ended.si_pid, 0)

    def _give_up(self, message: str) -> None:
        """Has the running requests fail with this message, and raises. After a signal, processes are meant to end."""
        if self._signals:
            return
        self._fail_requests(message)
        raise TritokError(f"{message} Stopping, so that a supervisor can start the server again.")

    def _fail_requests(self, message: str) -> None:
        """See `quirks.LETS_REQUESTS_HANG`."""
        # On a full disk, the requests end with Triton.
        with contextlib.suppress(OSError):
            self._notices.post_fault(message)
        time.sleep(_ERROR_SECONDS)

    def _only_an_idle_engine_is_left(self, watches: Sequence[EngineWatch]) -> bool:
        """Once NVIDIA's backend has stopped or refused a request, it never unloads, and Triton waits out its time."""
        assert self._monitor
        others = [stub for stub, model in self._monitor.stubs.items() if model != ENGINE]
        if not watches or not others or any(map(processes.is_alive, others)):
            return False
        return all(watch.nvidias_backend_is_idle() for watch in watches)

    def _ask_to_end(self, process: subprocess.Popen[bytes]) -> None:
        """mpirun would kill its ranks a second after a signal. The first rank drains, then ends the others."""
        first_rank = f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}"
        if self._under_mpi:
            for member in processes.descendants(process.pid):
                with contextlib.suppress(psutil.Error):
                    if first_rank in member.cmdline():
                        member.terminate()
                        return
        process.terminate()

    def _describe_exit(self, opening: str) -> str:
        triton = self._processes[0]
        if triton.returncode is None:
            # The gateway has said its own last words.
            return f"{opening}the gateway {_how_it_ended(self._processes[1].returncode)}."
        message = f"{opening}Triton {_how_it_ended(triton.returncode)}."
        if triton.returncode == -signal.SIGKILL:
            return message
        if self._reader:
            self._reader.join(2)
        return self._with_reasons(message)

    def _with_reasons(self, message: str) -> str:
        """The message, and under it the last errors in Triton's log."""
        reasons = list(dict.fromkeys(self._errors))
        lines = [message, *reasons, *explain_all(reasons)]
        if not self._verbose:
            lines.append("Run with --verbose for Triton's whole log.")
        return "\n  ".join(lines)


def _how_it_ended(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (signal 9), perhaps for want of memory"
    if status < 0:
        return f"got signal {-status}"
    return f"gave exit status {status}"


def _waiting_for(running_requests: int | None, seconds: float) -> str:
    what = "Triton to unload its models"
    if running_requests is None:
        what = "Triton's running requests and open connections"
    elif running_requests:
        what = f"Triton's running requests ({running_requests})"
    return f"Stopping. Waiting up to {seconds:.0f} s for {what}. Another signal stops at once."


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)
