"""Fetches a media URL from an allowed host, within limits of time, size and redirects."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from tritok.contract.values import over_limit
from tritok.errors import RequestError, show
from tritok.settings import Settings

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 3


def too_large(size: object, settings: Settings) -> RequestError:
    return over_limit("The size in bytes of the request's media", size, settings.max_media_bytes, "--max-media-bytes")


def fetch(where: str, url: str, room: int, settings: Settings) -> bytes:
    """The file, if it has at most `room` bytes."""
    deadline = time.monotonic() + settings.max_fetch_seconds
    try:
        for _ in range(_MOST_REDIRECTS + 1):
            with _get(where, urlsplit(url), deadline, settings) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(where, response, room, settings)
            url = urljoin(url, location)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
            raise RequestError(
                f"Fetching {where} took over the limit of {settings.max_fetch_seconds:g} seconds. "
                "Send a data URL, or raise --max-fetch-seconds.",
                "limit",
            ) from None
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RequestError(f"{where} cannot be fetched ({reason}). Check the URL, or send a data URL.") from None
    raise RequestError(f"{where} redirects more than {_MOST_REDIRECTS} times. Give the final URL.", "limit")


def _body(where: str, response: http.client.HTTPResponse, room: int, settings: Settings) -> bytes:
    if response.status != 200:
        raise RequestError(f"{where} cannot be fetched: its server answered {response.status}. Check the URL.")
    if (response.length or 0) > room:
        raise too_large(settings.max_media_bytes - room + (response.length or 0), settings)
    data = response.read(room + 1)
    if len(data) > room:
        raise too_large(f"at least {settings.max_media_bytes + 1}", settings)
    if response.length:
        raise http.client.IncompleteRead(b"")
    return data


@contextlib.contextmanager
def _get(where: str, url: SplitResult, deadline: float, settings: Settings) -> Iterator[http.client.HTTPResponse]:
    if url.scheme not in _PORTS or not url.hostname or "@" in url.netloc:
        raise RequestError(f"{where} leads to a URL that is not plain http or https. Send a data URL.")
    host, port = url.hostname, url.port or _PORTS[url.scheme]
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(_connect(_addresses(where, host, port, settings), port, deadline))
        # A socket's timeout starts again with every byte, so only a watchdog ends a server that trickles.
        watchdog = threading.Timer(_left(deadline), _hang_up, [stack.enter_context(link.dup())])
        watchdog.start()
        stack.callback(watchdog.cancel)
        if url.scheme == "https":
            link = stack.enter_context(ssl.create_default_context().wrap_socket(link, server_hostname=host))
        connection = http.client.HTTPConnection(host, port)
        connection.sock = link
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/?:@!$&'()*+,;=[]")
        connection.request("GET", target, headers={"Host": url.netloc, "User-Agent": "tritok", "Accept": "*/*"})
        yield stack.enter_context(connection.getresponse())
        _left(deadline)


def _addresses(where: str, host: str, port: int, settings: Settings) -> list[str]:
    """A host that the operator named may be anywhere. One that only fits a wildcard must be public."""
    entries = {entry.strip().lower() for entry in settings.allowed_media_hosts.split(",")}
    bracketed = f"[{host}]" if ":" in host else host
    forms = (host, bracketed, f"{bracketed}:{port}")
    named = not entries.isdisjoint(forms)
    endings = tuple(entry[1:] for entry in entries if entry == "*" or entry.startswith("*."))
    if not named and not any(form.endswith(endings) for form in forms):
        raise RequestError(
            f"{where} leads to the host {show(host)}, which is not allowed. "
            "Send a data URL, or name the host in --allowed-media-hosts."
        )
    addresses = [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not named and not all(map(_is_public, addresses)):
        raise RequestError(
            f"{where} leads to the host {show(host)}, whose address is private, so a wildcard does not allow it. "
            "Name the host itself in --allowed-media-hosts."
        )
    return addresses


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_global


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """To an address that was checked: a second look-up could give another."""
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            link = socket.create_connection((address, port), _left(deadline) / 2)
            link.settimeout(None)
            return link
    return socket.create_connection((addresses[-1], port), _left(deadline))


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
