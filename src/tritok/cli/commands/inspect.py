"""`tritok inspect`: shows what is resolved from a checkpoint, and from which file."""

import argparse
import json
from typing import Any

from tritok.checkpoint.reply_format import FoundFormat
from tritok.cli.options import MODEL_HELP, add_settings, settings_of
from tritok.formats.samples import read_turn
from tritok.preprocessing.engine import engine_capacity
from tritok.processor import Processor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_settings(parser)


def run(options: argparse.Namespace) -> None:
    settings = settings_of(options)
    engine = engine_capacity(settings)
    preprocessor = Processor(settings).preprocessor
    checkpoint, tokenizer, capacity = preprocessor.checkpoint, preprocessor.tokenizer, preprocessor.capacity
    ids, template = checkpoint.ids, checkpoint.template
    modality, found = checkpoint.modality, preprocessor.reply_format
    layout = (modality and modality.plain) or checkpoint.layout
    chat_source = template.source if template else f"built-in {layout} layout" if layout else None
    limits = "the engine" if engine else checkpoint.window.source
    generation = "generation_config.json"
    # Key -> value, and where it came from.
    report: dict[str, tuple[Any, str]] = {
        "folder": (str(checkpoint.folder.path), ""),
        "family": (tokenizer.family.name, tokenizer.source),
        "encoder": (tokenizer.encoder, ""),
        "tokenizer_size": (tokenizer.size, tokenizer.source),
        "vocab_size": (capacity.vocab_size, "the engine" if engine else "config.json, else the tokenizer"),
        "chat_format": (checkpoint.chat_format, generation if checkpoint.chat_format else ""),
        "chat_template": (chat_source, ""),
        "media": (
            modality and {"family": modality.name, "kind": modality.kind, "mm_processor_kwargs": [*modality.options]},
            "config.json" if modality else "",
        ),
        "prefix_ids": (list(tokenizer.prefix), tokenizer.source),
        "end_id": (ids.end.value, ids.end.source),
        "pad_id": (ids.pad.value, ids.pad.source),
        "stop_ids": (checkpoint.stop_ids, "; ".join(f"{stop.value}: {stop.source}" for stop in ids.stops)),
        "max_input_tokens": (
            capacity.max_input,
            "--max-input-tokens" if settings.max_input_tokens else limits,
        ),
        "max_sequence_tokens": (
            capacity.window,
            "--max-sequence-tokens" if settings.max_sequence_tokens else limits,
        ),
        "sampling": ({"do_sample": checkpoint.do_sample, **checkpoint.sampling}, generation),
        "tool_parser": (found.call_format or None, found.source),
        "reply_format": (found.format.as_data() or None, ""),
        "unexplained_tokens": (list(found.format.unexplained), "the chat template" if found.format.unexplained else ""),
        "reply_sample": (_sample(found), "the chat template" if found.samples.turns else ""),
    }
    if options.json:
        sources = {key: source for key, (_, source) in report.items() if source}
        print(json.dumps({key: value for key, (value, _) in report.items()} | {"sources": sources}, indent=2))
        return

    def line(key: str, value: object, source: str) -> None:
        print(f"{key:20} {value}" + (f"  (from {source})" if source else ""))

    for key, (value, source) in report.items():
        if key == "stop_ids":
            for stop in ids.stops:
                line(
                    key if stop is ids.stops[0] else "",
                    f"{stop.value} {tokenizer.decode([stop.value])}",
                    stop.source,
                )
        elif key in ("reply_format", "reply_sample") and value:
            for n, (name, part) in enumerate(value.items()):
                items = part if key == "reply_format" and name == "calls" else [part]
                for item in items:
                    line(
                        "" if n or item is not items[0] else key, f"{name}: {json.dumps(item, ensure_ascii=False)}", ""
                    )
        elif key in ("end_id", "pad_id"):
            line(key, f"{value} {tokenizer.decode([value])}", source)
        else:
            line(key, "none" if value in (None, []) else value, source)


def _sample(found: FoundFormat) -> dict[str, Any] | None:
    """The fullest turn that the template wrote, and how it is read."""
    samples = found.samples
    turns = [samples.turns.get(kind) for kind in ("thought_call", "call", "thought_answer", "answer")]
    if found.has_unread_calls and not found.samples.turns.get("call"):
        turns.insert(0, samples.any_call)
    text = next(filter(None, turns), "")
    if not text:
        return None
    answer, reasoning, calls = read_turn(found.format, samples, text)
    named = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"written": text, "reasoning": reasoning, "content": answer, "calls": named}
