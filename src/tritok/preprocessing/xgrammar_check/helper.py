"""The helper process. It reads a deployment's parameters and then guides, and answers each with its problem or ""."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import resource
import sys
from multiprocessing.connection import Connection
from typing import Any

import psutil

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.errors import one_line
from tritok.settings import MIB, Settings

# Of address space, beyond what the helper has. Threads reserve much that they never use.
_MOST_BYTES = 4096 * MIB
_MOST_THREADS = 4
# The time, file and line that xgrammar puts before a message.
_ORIGIN = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_ADVICE = "Write it in another way, without that construct."


def main() -> None:
    # Libraries print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        settings = Settings.from_parameters(json.loads(sys.stdin.readline()))
        vocabulary = _vocabulary(settings)
    except Exception as error:
        print(json.dumps(one_line(repr(error), 300)), file=answers, flush=True)
        return
    print(json.dumps(""), file=answers, flush=True)
    for line in sys.stdin:
        kind, text = json.loads(line)
        print(json.dumps(_try_in_a_child(vocabulary, kind, text, settings.max_guide_seconds)), file=answers, flush=True)


def _vocabulary(settings: Settings) -> Any:
    """The model's own, since the time to compile depends on it."""
    import xgrammar

    checkpoint = Checkpoint.load(settings)
    table = checkpoint.tokenizer.detokenizer
    if not isinstance(table, TokenBytes):
        return xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b""], stop_token_ids=[256])
    return xgrammar.TokenizerInfo(
        [table[token] for token in range(checkpoint.tokenizer.size)], stop_token_ids=checkpoint.stop_ids
    )


def _try_in_a_child(vocabulary: Any, kind: str, text: str, seconds: float) -> str:
    """Compiling cannot be interrupted, and may crash. A fork has xgrammar loaded already, and is cheap to lose."""
    processes = multiprocessing.get_context("fork")
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_try, args=(vocabulary, kind, text, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return f"xgrammar did not compile it in {seconds:g} s. Make it simpler, or raise --max-guide-seconds."
        return str(receiver.recv())
    except EOFError:
        return "xgrammar crashes on it. Make it smaller or less deeply nested."
    finally:
        child.kill()
        child.join()
        receiver.close()


def _try(vocabulary: Any, kind: str, text: str, sender: Connection) -> None:
    import xgrammar

    os.dup2(1, 2)
    # Each thread reserves a stack of the size that `serve` has raised for Triton.
    stack_bytes = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 0)
    most = psutil.Process().memory_info().vms + _MOST_BYTES + _MOST_THREADS * stack_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=_MOST_THREADS, cache_enabled=False)
    method = {
        "json_schema": "compile_json_schema",
        "regex": "compile_regex",
        "ebnf_grammar": "compile_grammar",
        "structural_tag": "compile_structural_tag",
    }[kind]
    try:
        matcher = xgrammar.GrammarMatcher(getattr(compiler, method)(text))
        allowed = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
        matcher.fill_next_token_bitmask(allowed)
    except Exception as error:
        sender.send(f"xgrammar says: {one_line(_ORIGIN.sub('', str(error)), 300).rstrip('.')}. {_ADVICE}")
        return
    if allowed.numpy().any():
        sender.send("")
    else:
        sender.send("it allows no reply at all. Correct it.")


if __name__ == "__main__":
    main()
