"""A health check that does real work, because Triton stays "ready" when a Python model has died or hangs."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import Any
from urllib.parse import SplitResult, urlsplit

from tritok.cli.options import Subcommands, add_command, positive
from tritok.errors import TritokError, one_line

_TEXT = "a"
# NVIDIA's own preprocessing model takes this request too.
_ENCODE: dict[str, Any] = {
    "inputs": [
        {"name": "QUERY", "datatype": "BYTES", "shape": [1, 1], "data": [_TEXT]},
        {"name": "REQUEST_OUTPUT_LEN", "datatype": "INT32", "shape": [1, 1], "data": [1]},
    ],
    "outputs": [{"name": "INPUT_ID"}],
}
_GENERATE = {"text_input": _TEXT, "max_tokens": 1}
_MOST_BYTES = 1 << 20


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "health", "check that a running server can tokenise", run)
    parser.add_argument(
        "--url", type=_address, default="127.0.0.1:8000", help="Triton's HTTP address (default: %(default)s)"
    )
    parser.add_argument("--openai-url", metavar="URL", type=_address, help="also check the gateway at this address")
    parser.add_argument("--generate", action="store_true", help="also have the engine write one token")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive(float),
        default=10.0,
        help="how long to wait for each answer (default: %(default)g)",
    )


def run(options: argparse.Namespace) -> None:
    url, timeout = options.url, options.timeout
    _ask("Triton", url, "/v2/health/ready", timeout)
    beams = _beam_width(url, timeout)
    inputs = list(_ENCODE["inputs"])
    if beams > 1:
        inputs.append({"name": "BEAM_WIDTH", "datatype": "INT32", "shape": [1, 1], "data": [beams]})
    reply = _ask("preprocessing", url, "/v2/models/preprocessing/infer", timeout, _ENCODE | {"inputs": inputs})
    match reply:
        case {"outputs": [{"name": "INPUT_ID", "data": [int(), *_]}]}:
            pass
        case _:
            raise TritokError(f"preprocessing at {url.netloc} gave no token ids. Is that Triton's HTTP port?")
    if options.generate:
        _generate(url, timeout, beams)
    if options.openai_url:
        _ask("The gateway", options.openai_url, "/health", timeout)
    print("Healthy.")


def _beam_width(url: SplitResult, timeout: float) -> int:
    """The width that every request must have."""
    parameters = _ask("preprocessing", url, "/v2/models/preprocessing/config", timeout).get("parameters", {})
    if "llm_args" not in parameters:
        return 1
    from tritok.guard.llm_args import fixed_beam_width

    return fixed_beam_width(parameters["llm_args"]["string_value"])


def _generate(url: SplitResult, timeout: float, beams: int) -> None:
    request = _GENERATE | {"beam_width": beams}
    if "text_output" not in _ask("ensemble", url, "/v2/models/ensemble/generate", timeout, request):
        raise TritokError(f"ensemble at {url.netloc} gave no text_output. See the server's log.")


def _address(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and url.path in ("", "/", "/v1", "/v1/"):
            return url
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT or http://HOST:PORT")


def _ask(who: str, url: SplitResult, path: str, timeout: float, body: object = None) -> dict[str, Any]:
    """The JSON object of a good answer, or an empty one. Unlike urllib, http.client never goes through a proxy."""
    import http.client

    where = f"{who} at {url.netloc}"
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    try:
        with contextlib.closing(kind(url.hostname or "", url.port or kind.default_port, timeout=timeout)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None)
            response = connection.getresponse()
            content = response.read(_MOST_BYTES)
    except TimeoutError:
        raise TritokError(f"{where} did not answer in {timeout:g} s. It hangs or is overloaded.") from None
    except (http.client.HTTPException, ConnectionResetError, UnicodeError):
        raise TritokError(f"{where} gave no HTTP answer. Give its HTTP address, not the gRPC one.") from None
    except OSError as error:
        raise TritokError(
            f"{where} cannot be reached ({error.strerror or error}). It is still loading, has stopped, or is elsewhere."
        ) from None
    try:
        reply = json.loads(content)
    except ValueError:
        reply = None
    reply = reply if isinstance(reply, dict) else {}
    # A decoupled model can report an error under status 200.
    if response.status != 200 or "error" in reply:
        reason = one_line(str(reply.get("error") or response.reason), 300)
        raise TritokError(f"{where} is not healthy (status {response.status}): {reason}")
    return reply
