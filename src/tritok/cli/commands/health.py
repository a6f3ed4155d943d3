"""A health check that does real work, because Triton stays "ready" when a Python model has died or hangs."""

from __future__ import annotations

import argparse
import contextlib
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


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "health", "check that a running server can tokenise", run)
    parser.add_argument(
        "--url", type=address, default="127.0.0.1:8000", help="Triton's HTTP address (default: %(default)s)"
    )
    parser.add_argument("--openai-url", metavar="URL", type=address, help="also check the gateway at this address")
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


def address(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and url.path in ("", "/", "/v1", "/v1/"):
            return url
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT or http://HOST:PORT")


def _ask(who: str, url: SplitResult, path: str, timeout: float, body: object = None) -> dict[str, Any]:
    """The JSON object of a good answer, or an empty one."""
    from tritok.live.connection import call

    response = call(who, url, path, timeout, body)
    reply = response.json_object()
    # A decoupled model can report an error under status 200.
    if response.status == 200 and "error" not in reply:
        return reply

    from tritok.guard.diagnose import explain
    from tritok.triton.quirks import bare_error

    error = str(reply.get("error") or response.reason)
    advice = explain(error)
    reason = one_line(bare_error(error).removesuffix(advice), 300)
    if advice:
        reason = f"{reason.rstrip('.')}. {advice}"
    raise TritokError(f"{who} at {url.netloc} is not healthy (status {response.status}): {reason}")
