"""Finds out whether xgrammar takes a guide, before TensorRT-LLM does so in the step that all requests share."""

from __future__ import annotations

import hashlib
import re
import resource
from functools import partial
from typing import Any

import psutil

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError, one_line
from tritok.serving.offload.pool import POOL, IsAbandoned, WorkerDiedError
from tritok.settings import MIB, Settings
from tritok.support.work_budget import before_slow_work

_MOST_REMEMBERED = 4096
# Of address space, beyond what the worker has. Threads reserve much that they never use.
_MOST_BYTES = 4096 * MIB
_MOST_THREADS = 4
# The time, file and line that xgrammar puts before a message.
_ORIGIN = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_COMPILE_METHODS = {
    "json_schema": "compile_json_schema",
    "regex": "compile_regex",
    "ebnf_grammar": "compile_grammar",
    "structural_tag": "compile_structural_tag",
}


class GuideChecker:
    """Compiles each new guide in a worker, since compiling cannot be interrupted and may crash."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._seconds = settings.max_guide_seconds
        self._load_vocabulary = partial(_load_vocabulary, checkpoint.pinned(settings))
        # The digests of the guides that have passed.
        self._passed: set[bytes] = set()

    def check(self, prompt: Prompt, is_abandoned: IsAbandoned = lambda: False) -> None:
        """Raises `RequestError` unless the engine will take this prompt's guide."""
        field = prompt.guide_field
        kind, text = prompt.options.get("guided_decoding_guide_type"), prompt.options.get("guided_decoding_guide")
        if not field or kind == "json":
            return
        digest = hashlib.sha256(f"{kind} {text}".encode()).digest()
        if digest in self._passed:
            return
        before_slow_work()
        try:
            problem = POOL.run(self._load_vocabulary, _problem_with, (kind, text), self._seconds, is_abandoned)
        except TimeoutError:
            problem = f"xgrammar did not compile it in {self._seconds:g} s. Simplify it, or raise --max-guide-seconds."
        except WorkerDiedError:
            problem = "xgrammar crashes on it. Make it smaller or less deeply nested."
        if problem:
            raise RequestError(f"{field} cannot be used on TensorRT-LLM: {problem}", "unsupported", fields=[field])
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed.add(digest)


def _load_vocabulary(settings: Settings) -> Any:
    """The model's own vocabulary for xgrammar, since the time to compile depends on it."""
    try:
        import xgrammar
    except ImportError as error:
        raise RequestError(
            f"This server takes no guide, and no forced or strict call, since xgrammar does not load ({error}). "
            "Install it where tritok runs: a guide that has not been checked can end TensorRT-LLM's engine.",
            "unsupported",
        ) from None

    checkpoint = Checkpoint.load(settings)
    table = checkpoint.tokenizer.detokenizer
    if not isinstance(table, TokenBytes):
        return xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b""], stop_token_ids=[256])
    tokens = [table[token] for token in range(checkpoint.tokenizer.size)]
    return xgrammar.TokenizerInfo(tokens, stop_token_ids=checkpoint.stop_ids)


def _problem_with(vocabulary: Any, kind: str, text: str) -> str:
    """Says what is wrong with a guide, and what to do about it. Empty for a sound one."""
    import xgrammar

    # Each thread reserves a stack of the size that `serve` has raised for Triton.
    stack_bytes = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 0)
    most = psutil.Process().memory_info().vms + _MOST_BYTES + _MOST_THREADS * stack_bytes
    usual, hard = resource.getrlimit(resource.RLIMIT_AS)
    if usual == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=_MOST_THREADS, cache_enabled=False)
        matcher = xgrammar.GrammarMatcher(getattr(compiler, _COMPILE_METHODS[kind])(text))
        allowed = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
        matcher.fill_next_token_bitmask(allowed)
    except Exception as error:
        said = one_line(_ORIGIN.sub("", str(error)), 300).rstrip(".")
        return f"xgrammar says: {said}. Write it in another way, without that construct."
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (usual, hard))
    if not allowed.numpy().any():
        return "it allows no reply at all. Correct it."
    return ""
