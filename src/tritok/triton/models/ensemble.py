"""`ensemble` and `ensemble_unary`: a Python model that hosts `serving` on one asyncio thread."""

import asyncio
import json
import logging
import os
import socket
import threading
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import psutil

from tritok.contract.messages import CheckHealth, EnsembleState, Identify, Identity, Notices, question_in
from tritok.contract.tensors import PASSED_THROUGH
from tritok.errors import SHUTTING_DOWN, EngineError, RequestError, TritokError
from tritok.processor import Processor
from tritok.serving import access_log, capture, origin, tensors
from tritok.serving.engine_client.engine import EngineClient
from tritok.serving.engine_client.triton import TritonClient
from tritok.serving.metrics import FLUSH_SECONDS
from tritok.serving.service import Service, repeat
from tritok.serving.sharing import Admission, SharedFolder, fingerprint, identify
from tritok.serving.tensors import Array
from tritok.support.parsing import parse_boolean
from tritok.triton.launcher.endpoints import Endpoints, read_flags
from tritok.triton.models import common
from tritok.triton.models.clients import Client, Clients
from tritok.triton.models.common import LoadingModel, Publisher
from tritok.triton.models.responses import Responder

log = logging.getLogger(__name__)

_PASSED_THROUGH = frozenset(tensor.name for tensor in PASSED_THROUGH)

_ADVICE = (
    "ensemble reaches the engine through its own Triton's gRPC port. Turn that on (in NVIDIA's OpenAI front end, with "
    "--enable-kserve-frontends), name it with `tritok init --grpc-address`, or use --no-streaming."
)


def _new_loop() -> asyncio.AbstractEventLoop:
    """uvloop comes with the `openai` extra."""
    if find_spec("uvloop"):
        import uvloop

        return uvloop.new_event_loop()
    return asyncio.new_event_loop()


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with common.loading(args) as model:
            self._decoupled = model.decoupled
            self._notices = Notices.from_environment()
            self._server = OwnServer(model)
            self._shared: SharedFolder | None = None
            self._capture_path = capture.checked_path()
            self._service = self._load_service(model)
            self._name = model.name
            self._clients = Clients()
            # `serve` sets this variable. A Triton that is started by hand logs no request unless it is set too.
            self._access_log = access_log.AccessLog(os.environ.get(access_log.VARIABLE) or "off", access_log.MARK)
            self._publisher = Publisher(model.name, self._service.metrics.take)
            self._loop = _new_loop()
            self._periodic = self._loop.create_task(repeat(FLUSH_SECONDS, self._run_periodic_tasks))
            self._thread = threading.Thread(target=self._loop.run_forever, name="ensemble", daemon=True)
            self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            client = Client(Responder(request), access_log.AccessRecord("", "generate", self._name))
            try:
                self._take(request, client)
            except Exception as error:
                if isinstance(error, RequestError):
                    self._service.metrics.refused(error.cause)
                client.fail(error)
                self._log(client)

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._publisher.close()
        self._access_log.close()
        if self._service.capture:
            self._service.capture.close()
        self._service.admission.close()
        if self._shared:
            self._shared.remove()

    def _load_service(self, model: common.LoadingModel) -> Service:
        # An edited `preprocessing` must see every request. `ensemble_unary` saves a tokenizer's memory.
        processor, preprocessor = None, None
        if model.decoupled and not model.is_edited(model.names.preprocessing):
            processor = model.load_processor()
            preprocessor, postprocessor = processor.preprocessor, processor.postprocessor
        else:
            postprocessor = model.postprocessor_for(model.load_checkpoint())
        engine = model.siblings.get(model.names.engine)
        runs_our_engine = engine is not None and engine.imports_our_adapter()
        admission = Admission(model.settings.max_requests)
        if model.decoupled:
            try:
                self._shared = self._share(model, processor, runs_our_engine)
                admission = Admission(model.settings.max_requests, self._shared.in_flight)
            except OSError as error:
                log.info("A gateway will go through ensemble, which has no temporary folder to share (%s).", error)
        client = EngineClient(self._server.client, runs_our_engine, model.settings.lora, model.names, self._server.pid)
        return Service(
            model.settings, client, admission, postprocessor, preprocessor, self._notices, self._capture_path
        )

    def _share(self, model: common.LoadingModel, processor: Processor | None, runs_our_engine: bool) -> SharedFolder:
        state = EnsembleState(
            repository=str(model.repository.absolute()),
            parameters=model.parameters,
            edited=[name for name in (model.names.preprocessing, model.name) if model.is_edited(name)],
            fingerprint=fingerprint(processor.preprocessor, processor.plugins) if processor else "",
            runs_our_engine=runs_our_engine,
            triton_pid=self._server.pid,
            notices_folder=self._notices.folder,
            capture=self._capture_path,
        )
        return SharedFolder.create(state)

    def _take(self, request: Any, client: Client) -> None:
        """Reads a request on Triton's thread, and hands it to the loop."""
        client.origin = common.origin_of(request)
        parameters = common.parameters_of(request)
        client.question = question_in(parameters)
        if isinstance(client.question, Identify):
            identity = Identity(self._server.name, str(self._shared.path) if self._shared else "")
            client.responder.finish({"text_output": tensors.strings([json.dumps(vars(identity))])})
            return
        common.check_parameters(parameters)
        inputs = common.inputs_of(request)
        passed = {name: inputs.pop(name) for name in _PASSED_THROUGH & inputs.keys()}
        rows = common.rows_with_carried(inputs, parameters)
        if not self._decoupled and any(row.get("stream") for row in rows):
            raise RequestError("ensemble_unary cannot stream. Send stream to the model ensemble.", "unsupported")
        client.prompts = len(rows)
        self._loop.call_soon_threadsafe(self._start, client, rows, passed)

    def _start(self, client: Client, rows: list[dict[str, Any]], passed: dict[str, Array]) -> None:
        self._clients.open.add(client)
        client.task = self._loop.create_task(self._serve(client, rows, passed))
        client.task.add_done_callback(lambda _: self._end(client))

    def _end(self, client: Client) -> None:
        self._clients.open.discard(client)
        self._log(client)

    def _log(self, client: Client) -> None:
        # A gateway logs its own requests.
        if client.question is None:
            client.entry.id = client.origin.request_id
            self._access_log.add(client.entry)

    async def _serve(self, client: Client, rows: list[dict[str, Any]], passed: dict[str, Array]) -> None:
        try:
            if isinstance(client.question, CheckHealth):
                await self._service.engine.check_health()
                client.responder.finish({"text_output": tensors.strings([""])})
                return
            origin.current.set(client.origin)
            origin.set_key_name(common.key_name_in(client.question))
            service = self._service if common.is_counted(client.question) else self._service.uncounted()
            closing = await service.serve(rows, partial(self._clients.emit, client), passed, client.wants_details)
            if rows[0].get("stream"):
                self._clients.finish_stream(client, closing)
            else:
                self._clients.finish_whole(client, closing)
        except Exception as error:
            self._clients.fail(client, error)

    def _run_periodic_tasks(self) -> None:
        self._clients.poll_quiet_clients()
        self._service.fail_on_fault()

    async def _shut_down(self) -> None:
        for client in list(self._clients.open):
            self._clients.fail(client, EngineError(SHUTTING_DOWN))
        self._server.client.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class OwnServer:
    def __init__(self, model: LoadingModel) -> None:
        self._model = model
        parent = psutil.Process(os.getppid())
        self.name = f"{socket.gethostname()}-{parent.pid}-{os.stat(f'/proc/{parent.pid}/ns/pid').st_ino}"
        self.pid = parent.pid
        address = model.settings.grpc_address or _address_in(parent.cmdline())
        self.client = TritonClient(address, _ADVICE, self._check_server)

    async def _check_server(self, client: TritonClient) -> None:
        """The address may be only a guess, and another Triton there would answer with another model's ids."""
        identity = await identify(client, self._model.name, self._model.decoupled)
        if identity is None or identity.server != self.name:
            raise EngineError(f"The gRPC port at {client.address} belongs to another server. {_ADVICE}")


def _address_in(command: list[str]) -> str:
    """From the command line of `tritonserver`, or of NVIDIA's OpenAI front end, which embeds it."""
    flags = read_flags(command)
    if parse_boolean(flags.get("--allow-grpc", "")) is False:
        raise TritokError("ensemble reaches the engine over gRPC. Remove --allow-grpc=false, or use --no-streaming.")
    port = flags.get("--kserve-grpc-port", "8001")
    return str(Endpoints().overridden_by([f"--grpc-port={port}", *command]).grpc)
