"""A health check that does real work, because Triton stays "ready" when a Python model has died or hangs."""

import argparse
import contextlib
from urllib.parse import SplitResult, urlsplit

from tritok.cli.options import positive
from tritok.triton.probe import Probe, TooSlowError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", type=address, default="127.0.0.1:8000", help="Triton's HTTP address (default: %(default)s)"
    )
    parser.add_argument("--openai-url", metavar="URL", type=address, help="also check the gateway at this address")
    parser.add_argument("--generate", action="store_true", help="also have the engine write a token, unless it is busy")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive(float),
        default=10.0,
        help="how long to wait for each answer (default: %(default)g)",
    )


def run(options: argparse.Namespace) -> None:
    triton = Probe(options.url, options.timeout)
    triton.ask("Triton", "/v2/health/ready")
    for names in triton.loaded_sets():
        triton.check_encoding(names)
        triton.check_remote_engine(names.engine)
        triton.check_ensemble(names)
        if options.generate:
            before = triton.progress(names)
            try:
                triton.check_generation(names)
            except TooSlowError:
                # The request may only be waiting behind others.
                if triton.progress(names) <= before:
                    raise
    if options.openai_url:
        Probe(options.openai_url, options.timeout).ask("The gateway", "/health")
    print("Healthy.")


def address(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and url.path in ("", "/", "/v1", "/v1/"):
            return url
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT or http://HOST:PORT")
