"""A reply's tokens: their text as they arrive, and their log-probabilities from the engine's outputs."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tritok.checkpoint.tokenizer.token_bytes import Detokenizer, OpaqueDecoder, TokenBytes
from tritok.contract.media_tensor import Array
from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.errors import EngineError

_Utf8 = codecs.getincrementaldecoder("utf-8")
_MOST_PENDING = 16


class Decoder(Protocol):
    def feed(self, token: int) -> str: ...
    def finish(self) -> str: ...
    def is_mid_character(self) -> bool: ...


def make_decoder(
    vocabulary: Detokenizer, skip_special: bool, continues_text: bool, keep: Iterable[str] = ()
) -> Decoder:
    """`keep` names special tokens that a parser needs to see."""
    if isinstance(vocabulary, TokenBytes):
        return _PieceDecoder(vocabulary, skip_special, continues_text, keep)
    return _WindowDecoder(vocabulary, skip_special, keep)


def raw_text(vocabulary: Detokenizer, ids: Iterable[int], continues_text: bool = False) -> str:
    """All that the ids spell, special tokens included."""
    decoder = make_decoder(vocabulary, False, continues_text)
    return "".join(map(decoder.feed, ids)) + decoder.finish()


class _PieceDecoder:
    """Appends each token's bytes and gives out the whole characters. Invalid bytes become U+FFFD."""

    def __init__(self, table: TokenBytes, skip_special: bool, continues_text: bool, keep: Iterable[str]) -> None:
        self._table = table
        self._skipped = table.special if skip_special else frozenset()
        self._keep = [marker.encode() for marker in keep]
        self._utf8 = _Utf8("replace")
        self._at_start = table.dummy_space
        self._strip = not continues_text

    def feed(self, token: int) -> str:
        piece = self._table[token]
        if token in self._skipped and piece not in self._keep:
            # After BOS a new text begins.
            self._strip = self._strip or token in self._table.prefix
            return ""
        if self._at_start and piece:
            self._at_start = False
            piece = piece.removeprefix(b" ") if self._strip else piece
        return self._utf8.decode(piece)

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)

    def is_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])


class _WindowDecoder:
    """Decodes a few tokens of context with and without the new ones, and gives out the difference."""

    def __init__(self, vocabulary: OpaqueDecoder, skip_special: bool, keep: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else frozenset()
        self._keep = tuple(keep)
        self._context: list[int] = []
        self._pending: list[int] = []

    def feed(self, token: int) -> str:
        if not 0 <= token < self._vocabulary.size:
            return ""
        if token in self._skipped and self._vocabulary.decode([token]) not in self._keep:
            return ""
        self._pending.append(token)
        text = self._new_text()
        if (not text or text.endswith("\ufffd")) and len(self._pending) < _MOST_PENDING:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def finish(self) -> str:
        text = self._new_text() if self._pending else ""
        self._pending = []
        return text

    def is_mid_character(self) -> bool:
        return bool(self._pending)

    def _new_text(self) -> str:
        decode = self._vocabulary.decode
        return decode(self._context + self._pending)[len(decode(self._context)) :]


# It has `id`, `token`, `bytes`, `offset`, `logprob` and `top_logprobs`.
ScoredToken = dict[str, Any]
# JSON has no infinity. OpenAI writes this in its place.
_LEAST = -9999.0


class Score(NamedTuple):
    # None for a prompt's first token, which nothing predicts.
    logprob: float | None
    # The likeliest ids in its place, each with its own.
    top: Sequence[tuple[int, float]] = ()


class _Token(NamedTuple):
    id: int
    # The characters that it completes.
    text: str
    data: bytes
    score: Score


class ScoredTokens:
    """A token is listed once all its text is sure to be in the reply, which a stop string may yet cut."""

    def __init__(self, vocabulary: Detokenizer) -> None:
        self._vocabulary = vocabulary
        self._waiting: list[_Token] = []
        # Where the reply starts, after the prompt's text; and where the waiting tokens start.
        self._reply_offset = 0
        self._offset = 0
        self._listed: list[ScoredToken] = []

    def add_prompt(self, ids: Sequence[int], scores: Sequence[Score], skip_special: bool) -> None:
        decoder = make_decoder(self._vocabulary, skip_special, continues_text=False)
        for token, score in zip(ids, scores, strict=True):
            self._waiting.append(self._token(token, decoder.feed(token), score))
        self.add_tail(decoder.finish())
        self._list(len(self._waiting))
        self._reply_offset = self._offset

    def add(self, token: int, text: str, score: Score) -> None:
        self._waiting.append(self._token(token, text, score))

    def add_tail(self, text: str) -> None:
        """What the decoder made of the last bytes, which form no character."""
        if self._waiting:
            self._waiting[-1] = self._waiting[-1]._replace(text=self._waiting[-1].text + text)

    def release(self, position: int) -> None:
        """Lists the tokens that end within the reply's first `position` characters."""
        room = self._reply_offset + position - self._offset
        texts, data = "", b""
        count = 0
        for number, token in enumerate(self._waiting, 1):
            room -= len(token.text)
            if room < 0:
                break
            texts, data = texts + token.text, data + token.data
            # A token that ends inside a character waits for the rest of it.
            if token.text and data.decode(errors="replace") == texts:
                count, texts, data = number, "", b""
        self._list(count)

    def finish(self, cut_at: int | None) -> None:
        """Lists the remaining tokens, up to the position at which a stop string cut the reply."""
        if cut_at is not None:
            self._cut(self._reply_offset + cut_at - self._offset)
        self._list(len(self._waiting))

    def take(self) -> list[ScoredToken]:
        listed, self._listed = self._listed, []
        return listed

    def _cut(self, characters: int) -> None:
        size = len("".join(token.text for token in self._waiting)[:characters].encode())
        kept = []
        for token in self._waiting:
            if characters <= 0:
                break
            kept.append(token._replace(text=token.text[:characters], data=token.data[:size]))
            characters, size = characters - len(token.text), size - len(token.data)
        self._waiting = kept

    def _token(self, token: int, text: str, score: Score) -> _Token:
        if not isinstance(self._vocabulary, TokenBytes):
            return _Token(token, text, text.encode(), score)
        data = self._vocabulary[token]
        if token in self._vocabulary.special and not text:
            data = b""
        elif data.count(b" ") > text.count(" "):
            # The space that SentencePiece puts before a text is no part of it.
            data = data.removeprefix(b" ")
        return _Token(token, text, data, score)

    def _list(self, count: int) -> None:
        for token in self._waiting[:count]:
            top = []
            for other, logprob in token.score.top:
                if other == token.id:
                    top.append(_described(other, token.text, token.data, logprob))
                else:
                    data = self._bytes_of(other)
                    top.append(_described(other, data.decode(errors="backslashreplace"), data, logprob))
            entry = _described(token.id, token.text, token.data, token.score.logprob)
            self._listed.append(entry | {"offset": self._offset, "top_logprobs": top})
            self._offset += len(token.text)
        del self._waiting[:count]

    def _bytes_of(self, token: int) -> bytes:
        if isinstance(self._vocabulary, TokenBytes):
            return self._vocabulary[token]
        if token >= self._vocabulary.size:
            return b""
        return self._vocabulary.decode([token]).encode()


def _described(token: int, text: str, data: bytes, logprob: float | None) -> ScoredToken:
    if logprob is not None:
        logprob = max(_LEAST, logprob)
    return {"id": token, "token": text, "bytes": list(data), "logprob": logprob}


def reply_scores(ids: Sequence[int], outputs: Mapping[str, Array], plan: ReplyPlan) -> list[Score]:
    """For one response's new ids. Its `output_log_probs` hold only theirs."""
    if not len(ids):
        return []
    if "generation_logits" in outputs and plan.top_logprobs:
        return _from_logits(ids, outputs["generation_logits"][0, 0], plan.top_logprobs)
    values = _output(outputs, "output_log_probs", len(ids), axis=2)[0, 0].tolist()
    if plan.chooses_likeliest:
        return [Score(value, [(token, value)]) for token, value in zip(ids, values, strict=False)]
    return _with_top(values[: len(ids)], outputs, "", plan)


def prompt_scores(prompt: Prompt, outputs: Mapping[str, Array]) -> list[Score]:
    """A token is scored by the logits of the place before it."""
    following = prompt.ids[1:].tolist()
    if "prompt_log_probs" in outputs:
        scores = _with_top(outputs["prompt_log_probs"][0].tolist(), outputs, "prompt_", prompt.reply)
    else:
        logits = _output(outputs, "context_logits", len(prompt.ids), axis=1)[0]
        scores = _from_logits(following, logits, prompt.reply.top_logprobs)
    return [Score(None), *scores]


def _with_top(values: list[float], outputs: Mapping[str, Array], prefix: str, plan: ReplyPlan) -> list[Score]:
    if not plan.top_logprobs or not values:
        return [Score(value) for value in values]
    top_ids = _output(outputs, f"{prefix}top_log_prob_ids", len(values), axis=1)[0].tolist()
    top_values = outputs[f"{prefix}top_log_probs"][0].tolist()
    scores = []
    for value, ids, own_values in zip(values, top_ids, top_values, strict=False):
        top = [(token, own) for token, own in zip(ids, own_values, strict=True) if token >= 0]
        scores.append(Score(value, top))
    return scores


def _from_logits(ids: Sequence[int], logits: Array, count: int) -> list[Score]:
    if len(logits) < len(ids):
        raise EngineError(f"The engine gave logits for {len(logits)} of {len(ids)} tokens.")
    scores = []
    for token, row in zip(ids, logits, strict=False):
        shifted = row.astype(np.float32) - row.max()
        values = shifted - np.log(np.exp(shifted).sum())
        likeliest = np.argpartition(-values, count)[:count].tolist()
        top = sorted(((other, float(values[other])) for other in likeliest), key=lambda pair: -pair[1])
        scores.append(Score(float(values[token]), top))
    return scores


def _output(outputs: Mapping[str, Array], name: str, tokens: int, axis: int) -> Array:
    if name not in outputs or outputs[name].shape[axis] < tokens:
        raise EngineError(f"The engine's {name} do not cover all {tokens} tokens, so logprobs cannot be given.")
    return outputs[name]
