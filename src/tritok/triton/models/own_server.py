"""Finds the Triton that runs this model, so that `ensemble` can call the other models over its gRPC port."""

from __future__ import annotations

import os
import socket

import psutil

from tritok.errors import EngineError, TritokError
from tritok.serving.engine_client.triton import TritonClient
from tritok.serving.sharing import identify
from tritok.support.parsing import parse_boolean
from tritok.triton.launcher.endpoints import Endpoints, read_flags
from tritok.triton.models.common import Model

_ADVICE = (
    "ensemble reaches the engine through its own Triton's gRPC port. Turn that on (in NVIDIA's OpenAI front end, with "
    "--enable-kserve-frontends), name it with `tritok init --grpc-address`, or use --no-streaming."
)


class OwnServer:
    def __init__(self, model: Model) -> None:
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
