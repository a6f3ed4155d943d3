"""Prepares a server's requests: on the calling thread while that is quick, and otherwise in the worker pool."""

import logging
import re
import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.token_bytes import TokenBytes
from tritok.contract.fields import Row
from tritok.contract.messages import Notices
from tritok.contract.prompt import Prompt
from tritok.errors import EngineError, RequestError, TritokError, one_line
from tritok.preprocessing.guides.tool_choice import remember_strict
from tritok.preprocessing.media.expand import Media
from tritok.preprocessing.media.parts import mentions_media
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import Request
from tritok.serving.offload.pool import POOL, IsAbandoned, WorkerDiedError
from tritok.settings import MIB, Settings
from tritok.support.passed import Passed
from tritok.support.work_budget import SlowWorkError, before_slow_work, quick_work_only

log = logging.getLogger(__name__)

_MEDIA_TRIAL_SECONDS = 600.0


@dataclass(frozen=True)
class _Source:
    """What the workers need to load the host's `Preprocessor` again. They load no plugin."""

    settings: Settings
    repository: Path | None
    folder: Path
    filters_replies: bool
    fingerprint: str


class Preparer:
    """Call `prepare_if_quick`, and if that gives None, call `prepare` on another thread."""

    def __init__(self, preprocessor: Preprocessor, notices: Notices) -> None:
        self._preprocessor, self._notices = preprocessor, notices
        settings, folder = preprocessor.settings, preprocessor.checkpoint.folder.path
        self._guides = GuideChecker(preprocessor.checkpoint, settings)
        filters_replies = preprocessor.validator.filters_replies
        source = _Source(settings, preprocessor.repository, folder, filters_replies, preprocessor.fingerprint)
        self._load_text, self._load_media = partial(_load_text, source), partial(_load_media, source)

    def prepare_if_quick(self, rows: Sequence[Row]) -> list[Prompt] | None:
        """Returns the request's prompts, or None as soon as one of the steps says that it is slow."""
        try:
            with quick_work_only():
                if self._preprocessor.validator.editors:
                    # A plugin may wait for anything, such as a moderation service.
                    before_slow_work()
                prompts = self._preprocessor.prepare(rows, self._notices.window())
                for prompt in prompts:
                    self._guides.check(prompt)
        except SlowWorkError:
            return None
        return prompts

    def prepare(self, rows: Sequence[Row], is_abandoned: IsAbandoned) -> list[Prompt]:
        """Returns the request's prompts, under a time limit."""
        preprocessor, window = self._preprocessor, self._notices.window()
        if preprocessor.validator.editors:
            # A plugin may keep state, so it runs in this process.
            requests = preprocessor.validator.validate(rows)
            try:
                with quick_work_only():
                    prompts = preprocessor.make_prompts(requests, window)
            except SlowWorkError:
                edited = [{"messages": request.messages} for request in requests if request.messages]
                prompts = self._in_worker(requests, edited, window, is_abandoned)
        else:
            prompts = self._in_worker([], rows, window, is_abandoned)
        for prompt in prompts:
            self._guides.check(prompt, is_abandoned)
            # A worker has checked them, so the next turn needs none for that.
            for schema in prompt.reply.strict_schemas.values():
                remember_strict(schema)
        return prompts

    def _in_worker(
        self, requests: Sequence[Request], rows: Sequence[Row], window: int, is_abandoned: IsAbandoned
    ) -> list[Prompt]:
        """Prepares the `requests` that plugins have edited, or else the `rows`."""
        settings = self._preprocessor.settings
        loader, seconds = self._load_text, settings.max_prepare_seconds
        if self._preprocessor.encoder.media and mentions_media(rows):
            loader = self._load_media
            if settings.allowed_media_hosts:
                seconds += settings.max_media_items * settings.max_fetch_seconds
        try:
            if requests:
                return POOL.run(loader, Preprocessor.make_prompts, (requests, window), seconds, is_abandoned)
            return POOL.run(loader, Preprocessor.prepare, (rows, window), seconds, is_abandoned)
        except TimeoutError:
            raise RequestError(
                f"The request took over {seconds:g} s to prepare. Send a shorter prompt, less media or a simpler "
                "guide, or raise --max-prepare-seconds.",
                "limit",
            ) from None


@cache
def _load_text(source: _Source) -> Preprocessor:
    try:
        preprocessor = Preprocessor(source.settings, (), source.repository, source.folder)
        is_same = preprocessor.fingerprint == source.fingerprint
    except TritokError:
        is_same = False
    if not is_same:
        raise EngineError("The checkpoint's files have changed or gone since the server loaded them. Restart it.")
    preprocessor.validator.filters_replies = source.filters_replies
    # Each worker would otherwise load it for itself.
    preprocessor.tokenizer.load_reference()
    return preprocessor


def _load_media(source: _Source) -> Preprocessor:
    """The media processor brings transformers and torch into memory, so text alone never loads it."""
    preprocessor = _load_text(source)
    if preprocessor.encoder.media and source.settings.backend_row.takes_media:
        preprocessor.encoder.media.refusal()
    return preprocessor


def warn_if_media_is_refused(checkpoint: Checkpoint, settings: Settings) -> None:
    """Tries a checkpoint's media processor before a server starts, in a worker that then ends."""
    if not checkpoint.modality or not settings.backend_row.takes_media:
        return
    log.info("Checking the media processor.")
    try:
        refusal = POOL.run(partial(Checkpoint.load, settings), _media_refusal, (settings,), _MEDIA_TRIAL_SECONDS)
    except (RuntimeError, TimeoutError, WorkerDiedError) as error:
        refusal = " ".join(["Loading the media processor failed.", *str(error).splitlines()[-1:]])
    finally:
        POOL.stop()
    if refusal:
        log.warning("warning: %s", refusal)


def _media_refusal(checkpoint: Checkpoint, settings: Settings) -> str:
    return Media(checkpoint, settings).refusal()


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
        self._passed = Passed()

    def check(self, prompt: Prompt, is_abandoned: IsAbandoned = lambda: False) -> None:
        """Raises `RequestError` unless the engine will take this prompt's guide."""
        if prompt.guide_field:
            for options in (prompt.options, prompt.guide_after_reasoning):
                self._check_guide(prompt.guide_field, options, is_abandoned)

    def _check_guide(self, field: str, options: Mapping[str, Any], is_abandoned: IsAbandoned) -> None:
        kind, text = options.get("guided_decoding_guide_type"), options.get("guided_decoding_guide")
        if kind in (None, "json"):
            return
        if f"{kind} {text}" in self._passed:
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
        self._passed.add(f"{kind} {text}")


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
