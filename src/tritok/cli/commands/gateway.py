"""`tritok gateway`: serves OpenAI's and Anthropic's APIs for a running Triton."""

import argparse
import asyncio
import logging
import os
import re
import signal
import sys
from importlib.util import find_spec
from typing import Any

from tritok.cli.options import STORE_FLAG, STORE_VARIABLE, add_key_options, file_path, hide_keys, positive, read_keys
from tritok.errors import TritokError
from tritok.gateway.tls import Certificate
from tritok.serving import access_log
from tritok.settings import MIB
from tritok.triton.launcher.endpoints import Address, check_ports

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        metavar="HOST:PORT",
        type=_address,
        default="127.0.0.1:8001",
        help="Triton's gRPC address (default: %(default)s)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=positive(int, 65535), default=9000, help="default: %(default)s")
    add_key_options(parser)
    add_shared_options(parser)
    parser.add_argument(
        "--max-body-bytes",
        metavar="N",
        type=positive(int),
        default=os.environ.get("TRITOK_MAX_BODY_BYTES") or 48 * MIB,
        help="the largest request (default: 48 MiB; or set TRITOK_MAX_BODY_BYTES)",
    )


def add_shared_options(parser: Any) -> None:
    """Adds the options that `serve` has too, to a parser or to one of its groups."""
    parser.add_argument(
        "--tls-cert", metavar="FILE", type=file_path, help="serve HTTPS, with this PEM certificate chain"
    )
    parser.add_argument("--tls-key", metavar="FILE", type=file_path, help="the private key of --tls-cert")
    parser.add_argument(
        "--served-model-name",
        metavar="NAME",
        default=os.environ.get("TRITOK_SERVED_MODEL_NAME", ""),
        help="the model's name on the gateway, if not the checkpoint's (or set TRITOK_SERVED_MODEL_NAME)",
    )
    parser.add_argument(
        "--allowed-origins",
        metavar="ORIGINS",
        type=_origins,
        default=os.environ.get("TRITOK_ALLOWED_ORIGINS", ""),
        help="comma-separated origins whose web pages may call the gateway, or * (or set TRITOK_ALLOWED_ORIGINS)",
    )
    parser.add_argument(
        "--access-log",
        metavar="{" + ",".join(access_log.FORMS) + "}",
        type=_log_form,
        default=os.environ.get(access_log.VARIABLE) or "text",
        help=f"the form of the line for each request, on standard error (default: text; or set {access_log.VARIABLE})",
    )
    parser.add_argument(
        "--gateway-workers",
        metavar="N",
        type=positive(int, 256),
        default=os.environ.get("TRITOK_GATEWAY_WORKERS") or 1,
        help="the gateway's processes; each can use one core (default: 1; or set TRITOK_GATEWAY_WORKERS)",
    )
    parser.add_argument(
        STORE_FLAG,
        metavar="URL",
        type=_store_url,
        default=os.environ.get(STORE_VARIABLE) or None,
        help=f"a Valkey or Redis in which gateways share stored responses, as redis://HOST (or set {STORE_VARIABLE})",
    )
    parser.add_argument(
        "--drain-seconds",
        metavar="N",
        type=positive(int),
        default=30,
        help="how long requests may run after SIGTERM (default: %(default)s)",
    )


def shared_options(options: argparse.Namespace) -> list[str]:
    """The store's URL is not among them. Like the keys, it goes through the environment."""
    files = {"--api-keys": options.api_keys, "--tls-cert": options.tls_cert, "--tls-key": options.tls_key}
    return [
        *(f"{flag}={path}" for flag, path in files.items() if path),
        f"--served-model-name={options.served_model_name}",
        f"--allowed-origins={','.join(options.allowed_origins)}",
        f"--access-log={options.access_log}",
        f"--gateway-workers={options.gateway_workers}",
        f"--drain-seconds={options.drain_seconds}",
    ]


def _log_form(text: str) -> str:
    """argparse would not check a default against `choices`."""
    if text not in access_log.FORMS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(access_log.FORMS)}")
    return text


def _origins(text: str) -> list[str]:
    origins = [origin.rstrip("/").lower() for origin in text.replace(",", " ").split()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\"'*]+", origin):
            raise argparse.ArgumentTypeError(f"{origin!r} is no origin, such as https://example.org:8443")
    return origins


def _store_url(text: str) -> str:
    """The error does not repeat it, since it may hold a password."""
    if not re.match(r"(rediss?|valkeys?|unix)://", text):
        raise argparse.ArgumentTypeError(
            "the URL must start with redis://, rediss://, valkey://, valkeys:// or unix://"
        )
    return text


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:grpc://|http://)?((?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5}))/?", text)
    if not match or not 0 < int(match[2]) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8001")
    return match[1]


def check_installed() -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise TritokError(
            "The gateway needs starlette, uvicorn and prometheus-client. Install tritok's `openai` extra."
        )


def check_files(options: argparse.Namespace) -> None:
    """Refuses a file that the gateway would, before a model is loaded for it."""
    if options.api_keys:
        from tritok.gateway.keys import ApiKeys

        ApiKeys(path=options.api_keys)
    _certificate(options)


def _certificate(options: argparse.Namespace) -> Certificate | None:
    if not options.tls_cert and not options.tls_key:
        return None
    if not options.tls_cert or not options.tls_key:
        options.parser.error("--tls-cert and --tls-key go together; give both")
    return Certificate(options.tls_cert, options.tls_key)


def check_store(url: str | None) -> None:
    if not url:
        return
    if not find_spec("redis"):
        raise TritokError(f"{STORE_FLAG} needs the package redis. Install tritok's `store` extra.")
    from tritok.gateway.store import check_storage

    asyncio.run(check_storage(url))


def run(options: argparse.Namespace) -> None:
    check_installed()
    keys = read_keys(options)
    hide_keys(keys, options.store)
    check_store(options.store)
    # Uvicorn lets running requests finish, and then raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from starlette.types import ASGIApp

    from tritok.gateway import metrics, server
    from tritok.gateway.app import make_app
    from tritok.gateway.keys import ApiKeys
    from tritok.gateway.middleware import with_outer_layers

    # Triton's models have said all that there is to say about the checkpoint.
    logging.getLogger("tritok.checkpoint").setLevel(logging.ERROR)
    address = Address(options.host, options.port)
    check_ports({"--port": address})

    api_keys = ApiKeys(keys, options.api_keys)

    def make_whole_app(cutoffs: server.Cutoffs) -> ASGIApp:
        routes = make_app(
            options.url, api_keys, options.served_model_name, options.max_body_bytes, cutoffs, options.store
        )
        return with_outer_layers(routes, options.allowed_origins, access_log.AccessLog(options.access_log))

    certificate = _certificate(options)
    log.info(
        "The gateway is at %s://%s/v1, for Triton at %s.", "https" if certificate else "http", address, options.url
    )
    plan = server.Plan(
        make_whole_app, options.host, options.port, options.drain_seconds, options.gateway_workers, certificate
    )
    with metrics.shared_by_workers(options.gateway_workers):
        server.run(plan)
