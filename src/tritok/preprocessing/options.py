"""A request's options -> the engine's: sampling, stop words, bad words and biases."""

import logging
import random
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.contract.fields import FIELDS, OPTION, OPTIONS
from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.contract.values import number, over_limit, refuse
from tritok.errors import RequestError
from tritok.formats.spec import format_from_json
from tritok.preprocessing.engine import EngineRules
from tritok.preprocessing.request import Request
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Below this, dividing logits by the temperature overflows.
_LEAST_TEMPERATURE = 1e-5
_ENGINE_NAMES = {row.name: row.engine_name for row in OPTIONS}

_BIAS = number(-100, 100)

# As an end id or a pad id, this stands for none.
_NO_ID = -1


class Sampling:
    def __init__(self, checkpoint: Checkpoint, engine: EngineRules) -> None:
        self._missing = engine.missing_options
        # So a seed that reaches it is the client's, which it refuses on a release that would ignore it.
        self._engine_draws_seeds = engine.is_remote
        self._samples_by_default = checkpoint.do_sample and "temperature" not in self._missing
        self._defaults = dict(checkpoint.sampling)
        for name in sorted(self._missing.keys() & self._defaults.keys()):
            # Refusing it would refuse every request.
            if self._defaults.pop(name) != FIELDS[name].off:
                log.warning("warning: This engine has no %s, so that of generation_config.json is not used.", name)

    def engine_options(self, request: Request) -> dict[str, Any]:
        """Scalars for the engine, under its newest names. Only what has an effect is sent."""
        values = self._defaults | request.options
        options, sampling, asked = {}, {}, {}
        for name, value in values.items():
            row = FIELDS[name]
            if value == row.off:
                continue
            if row.role is OPTION:
                options[name] = value
            else:
                sampling[name] = value
                if name in request.options:
                    asked[name] = value
        needed: dict[str, Any] = {}
        if request.beam_width > 1:
            options |= asked
        elif self._is_greedy(values, bool(asked)):
            # The engine rewrites temperature 0 to 1. Only top_k 1 is sure to be greedy.
            needed["top_k"] = 1
            if "seed" in self._missing:
                options.pop("seed", None)
        else:
            options |= sampling
            # Without top_k or top_p the engine is greedy, and without a seed it repeats itself.
            needed = {"temperature": 1.0, "top_k": 0, "top_p": self._defaults.get("top_p") or 1.0}
            if not self._engine_draws_seeds:
                needed["seed"] = random.getrandbits(63)
        for name, fix in self._missing.items():
            if name in options:
                raise RequestError(
                    f"This engine cannot honour {name}. Leave it out, or {fix}.", "unsupported", fields=[name]
                )
        options = needed | options
        return {_ENGINE_NAMES[name]: value for name, value in options.items()}

    def _is_greedy(self, values: Mapping[str, Any], asks_for_sampling: bool) -> bool:
        if not asks_for_sampling and not self._samples_by_default:
            return True
        return bool(values.get("temperature", 1.0) < _LEAST_TEMPERATURE or values.get("top_k") == 1)


def check_id(name: str, token: int, size: int) -> None:
    if not 0 <= token < size:
        refuse(name, token, f"an id in the vocabulary, from 0 to {size - 1}")


# The prompts of one request share their stop strings.
@lru_cache(2)
def stop_sequences(strings: tuple[str, ...], tokenizer: Tokenizer) -> list[list[int]]:
    """An early exit for the engine; the match that counts is on text. Ids that spell other text are left out."""
    encoded = ((text, tokenizer.encode_fragment(text)) for text in strings)
    return [ids for text, ids in encoded if ids and text in tokenizer.decode(ids)]


def bad_sequences(words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other ids after a space than at the start of a line, so both forms are banned."""
    forms = []
    for word in filter(None, words):
        bare = word.lstrip(" ")
        if bare.strip() and not tokenizer.control.match(bare):
            forms += [bare, " " + bare]
        else:
            forms.append(bare or word)
    unique = dict.fromkeys(tuple(tokenizer.encode_fragment(form)) for form in forms)
    return [list(ids) for ids in unique if ids]


def token_biases(request: Request, tokenizer: Tokenizer, vocab_size: int, settings: Settings) -> dict[int, float]:
    biases: dict[int, float] = {}
    for word, weight in zip(request.embedding_bias_words, request.embedding_bias_weights, strict=False):
        for token in tokenizer.encode(word).tolist():
            if token not in tokenizer.prefix:
                biases[token] = max(-3e38, min(biases.get(token, 0.0) + weight, 3e38))
    by_id = request.logit_bias or {}
    if len(by_id) > settings.max_words:
        raise over_limit(
            "The number of logit_bias entries", len(by_id), settings.max_words, "--max-words", "logit_bias"
        )
    for key, weight in by_id.items():
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < vocab_size):
            refuse("A key of logit_bias", key, f"a token id from 0 to {vocab_size - 1}", "logit_bias")
        biases[int(key)] = biases.get(int(key), 0.0) + _BIAS(f"logit_bias[{key}]", weight, settings)
    return biases


class StopPlanner:
    """An engine ends a reply at a stop word wherever it comes. So it gets only those that always end the reply."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, replays_prompt: bool, delays_stop_words: bool) -> None:
        """`delays_stop_words` says that the engine's `min_tokens` holds back stop words, and not only the end id."""
        self._checkpoint = checkpoint
        self._own_ids = checkpoint.stop_ids
        self._vocab_size = vocab_size
        self._replays_prompt = replays_prompt
        self._delays_stop_words = delays_stop_words

    def check(self, request: Request) -> None:
        """Raises `RequestError` for an id outside the vocabulary."""
        for token in request.end_id:
            if token != _NO_ID:
                check_id("end_id", token, self._vocab_size)
        if request.pad_id is not None and request.pad_id != _NO_ID:
            check_id("pad_id", request.pad_id, max(self._vocab_size, self._checkpoint.tokenizer.size))

    def add_stops(self, request: Request, prompt: Prompt) -> None:
        """Adds the stops to a prompt whose reply has its format. Raises `RequestError`."""
        self.check(request)
        reply = prompt.reply
        end_id, own = self._checkpoint.ids.end.value, self._own_ids
        if request.ignore_eos:
            end_id, own = _NO_ID, []
        # Where a call may follow a token that also ends a turn, the reader decides whether the reply ends there.
        if before_calls := self._before_calls(reply, own):
            own = [token for token in own if token not in before_calls]
            if end_id in before_calls:
                end_id = own[0]
        pad_id = request.pad_id
        if pad_id is None or pad_id == _NO_ID:
            pad_id = self._checkpoint.ids.pad.value
        prompt.options.update(end_id=end_id, pad_id=pad_id)

        reply.min_tokens = request.min_tokens
        reply.stop_strings = list(dict.fromkeys(filter(None, request.stop_words)))
        asked = [token for token in request.end_id if token != _NO_ID]
        has_markup = bool(reply.stop_strings) and _has_markup(reply)
        if has_markup:
            reply.answer_stop_ids = self._skipped_tokens(reply)
        else:
            asked += self._skipped_tokens(reply)
        ids = list(dict.fromkeys(own + asked))

        # The engine takes one end id. Every other stop id goes to it as a word of one token.
        id_words = [[token] for token in ids if token != end_id]
        words = id_words
        if reply.stop_strings:
            sequences = stop_sequences(tuple(reply.stop_strings), self._checkpoint.tokenizer)
            words = id_words + [word for word in sequences if word not in id_words]
        given = len(words)
        if reply.min_tokens and not self._delays_stop_words:
            given = 0
        elif reply.min_tokens or has_markup:
            given = len(id_words)
        prompt.stop_words, prompt.withheld_stop_words = (
            words[:given],
            words[given:] + [[token] for token in before_calls],
        )

        # A replayed prompt may start with a stop id that there only opens a turn.
        if self._replays_prompt and (first := int(prompt.ids[0])) in own and first not in (end_id, *asked):
            ids.remove(first)
        reply.stop_ids = ids

    def _before_calls(self, reply: ReplyPlan, stop_ids: list[int]) -> list[int]:
        """Those of the stop ids after which the model may still write a call."""
        written = format_from_json(reply.format)
        if not written or not written.calls:
            return []
        ids = [self._checkpoint.tokenizer.token_id(text) for text in written.turn_end]
        return [token for token in stop_ids if token in ids]

    def _skipped_tokens(self, reply: ReplyPlan) -> list[int]:
        """The ids of the stop strings that are special tokens and never show in the text."""
        if not reply.skip_special_tokens or not reply.stop_strings:
            return []
        added, kept = self._checkpoint.tokenizer.added, format_from_json(reply.format).tokens
        texts = [text for text in reply.stop_strings if text in added and text not in kept]
        return [added[text].id for text in texts if added[text].special]


def _has_markup(reply: ReplyPlan) -> bool:
    """Whether the model may write anything that is no part of the answer."""
    written = format_from_json(reply.format)
    return bool(written and (reply.reasoning_start or written.calls or written.answer_open or written.answer_close))
