"""`tritok encode`: shows the ids that the engine would get, or their text."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from tritok.checkpoint.files import read_bytes
from tritok.cli.options import MODEL_HELP, add_settings, settings_of
from tritok.contract.fields import Row
from tritok.contract.media_tensor import unpack
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError
from tritok.gateway.errors import ApiError, as_api_error
from tritok.gateway.protocols.anthropic import read_count_tokens
from tritok.gateway.protocols.openai_requests import read_chat, read_completion
from tritok.gateway.protocols.responses import read_response
from tritok.postprocessing.tokens import raw_text
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import rows_of_body
from tritok.processor import Processor
from tritok.serving.tensors import engine_input, pad_rows
from tritok.support.parsing import decode_text
from tritok.training.examples import IGNORED, for_training

_BACKGROUNDS = ("48;5;153;30", "48;5;222;30", "48;5;157;30", "48;5;218;30")
_CONTROL = "1;97;48;5;90"
_LABELLED, _IGNORED = "1;30;42", "30;47"
_READERS = {
    "chat": read_chat,
    "completions": read_completion,
    "responses": read_response,
    "messages": read_count_tokens,
}
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("text", metavar="TEXT", nargs="?", help="a text_input; - is standard input")
    parser.add_argument("--request", metavar="FILE", help="a body for /generate, or for --api; - is standard input")
    parser.add_argument("--api", choices=_READERS, help="the gateway's API that --request is for")
    parser.add_argument("--text", dest="as_text", action="store_true", help="print the prompt as text")
    parser.add_argument("--json", action="store_true", help="print JSON, with a 2-D input_ids")
    parser.add_argument("--labels", action="store_true", help="show the ids and labels that the collator trains on")
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    if (options.text is None) == (options.request is None):
        options.parser.error("give either TEXT or --request FILE")
    if options.api and options.request is None:
        options.parser.error("--api needs --request FILE")
    if options.as_text and (options.json or options.labels):
        options.parser.error("--text cannot be used with --json or --labels")

    if not options.api:
        _show(rows_of_body(_body(options)), options)
        return
    client_names = {}
    try:
        asked = _READERS[options.api](_read(options.request).encode())
        client_names = asked.client_names
        _show(asked.rows, options)
    except (ApiError, RequestError) as error:
        # In the words that the gateway would use.
        raise RequestError(str(as_api_error(error, client_names))) from None


def _show(rows: Sequence[Row], options: argparse.Namespace) -> None:
    processor = Processor(settings_of(options))
    preprocessor = processor.preprocessor
    if options.labels:
        _show_labels(preprocessor, rows, options.json)
        return
    prompts = preprocessor.prepare(rows)
    for prompt in prompts:
        processor.guide_checker.check(prompt)
    if options.json:
        print(json.dumps(_as_json(prompts)))
        return
    if options.as_text:
        _show_text([raw_text(processor.postprocessor.vocabulary, prompt.ids.tolist()) for prompt in prompts])
        return
    for prompt in prompts:
        print(_coloured(prompt.ids.tolist(), preprocessor))
        for name, array in _media_shapes(prompt).items():
            print(f"{name}: {array['dtype']} {array['shape']}")
        print(f"{len(prompt.ids)} tokens; end_id {prompt.end_id}, pad_id {prompt.pad_id}")


def _show_text(texts: Sequence[str]) -> None:
    """A file or a pipe gets exactly the prompt. On a terminal, no character of it may act as a command."""
    text = "\n".join(texts)
    if sys.stdout.isatty():
        print(_TERMINAL_CONTROLS.sub(lambda control: repr(control[0])[1:-1], text))
    else:
        sys.stdout.buffer.write(text.encode())


def _read(source: str) -> str:
    try:
        return decode_text(sys.stdin.buffer.read() if source == "-" else read_bytes(Path(source)))
    except UnicodeDecodeError as error:
        raise RequestError(f"{_name(source)} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None


def _name(source: str) -> str:
    return "Standard input" if source == "-" else source


def _body(options: argparse.Namespace) -> Any:
    if options.text == "-":
        return {"text_input": _read("-")}
    if options.request is None:
        # In an ASCII locale, Python leaves an argument's other bytes undecoded.
        return {"text_input": options.text.encode(errors="surrogateescape").decode(errors="surrogateescape")}
    try:
        return json.loads(_read(options.request))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{_name(options.request)} is not valid JSON: {error}. It must hold one object.") from None


def _as_json(prompts: list[Prompt]) -> dict[str, Any]:
    """Word lists and ids in the engine's layouts. The ends and limit are the first prompt's."""
    names = ("input_ids", "input_lengths", "stop_words_list", "bad_words_list")
    first = prompts[0]
    return {name: engine_input(name, prompts).tolist() for name in names} | {
        "end_id": first.end_id,
        "pad_id": first.pad_id,
        "stop_ids": first.stop_ids,
        "max_tokens": first.reply.max_tokens,
        **({"media": list(map(_media_shapes, prompts))} if any(prompt.media for prompt in prompts) else {}),
    }


def _media_shapes(prompt: Prompt) -> dict[str, Any]:
    arrays = unpack(prompt.media)[0] if prompt.media else {}
    return {name: {"dtype": str(array.dtype), "shape": list(array.shape)} for name, array in sorted(arrays.items())}


def _show_labels(preprocessor: Preprocessor, rows: Sequence[Row], as_json: bool) -> None:
    examples = [for_training(preprocessor, request) for request in preprocessor.validator.validate(rows)]
    if as_json:
        ids = pad_rows([example.ids for example in examples], [preprocessor.checkpoint.ids.pad.value] * len(rows))
        labels = pad_rows([example.target for example in examples], [IGNORED] * len(rows))
        lengths = [[len(example.ids)] for example in examples]
        print(json.dumps({"input_ids": ids.tolist(), "input_lengths": lengths, "labels": labels.tolist()}))
        return
    for example in examples:
        labelled = (example.target != IGNORED).tolist()
        print(_coloured(example.ids.tolist(), preprocessor, labelled))
        print(f"{len(labelled)} tokens; {sum(labelled)} labelled, shown {'in green' if _colour() else 'in [brackets]'}")


def _colour() -> bool:
    return "FORCE_COLOR" in os.environ or (sys.stdout.isatty() and "NO_COLOR" not in os.environ)


def _coloured(ids: list[int], preprocessor: Preprocessor, labelled: list[bool] | None = None) -> str:
    """A run of media placeholders is shown once, with its length."""
    tokenizer, colour = preprocessor.tokenizer, _colour()
    control = {token.id for token in tokenizer.added.values() if token.is_control}
    media = preprocessor.encoder.media
    anchor = media.anchor if media else None
    cells = []
    for _, run in groupby(enumerate(ids), lambda pair: -1 if pair[1] == anchor else pair[0]):
        (n, token), *rest = run
        text, number = repr(tokenizer.decode([token])), f"{token}x{len(rest) + 1}" if rest else token
        style = _CONTROL if token in control else _BACKGROUNDS[n % len(_BACKGROUNDS)]
        if labelled:
            style = _LABELLED if labelled[n] else _IGNORED
        if colour:
            cells.append(f"\x1b[{style}m{text[1:-1]}\x1b[0;2m{number}\x1b[0m")
        else:
            cells.append(f"[{text}:{number}]" if labelled and labelled[n] else f"{text}:{number}")
    return " ".join(cells)
