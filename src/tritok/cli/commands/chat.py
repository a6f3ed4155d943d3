"""`tritok chat`: talks to a running server in the terminal."""

import argparse
import json
import queue
import re
import readline
import select
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from tritok.cli.options import positive
from tritok.contract.tensors import ENSEMBLE
from tritok.errors import RequestError, TritokError
from tritok.repository.read import role_of

_HELP = """\
/clear  forgets the conversation
/exit   leaves, as Ctrl-D does
/help   shows this
Ctrl-C stops a reply. Several lines that are pasted at once are one turn."""

# Every control character but a tab and a line break. With them, a reply could rewrite the screen or the clipboard.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Nobody types the next line this soon.
_PASTE_SECONDS = 0.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="127.0.0.1:8001", help="Triton's gRPC address (default: %(default)s)")
    parser.add_argument("--model", metavar="NAME", default="", help="one of several, as given to `init --name`")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", metavar="N", type=positive(int), default=512, help="default: %(default)s")
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: the checkpoint's)")


def run(options: argparse.Namespace) -> int:
    url = options.url.rpartition("://")[2].rstrip("/")
    client = triton.InferenceServerClient(url)
    try:
        model = _choose_model(client, options.model)
        streams = client.get_model_config(model, client_timeout=5).config.model_transaction_policy.decoupled
    except triton.InferenceServerException as error:
        raise TritokError(
            f"No ensemble answers at {url} ({error.status()}). Start `tritok serve`, and give its gRPC port, "
            "8001 by default, to --url."
        ) from None

    opening = []
    if options.system:
        opening = [{"role": "system", "content": options.system}]
    messages, failed = opening, False
    if sys.stdin.isatty():
        print("Ctrl-C stops a reply. Ctrl-D leaves. /help lists the commands.")
    for question in turns():
        command = question.strip()
        if command in ("/exit", "/quit", "/bye"):
            break
        if command in ("/clear", "/reset"):
            messages = opening
            continue
        if command in ("/help", "/?") or (sys.stdin.isatty() and re.fullmatch(r"/[a-z]+", command)):
            print(_HELP)
            continue
        turn = [*messages, {"role": "user", "content": question}]
        try:
            reply = _show(_ask(client, model, turn, options, streams))
        except RequestError as error:
            print(f"tritok: error: {as_text(str(error))}", file=sys.stderr)
            failed = True
            continue
        finally:
            client.stop_stream(cancel_requests=True)
        messages = [*turn, {"role": "assistant", "content": reply}]
    return int(failed and not sys.stdin.isatty())


def _choose_model(client: Any, asked: str) -> str:
    if not asked and client.is_model_ready(ENSEMBLE, client_timeout=5):
        return ENSEMBLE
    ready = [
        entry.name for entry in client.get_model_repository_index(client_timeout=5).models if entry.state == "READY"
    ]
    for name in (f"{asked}_{ENSEMBLE}", asked):
        if name in ready:
            return name
    ensembles = [name for name in ready if role_of(name) == ENSEMBLE]
    if not asked and len(ensembles) == 1:
        return str(ensembles[0])
    raise TritokError(f"Choose a model with --model. This server has {', '.join(ensembles) or 'no ensemble'}.")


def _show(results: Iterator[Any]) -> str:
    """Prints a reply as it comes, and returns its text."""
    reply, mark = "", ""
    try:
        for result in results:
            thought, text = _text(result, "reasoning_output"), _text(result, "text_output")
            if thought and sys.stdout.isatty():
                print(f"\x1b[2m{as_text(thought)}\x1b[0m", end="")
            print(as_text(text), end="", flush=True)
            reply += text
            if _text(result, "finish_reason") == "length":
                mark = "[The reply was cut at the token limit. For longer ones, raise --max-tokens.]"
    except KeyboardInterrupt:
        mark = "[Stopped.]"
    print(flush=True)
    if mark:
        print(mark, file=sys.stderr)
    return reply


def _text(result: Any, name: str) -> str:
    array = result.as_numpy(name)
    if array is None:
        return ""
    return str(array.item().decode())


def _ask(
    client: Any, model: str, messages: list[dict[str, str]], options: argparse.Namespace, stream: bool
) -> Iterator[Any]:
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
    client.async_stream_infer(model, inputs)
    while True:
        result, error = events.get()
        if error:
            raise RequestError(error.message())
        yield result
        if result.as_numpy("finish_reason") is not None:
            return


def as_text(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def turns() -> Iterator[str]:
    """From a pipe, each line is a turn. On a terminal, so is all that is pasted at once."""
    if sys.stdin.isatty():
        # Importing it gives `input` editing and history.

        readline.parse_and_bind("set enable-bracketed-paste on")
        readline.parse_and_bind("tab: self-insert")
    while True:
        try:
            turn = _read_turn()
        except EOFError:
            return
        if turn.strip():
            yield turn


def _read_turn() -> str:
    if not sys.stdin.isatty():
        return input()
    lines = [input("> ")]
    # For a terminal that does not mark a paste.
    while select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
        try:
            lines.append(input())
        except EOFError:
            break
    return "\n".join(lines)
