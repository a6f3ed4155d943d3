"""A health check that does real work, because Triton stays "ready" when a Python model has died or hangs."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any
from urllib.parse import SplitResult, urlsplit

from tritok.cli.options import Subcommands, add_command, positive
from tritok.contract import PREPROCESSING
from tritok.errors import TritokError, one_line
from tritok.model_sets import USUAL, ModelSet, set_of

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
    for names in _loaded_sets(url, timeout):
        beams = _beam_width(names.preprocessing, url, timeout)
        _encode(names.preprocessing, url, timeout, beams)
        if options.generate:
            _generate(names.ensemble, url, timeout, beams)
    if options.openai_url:
        _ask("The gateway", options.openai_url, "/health", timeout)
    print("Healthy.")


def _loaded_sets(url: SplitResult, timeout: float) -> list[ModelSet]:
    """The one with the usual names, unless Triton lists others."""
    from tritok.live.connection import call

    index = call("Triton", url, "/v2/repository/index", timeout, {"ready": True}).json()
    if not isinstance(index, list):
        return [USUAL]
    ready = [entry["name"] for entry in index if isinstance(entry, dict) and isinstance(entry.get("name"), str)]
    sets = []
    for name in dict.fromkeys(ready):
        names = set_of(name, ready)
        # Any other model may have `preprocessing` in its name.
        if name == PREPROCESSING or (name == names.preprocessing and _is_ours(name, url, timeout)):
            sets.append(names)
    return sets or [USUAL]


def _parameters(model: str, url: SplitResult, timeout: float) -> dict[str, Any]:
    return dict(_ask(model, url, f"/v2/models/{model}/config", timeout).get("parameters", {}))


def _is_ours(model: str, url: SplitResult, timeout: float) -> bool:
    return "tritok_format" in _parameters(model, url, timeout)


def _beam_width(model: str, url: SplitResult, timeout: float) -> int:
    """The width that every request must have."""
    parameters = _parameters(model, url, timeout)
    if "llm_args" not in parameters:
        return 1
    from tritok.guard.llm_args import fixed_beam_width

    return fixed_beam_width(parameters["llm_args"]["string_value"])


def _encode(model: str, url: SplitResult, timeout: float, beams: int) -> None:
    inputs = list(_ENCODE["inputs"])
    if beams > 1:
        inputs.append({"name": "BEAM_WIDTH", "datatype": "INT32", "shape": [1, 1], "data": [beams]})
    match _ask(model, url, f"/v2/models/{model}/infer", timeout, _ENCODE | {"inputs": inputs}):
        case {"outputs": [{"name": "INPUT_ID", "data": [int(), *_]}]}:
            pass
        case _:
            raise TritokError(f"{model} at {url.netloc} gave no token ids. Is that Triton's HTTP port?")


def _generate(model: str, url: SplitResult, timeout: float, beams: int) -> None:
    request = _GENERATE | {"beam_width": beams}
    if "text_output" not in _ask(model, url, f"/v2/models/{model}/generate", timeout, request):
        raise TritokError(f"{model} at {url.netloc} gave no text_output. See the server's log.")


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
