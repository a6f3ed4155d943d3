"""`tritok serve`: checks a model and runs Triton on it."""

import argparse
import contextlib
import json
import logging
import os
import shlex
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult

from tritok.check.files.guard import SKIP_VARIABLE, Guard, skipped_by_environment
from tritok.checkpoint.adapters import adapter_names
from tritok.checkpoint.files import Folder
from tritok.checkpoint.template.chat_template import load_template
from tritok.cli.commands.check import IMAGE_HELP, apply_image
from tritok.cli.commands.gateway import add_shared_options, check_files, check_installed, check_store, shared_options
from tritok.cli.options import (
    MODEL_HELP,
    STORE_VARIABLE,
    add_key_options,
    add_settings,
    given_settings,
    hide_keys,
    positive,
    read_keys,
    settings_of,
)
from tritok.contract.releases import VERSION_VARIABLE, find_runtime
from tritok.contract.tensors import ENSEMBLE
from tritok.errors import TritokError
from tritok.repository.deployment import deployment_files, resolve
from tritok.repository.read import USUAL, ModelFolder, ModelSet, read_models, role_of, served_sets, set_of
from tritok.repository.writer import write_repository
from tritok.serving import access_log, capture
from tritok.settings import DEFAULT_MODEL
from tritok.support.memory import settle_after_loading
from tritok.support.parsing import parse_strings
from tritok.triton.launcher.endpoints import LOOPBACK, Address, Endpoints, check_ports
from tritok.triton.launcher.monitor import Activity, EngineWatch
from tritok.triton.launcher.server import Server
from tritok.triton.launcher.setup import scratch_space
from tritok.triton.probe import NoAnswerError, Probe, TooSlowError, UnhealthyError

log = logging.getLogger(__name__)

# Settings that are about the guard, so they also apply to a repository that exists.
_GUARD_SETTINGS = {"skip_version_check", "runtime_version"}


class _HttpsAddress(Address):
    @property
    def url(self) -> SplitResult:
        return super().url._replace(scheme="https")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    port = positive(int, 65535)
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    parser.usage = "%(prog)s [MODEL] [options]"
    groups = add_settings(parser)

    common = groups["common"]
    common.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    common.add_argument("--openai-port", metavar="PORT", type=port, help="also serve OpenAI's and Anthropic's APIs")
    add_key_options(common)
    common.add_argument("--model-repository", metavar="DIR", type=Path, help="serve a repository that exists")
    common.add_argument(
        "--capture", metavar="FILE", type=Path, help="append each prompt and raw reply to this file, as JSON lines"
    )
    common.add_argument("--verbose", action="store_true", help="show Triton's own log")
    add_shared_options(groups["gateway"])

    triton = groups["Triton"]
    triton.add_argument(
        "--triton-host",
        metavar="HOST",
        help="where Triton's HTTP and gRPC ports listen; they check no key (default: --host, but loopback with a key)",
    )
    for name, default in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        triton.add_argument(f"--{name}-port", metavar="PORT", type=port, default=default, help="default: %(default)s")
    triton.add_argument("--triton-arg", metavar="ARG", action="append", default=[], help="pass on to Triton")

    groups["engine"].add_argument("--image", metavar="TAG", help=IMAGE_HELP)
    groups["engine"].add_argument(
        "--stall-seconds",
        metavar="N",
        type=positive(float),
        default=300.0,
        help="how long TensorRT-LLM may make no step while it has requests, and the first generation may take "
        "(default: %(default)g)",
    )


def run(options: argparse.Namespace) -> None:
    apply_image(options)
    if options.model_repository and (extra := sorted(given_settings(options).keys() - _GUARD_SETTINGS)):
        options.parser.error(f"--model-repository has its own settings; give {extra[0]} to `tritok init`")
    if options.api_key and not options.openai_port:
        options.parser.error("--api-key protects only the gateway; give --openai-port too")
    if options.api_keys and not options.openai_port:
        options.parser.error("--api-keys protects only the gateway; give --openai-port too")
    if (options.tls_cert or options.tls_key) and not options.openai_port:
        options.parser.error("--tls-cert and --tls-key are only for the gateway; give --openai-port too")
    if options.store and not options.openai_port and STORE_VARIABLE not in os.environ:
        options.parser.error("--store is only for the gateway; give --openai-port too")
    if options.capture:
        capture.turn_on(options.capture)
    if options.openai_port:
        check_installed()
        check_files(options)
    keys = read_keys(options)
    hide_keys(keys, options.store)
    if options.openai_port:
        check_store(options.store)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    endpoints = _endpoints(options, has_key=bool(keys or options.api_keys))
    addresses = {f"--{name}-port": address for name, address in vars(endpoints).items()}
    gateway = None
    if options.openai_port:
        kind = _HttpsAddress if options.tls_cert else Address
        gateway = addresses["--openai-port"] = kind(options.host, options.openai_port)
    check_ports(addresses)
    with scratch_space() as scratch:
        server = Server(scratch, endpoints, options.verbose, options.drain_seconds)
        repository = _repository(options, scratch.folder)
        command = server.command(repository, options.triton_arg, _guard(options, repository))
        settle_after_loading()
        with server:
            log.info("Starting Triton and loading the models.")
            models, _ = read_models(repository)
            server.engine_log.sets_window = sum(model.runs_tensorrt_llm for model in models.values()) == 1
            os.environ[access_log.VARIABLE] = options.access_log
            server.start(command)
            if not server.wait_until_ready(endpoints.http, "/v2/health/ready"):
                return
            warm_up = partial(_warm_up, server, endpoints, models, options)
            start_gateway = partial(_gateway, server, endpoints, gateway, options)
            steps = [warm_up, start_gateway]
            if remote := [model.name for model in models.values() if model.calls_remote_engine]:
                # While the engine is down, the gateway is there to answer 503.
                steps = [start_gateway, partial(_wait_for_engines, server, endpoints, remote), warm_up]
            if all(step() for step in steps):
                print(_welcome(endpoints, models, gateway), flush=True)
                _supervise(server, endpoints, models, options)


def _endpoints(options: argparse.Namespace, has_key: bool) -> Endpoints:
    """Triton's HTTP and gRPC ports generate for anyone, so a key keeps them on loopback."""
    host = options.triton_host or options.host
    if has_key and not options.triton_host and host != LOOPBACK:
        log.info("Triton's HTTP and gRPC ports check no key, so they stay on loopback. --triton-host opens them.")
        host = LOOPBACK
    http, grpc = Address(host, options.http_port), Address(host, options.grpc_port)
    return Endpoints(http, grpc, Address(options.host, options.metrics_port)).overridden_by(options.triton_arg)


def _repository(options: argparse.Namespace, scratch: Path) -> Path:
    if options.model_repository:
        repository = Path(options.model_repository)
        if not any(repository.glob("*/config.pbtxt")):
            raise TritokError(f"{repository} is no model repository. Write one with `tritok init MODEL -o DIR`.")
        return repository
    settings = settings_of(options)
    log.info("Reading %s.", settings.model)
    settings = resolve(settings, serving=True)
    log.info("Backend: %s.", settings.backend)
    write_repository(scratch / "models", deployment_files(settings, scratch / "models"))
    return scratch / "models"


def _guard(options: argparse.Namespace, repository: Path) -> dict[str, int]:
    """Refuses what cannot work, and has the models judge alike when they load. Returns each engine's ranks."""
    runtime = find_runtime(options.runtime_version or "")
    if not runtime.installed and runtime.version and (here := find_runtime().version):
        log.warning("warning: Checking against TensorRT-LLM %s as told, but %s is installed.", runtime.version, here)
    if options.runtime_version:
        os.environ[VERSION_VARIABLE] = options.runtime_version
    if options.skip_version_check:
        os.environ[SKIP_VARIABLE] = "1"
    chosen = {argument.removeprefix("--load-model=") for argument in options.triton_arg} - {*options.triton_arg}
    existing = [path.name for path in repository.iterdir()]
    for name in list(chosen):
        if role_of(name) == ENSEMBLE:
            chosen.update(set_of(name, existing).by_role.values())
    checks = Guard(runtime)
    checks.check_repository(repository, () if "*" in chosen else chosen)
    checks.enforce(bool(options.skip_version_check))
    return checks.ranks


def _wait_for_engines(server: Server, endpoints: Endpoints, engines: list[str]) -> bool:
    """Waits for as long as a remote engine takes to load. False if a signal came first."""

    def wait() -> str:
        while True:
            with contextlib.suppress(NoAnswerError, UnhealthyError):
                for engine in engines:
                    Probe(endpoints.http.url).check_remote_engine(engine)
                return ""
            time.sleep(0.5)

    return server.while_watching(wait) is not None


def _warm_up(server: Server, endpoints: Endpoints, models: dict[str, ModelFolder], options: argparse.Namespace) -> bool:
    """Raises if a first generation fails, unless that is overridden. False if a signal came first."""
    http = Probe(endpoints.http.url, options.stall_seconds)
    is_waived = skipped_by_environment() or any(model.is_on("skip_version_check") for model in models.values())
    for warning in server.engine_log.warnings():
        log.warning("warning: %s", warning)
    for names in served_sets(models):
        failure = server.while_watching(partial(_first_failure, http, names))
        if failure is None:
            return False
        if failure and models[names.ensemble].is_our_ensemble and not is_waived:
            raise TritokError(f"{failure}\n  To go on regardless, pass --skip-version-check.")
        if failure:
            log.warning("WARNING: %s Other requests are likely to fail too.", failure)
    return True


def _first_failure(http: Probe, names: ModelSet) -> str:
    """Generates with the base model and each adapter, since most faults of an engine show only in a request."""
    if not http.answers(f"/v2/models/{names.ensemble}/ready"):
        return ""
    advice = "Run `tritok check` on it, and serve with --verbose for the engine's own log."
    for adapter in ["", *adapter_names(parse_strings(http.parameters(names.preprocessing).get("lora", "")) or ())]:
        what = "The first generation"
        if names.label:
            what += f" of {names.ensemble}"
        if adapter:
            what += f" with the adapter {adapter}"
        try:
            http.check_generation(names, adapter)
        except TooSlowError:
            return (
                f"{what} did not end in {http.seconds:g} s. If the engine is only slow, raise --stall-seconds. {advice}"
            )
        except NoAnswerError:
            return f"{what} failed: Triton gave no answer. {advice}"
        except UnhealthyError as error:
            return f"{what} failed: {error.reason}. {error.advice or advice}"
    return ""


def _supervise(
    server: Server, endpoints: Endpoints, models: dict[str, ModelFolder], options: argparse.Namespace
) -> None:
    http, metrics = Probe(endpoints.http.url), Probe(endpoints.metrics.url)
    watches = []
    for model in models.values():
        # On a CPU, one step of another backend can take any time.
        if model.runs_tensorrt_llm:
            names = replace(set_of(model.name, models), engine=model.name)
            watches.append(EngineWatch(http, metrics, names))
    server.supervise(watches, options.stall_seconds)
    has_foreign_models = not all(model.is_ours or model.is_native or model.steps() for model in models.values())
    server.shut_down(watches, Activity(metrics, has_foreign_models))


def _gateway(server: Server, endpoints: Endpoints, address: Address | None, options: argparse.Namespace) -> bool:
    """Starts the gateway, if asked for. It finds the keys in its environment. False if a signal came first."""
    if not address:
        return True
    command = [sys.executable, "-m", "tritok", "gateway", "--url", str(endpoints.grpc), *shared_options(options)]
    server.start_gateway([*command, "--host", address.host, "--port", str(address.port)])
    return server.wait_until_ready(address, "/health")


def _welcome(endpoints: Endpoints, models: dict[str, ModelFolder], gateway: Address | None) -> str:
    names = next(iter(served_sets(models)), USUAL)
    body: dict[str, object] = {"text_input": "The capital of France is", "max_tokens": 20}
    first = models.get(names.preprocessing)
    if first and first.is_ours and _has_chat(first.stored()):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"messages": json.dumps(question), "max_tokens": 50}
    openai = f", OpenAI {gateway.url.geturl()}/v1" if gateway else ""
    return (
        f"Ready: HTTP {endpoints.http}, gRPC {endpoints.grpc}, metrics {endpoints.metrics}{openai}. Try:\n"
        f"  curl {endpoints.http}/v2/models/{names.ensemble}/generate -d {shlex.quote(json.dumps(body))}"
    )


def _has_chat(parameters: dict[str, str]) -> bool:
    folder = Folder(Path(parameters["tokenizer_dir"]))
    chatml = folder.generation_config.get("chat_format") == "chatml"
    return chatml or load_template(folder, {}, parameters.get("chat_template", "")) is not None
