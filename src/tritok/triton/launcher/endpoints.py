"""Where Triton listens, and where a client on the same machine reaches it."""

from __future__ import annotations

import errno
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from tritok.errors import TritokError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def local_host(self) -> str:
        return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> SplitResult:
        return urlsplit(f"http://{self}")

    def __str__(self) -> str:
        """`HOST:PORT`, for a client on this machine."""
        if ":" in self.local_host:
            return f"[{self.local_host}]:{self.port}"
        return f"{self.local_host}:{self.port}"


@dataclass(frozen=True)
class Endpoints:
    http: Address = Address(LOOPBACK, 8000)
    grpc: Address = Address(LOOPBACK, 8001)
    metrics: Address = Address(LOOPBACK, 8002)

    def triton_arguments(self) -> list[str]:
        arguments = []
        for name, address in vars(self).items():
            host = address.host
            if ":" in host and name == "grpc":
                host = f"[{host}]"
            elif ":" in host:
                host = f"ipv6:{host}"
            arguments += [f"--{name}-address={host}", f"--{name}-port={address.port}"]
        return arguments

    def overridden_by(self, arguments: Sequence[str]) -> Endpoints:
        """Where Triton listens if these arguments of its own come last."""
        flags = read_flags(arguments)
        addresses = {}
        for name, address in vars(self).items():
            host = flags.get(f"--{name}-address", address.host).removeprefix("ipv6:").strip("[]")
            port = flags.get(f"--{name}-port", "")
            addresses[name] = Address(host, int(port) if port.isdecimal() else address.port)
        return Endpoints(**addresses)


def read_flags(arguments: Sequence[str]) -> dict[str, str]:
    """The value of each flag of a command line, written as `--flag=value` or `--flag value`."""
    flags = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if not equals:
            value = following
        flags[name] = value
    return flags


def check_ports(addresses: Mapping[str, Address]) -> None:
    """Raises `TritokError` unless a server can listen at each address. The keys are the ports' flags."""
    for flag, address in addresses.items():
        host, port = address.host, address.port
        if twins := [other for other in addresses if other != flag and addresses[other].port == port]:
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
