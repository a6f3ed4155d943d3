"""Asks a running Triton over HTTP whether its models can answer. `serve`, `health` and `check --url` all use it."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import json
import re
import socket
import ssl
import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult

from tritok.check.known_errors import explain
from tritok.contract import messages
from tritok.contract.backends import REMOTE
from tritok.contract.llm_args import fixed_beam_width
from tritok.contract.tensors import PREPROCESSING
from tritok.errors import RequestError, TritokError, one_line
from tritok.repository.read import USUAL, ModelSet, set_of
from tritok.support.parsing import decode_text
from tritok.triton import quirks

_MOST_BYTES = 4 << 20

_TEXT = "a"
_SERIES = re.compile(r"^(\w+\{.*\}) (\S+)$", re.MULTILINE)


class NoAnswerError(TritokError):
    """The address gave no answer that Triton would give."""


class TooSlowError(NoAnswerError):
    """It took the request, and did not answer in time."""


@dataclass(frozen=True)
class Response:
    status: int
    reason: str
    text: str

    def json(self) -> Any:
        """None if it is not JSON."""
        return parse_json(self.text)

    def json_object(self) -> dict[str, Any]:
        """Empty if it is anything else."""
        value = self.json()
        if isinstance(value, dict):
            return value
        return {}


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (RecursionError, ValueError):
        return None


def call(who: str, url: SplitResult, path: str, seconds: float, body: object = None) -> Response:
    """A POST if there is a body. `seconds` holds for the whole answer, however slowly it trickles in."""
    where = f"{who} at {url.netloc}"
    too_slow = TooSlowError(f"{where} did not answer in {seconds:g} s. It hangs or is overloaded.")
    expired = threading.Event()
    try:
        with contextlib.closing(_connection_to(url, seconds)) as connection:
            connection.connect()
            timer = threading.Timer(seconds, _cut, [connection.sock, expired])
            timer.start()
            try:
                response = _exchange(connection, path, body)
            finally:
                timer.cancel()
    except (OSError, http.client.HTTPException, ValueError) as error:
        if expired.is_set() or isinstance(error, TimeoutError):
            raise too_slow from None
        if isinstance(error, ConnectionResetError) or not isinstance(error, OSError):
            raise NoAnswerError(
                f"{where} gave no HTTP answer. Give its HTTP address, not the gRPC one, with https:// if it has TLS."
            ) from None
        raise NoAnswerError(
            f"{where} cannot be reached ({error.strerror or error}). It is still loading, has stopped, or is elsewhere."
        ) from None
    if expired.is_set():
        raise too_slow
    return response


def _connection_to(url: SplitResult, seconds: float) -> http.client.HTTPConnection:
    """A certificate names the server as its clients know it, so that of this machine's own is not checked."""
    host = url.hostname or ""
    if url.scheme != "https":
        return http.client.HTTPConnection(host, url.port or 80, timeout=seconds)
    port = url.port or 443
    if _is_this_machine(host, port):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context = ssl.create_default_context()
    return http.client.HTTPSConnection(host, port, timeout=seconds, context=context)


def _is_this_machine(host: str, port: int) -> bool:
    """Connecting a datagram socket sends nothing, and shows which address of this machine would be used."""
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        if not ipaddress.ip_address(address[0]).is_loopback:
            with socket.socket(family, kind) as trial:
                if trial.connect_ex(address) or trial.getsockname()[0] != address[0]:
                    return False
    return True


def _exchange(connection: http.client.HTTPConnection, path: str, body: object) -> Response:
    if body is None:
        connection.request("GET", path)
    else:
        connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return Response(response.status, response.reason, decode_text(response.read(_MOST_BYTES), errors="replace"))


def _cut(open_socket: socket.socket, expired: threading.Event) -> None:
    expired.set()
    with contextlib.suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)


class UnhealthyError(TritokError):
    """A model answered with an error."""

    def __init__(self, who: str, status: int, error: str) -> None:
        ours = messages.from_wire(error)
        # Whether one of tritok's models wrote it.
        self.is_ours = ours is not None
        self.is_busy = isinstance(ours, RequestError) and ours.cause == "busy"
        self.advice = explain(error)
        self.reason = one_line(str(ours or quirks.bare_error(error)).removesuffix(self.advice), 500).rstrip(".")
        super().__init__(f"{who} is not healthy (status {status}): {self.reason}. {self.advice}".strip())


@dataclass(frozen=True)
class Probe:
    """Each question raises `UnhealthyError` or `NoAnswerError` unless its answer is good."""

    url: SplitResult
    seconds: float = 2.0

    def ask(self, who: str, path: str, body: object = None) -> Any:
        """Returns the JSON of an answer, or None if it has none."""
        response = call(who, self.url, path, self.seconds, body)
        # A decoupled model can report an error under status 200.
        error = response.json_object().get("error")
        if error or response.status != 200:
            raise UnhealthyError(f"{who} at {self.url.netloc}", response.status, str(error or response.reason))
        return response.json()

    def answers(self, path: str) -> bool:
        try:
            self.ask("The server", path)
        except (NoAnswerError, UnhealthyError):
            return False
        return True

    def index(self) -> list[dict[str, str]] | None:
        """Returns each model's name, state and reason, or None where the server keeps that to itself."""
        entries = call("Triton", self.url, "/v2/repository/index", self.seconds, {}).json()
        if not isinstance(entries, list):
            return None
        keys = ("name", "state", "reason")
        return [{key: str(entry.get(key, "")) for key in keys} for entry in entries if isinstance(entry, dict)]

    def ready_models(self) -> list[str]:
        return [entry["name"] for entry in self.index() or () if entry["state"] == "READY"]

    def config(self, model: str) -> dict[str, Any]:
        return dict(self.ask(model, f"/v2/models/{model}/config") or {})

    def parameters(self, model: str) -> dict[str, str]:
        """Empty for a model that is not there."""
        config = call(model, self.url, f"/v2/models/{model}/config", self.seconds).json_object()
        return {key: value["string_value"] for key, value in config.get("parameters", {}).items()}

    def loaded_sets(self) -> list[ModelSet]:
        """The set with the usual names, unless Triton lists others."""
        ready = self.ready_models()
        sets = []
        for name in dict.fromkeys(ready):
            names = set_of(name, ready)
            # Any other model may have `preprocessing` in its name.
            is_ours = name == names.preprocessing and "tritok_format" in self.parameters(name)
            if is_ours or name == PREPROCESSING:
                sets.append(names)
        return sets or [USUAL]

    def is_our_ensemble(self, names: ModelSet) -> bool:
        """Whether `tritok init` wrote it, in either form."""
        return any(output["name"] == "finish_reason" for output in self.config(names.ensemble).get("output", ()))

    def check_encoding(self, names: ModelSet) -> None:
        """Has `preprocessing` tokenise a letter. NVIDIA's own model takes this request too."""
        model = names.preprocessing
        values = [("QUERY", "BYTES", _TEXT), ("REQUEST_OUTPUT_LEN", "INT32", 1)]
        values += [("BEAM_WIDTH", "INT32", width) for width in self._beams(model).values()]
        inputs = [{"name": name, "datatype": kind, "shape": [1, 1], "data": [value]} for name, kind, value in values]
        uncounted = messages.as_parameters(messages.Generate(is_counted=False))
        body = {"inputs": inputs, "outputs": [{"name": "INPUT_ID"}], "parameters": uncounted}
        match self.ask(model, f"/v2/models/{model}/infer", body):
            case {"outputs": [{"name": "INPUT_ID", "data": [int(), *_]}]}:
                pass
            case _:
                raise TritokError(f"{model} at {self.url.netloc} gave no token ids. Is that Triton's HTTP port?")

    def check_ensemble(self, names: ModelSet) -> None:
        """Has tritok's streaming `ensemble` reach its engine, without waiting behind the engine's requests."""
        if names.ensemble in self.ready_models() and "tritok_format" in self.parameters(names.ensemble):
            self._generate(names.ensemble, {"text_input": _TEXT, "max_tokens": 1}, messages.CheckHealth())

    def check_remote_engine(self, engine: str) -> None:
        """Where that model calls another server, asks it whether the server is ready."""
        if self.parameters(engine).get("backend") == REMOTE.name:
            body = {"input_ids": [0], "input_lengths": 1, "request_output_len": 1}
            self.ask(engine, f"/v2/models/{engine}/generate", body | messages.as_parameters(messages.CheckHealth()))

    def check_generation(self, names: ModelSet, adapter: str = "") -> None:
        """Runs one short generation through the whole path, uncounted. A server that is full passes."""
        body: dict[str, Any] = {"text_input": _TEXT, "max_tokens": 2, **self._beams(names.preprocessing)}
        if not self.is_our_ensemble(names):
            self._generate(names.ensemble, body)
            return
        # Whatever --request-defaults says, this is a plain and short request.
        body |= {"min_tokens": 0, "stream": False}
        if adapter:
            body["lora_name"] = adapter
        try:
            self._generate(names.ensemble, body, messages.Generate(is_counted=False))
        except UnhealthyError as error:
            if error.is_busy:
                return
            if not error.is_ours or "plugin" not in self.parameters(names.preprocessing):
                raise
            # A plugin may refuse, or trip over, a request that is unlike its users'. The engine can still be tried.
            self.check_engine(names)

    def check_engine(self, names: ModelSet) -> None:
        body = {"input_ids": [0], "input_lengths": 1, "request_output_len": 1, **self._beams(names.engine)}
        self.ask(names.engine, f"/v2/models/{names.engine}/generate", body)

    def progress(self, names: ModelSet) -> float:
        """A number that rises with the engine's steps and its finished replies. 0 where the server does not tell."""
        tokens = {"name": "TOKENS_BATCH", "datatype": "INT32", "shape": [1, 1, 1], "data": [0]}
        body = {"inputs": [tokens], "parameters": messages.as_parameters(messages.AskLoad())}
        with contextlib.suppress(UnhealthyError):
            match self.ask(names.postprocessing, f"/v2/models/{names.postprocessing}/infer", body):
                case {"outputs": [{"data": [str(text)]}]} if isinstance(load := parse_json(text), dict):
                    return float(load.get("progress", 0))
        return 0

    def metrics(self, models: Collection[str] = ()) -> MetricValues | None:
        """Reads a metrics port, for these models or else for all. None if it does not answer."""
        try:
            response = call("Triton", self.url, "/metrics", self.seconds)
        except NoAnswerError:
            return None
        if response.status != 200:
            return None
        labels = [f'model="{name}"' for name in models] or [""]
        found = _SERIES.findall(response.text)
        return MetricValues({name: float(value) for name, value in found if any(label in name for label in labels)})

    def _beams(self, model: str) -> dict[str, int]:
        """The LLM API takes only requests of the beam width that it was started with."""
        width = fixed_beam_width(self.parameters(model).get("llm_args", ""))
        if width == 1:
            return {}
        return {"beam_width": width}

    def _generate(self, model: str, body: dict[str, Any], question: messages.Question | None = None) -> None:
        if question:
            body = body | messages.as_parameters(question)
        if "text_output" not in (self.ask(model, f"/v2/models/{model}/generate", body) or ()):
            raise UnhealthyError(f"{model} at {self.url.netloc}", 200, "it gave no text_output")


@dataclass(frozen=True)
class MetricValues:
    # Each series by its name and labels, as Prometheus writes them.
    values: dict[str, float]

    def matching(self, family: str, label: str = "") -> list[float]:
        return [value for series, value in self.values.items() if series.startswith(f"{family}{{") and label in series]
