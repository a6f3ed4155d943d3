from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritok.checkpoint.files import decode_text, read_bytes
from tritok.cli.options import MODEL_HELP, Subcommands, add_command, add_settings, settings_of
from tritok.errors import RequestError

if TYPE_CHECKING:
    from tritok.checkpoint.vocab import Tokenizer
    from tritok.plan import Prompt

_BACKGROUNDS = ("48;5;153;30", "48;5;222;30", "48;5;157;30", "48;5;218;30")
_CONTROL = "1;97;48;5;90"


def register(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "encode", "show the ids that the engine would get", run)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("text", metavar="TEXT", nargs="?", help="a text_input; - is standard input")
    parser.add_argument("--request", metavar="FILE", help="a /generate body; - is standard input")
    parser.add_argument("--json", action="store_true", help="print JSON, with a 2-D input_ids")
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    if (options.text is None) == (options.request is None):
        options.parser.error("give either TEXT or --request FILE")
    from tritok.preprocessing.pipeline import Preprocessor
    from tritok.preprocessing.request import rows_of_body
    from tritok.triton.deployment import engine_capacity

    rows = rows_of_body(_body(options))
    settings = settings_of(options)
    preprocessor = Preprocessor(settings, engine_capacity(settings))
    prompts = preprocessor.prepare(rows)
    if options.json:
        print(json.dumps(_as_json(prompts)))
        return
    for prompt in prompts:
        print(_coloured(prompt, preprocessor.tokenizer))
        print(f"{len(prompt.ids)} tokens; end_id {prompt.options['end_id']}, pad_id {prompt.options['pad_id']}")


def _read(source: str) -> str:
    try:
        return decode_text(sys.stdin.buffer.read() if source == "-" else read_bytes(Path(source)))
    except UnicodeDecodeError as error:
        raise RequestError(f"{_name(source)} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None


def _name(source: str) -> str:
    return "Standard input" if source == "-" else source


def _body(options: argparse.Namespace) -> Any:
    if options.request is None:
        return {"text_input": _read("-") if options.text == "-" else options.text}
    try:
        return json.loads(_read(options.request))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{_name(options.request)} is not valid JSON: {error}. It must hold one object.") from None


def _as_json(prompts: list[Prompt]) -> dict[str, Any]:
    """Word lists and ids in the engine's layouts. The ends and limit are the first prompt's."""
    from tritok.triton.tensors import engine_input

    names = ("input_ids", "input_lengths", "stop_words_list", "bad_words_list")
    first = prompts[0]
    return {name: engine_input(name, prompts).tolist() for name in names} | {
        "end_id": first.options["end_id"],
        "pad_id": first.options["pad_id"],
        "stop_ids": list(first.reply.stop_ids),
        "max_tokens": first.reply.max_tokens,
    }


def _coloured(prompt: Prompt, tokenizer: Tokenizer) -> str:
    colour = "FORCE_COLOR" in os.environ or (sys.stdout.isatty() and "NO_COLOR" not in os.environ)
    control = {token.id for token in tokenizer.added.values() if token.is_control}
    cells = []
    for n, token in enumerate(prompt.ids.tolist()):
        text = repr(tokenizer.decode([token]))
        if colour:
            style = _CONTROL if token in control else _BACKGROUNDS[n % len(_BACKGROUNDS)]
            cells.append(f"\x1b[{style}m{text[1:-1]}\x1b[0;2m{token}\x1b[0m")
        else:
            cells.append(f"{text}:{token}")
    return " ".join(cells)
