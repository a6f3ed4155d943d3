from __future__ import annotations

import argparse
import json
import queue
import sys
from collections.abc import Iterator
from typing import Any

from tritok.cli.options import Subcommands, add_command, positive
from tritok.errors import RequestError, TritokError


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "chat", "chat with a running server in the terminal", run)
    parser.add_argument("--url", default="127.0.0.1:8001", help="Triton's gRPC address (default: %(default)s)")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", metavar="N", type=positive(int), default=512, help="default: %(default)s")
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: the checkpoint's)")


def run(options: argparse.Namespace) -> int:
    import tritonclient.grpc as triton

    url = options.url.rpartition("://")[2].rstrip("/")
    client = triton.InferenceServerClient(url)
    try:
        streams = client.get_model_config("ensemble", client_timeout=5).config.model_transaction_policy.decoupled
    except triton.InferenceServerException as error:
        raise TritokError(
            f"No ensemble answers at {url} ({error.status()}). Start `tritok serve`, and give its gRPC port, "
            "8001 by default, to --url."
        ) from None

    messages = [{"role": "system", "content": options.system}] if options.system else []
    failed = False
    for question in _questions():
        turn, reply = [*messages, {"role": "user", "content": question}], ""
        try:
            for text in _ask(client, turn, options, streams):
                print(text, end="", flush=True)
                reply += text
        except KeyboardInterrupt:
            pass
        except RequestError as error:
            print(f"tritok: error: {error}", file=sys.stderr)
            failed = True
            continue
        finally:
            client.stop_stream(cancel_requests=True)
        print()
        messages = [*turn, {"role": "assistant", "content": reply}]
    return int(failed and not sys.stdin.isatty())


def _questions() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401  (Gives `input` editing and history.)

        print("Ctrl-C stops a reply. Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _ask(client: Any, messages: list[dict[str, str]], options: argparse.Namespace, stream: bool) -> Iterator[str]:
    import numpy as np
    import tritonclient.grpc as triton

    values = {
        "messages": ("BYTES", json.dumps(messages).encode()),
        "max_tokens": ("INT32", options.max_tokens),
        "temperature": ("FP32", options.temperature),
        "stream": ("BOOL", stream),
        "truncate": ("BOOL", True),
    }
    inputs = [
        triton.InferInput(name, [1, 1], kind).set_data_from_numpy(np.array([[value]], triton.triton_to_np_dtype(kind)))
        for name, (kind, value) in values.items()
        if value is not None
    ]
    events: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
    client.start_stream(lambda result, error: events.put((result, error)))
    client.async_stream_infer("ensemble", inputs)
    while True:
        result, error = events.get()
        if error:
            raise RequestError(error.message())
        if (thought := result.as_numpy("reasoning_output")) is not None and sys.stdout.isatty():
            print(f"\x1b[2m{thought.item().decode()}\x1b[0m", end="", flush=True)
        yield result.as_numpy("text_output").item().decode()
        if result.as_numpy("finish_reason") is not None:
            return
