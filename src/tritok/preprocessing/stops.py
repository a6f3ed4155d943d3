"""What ends a reply, for the engine and for the reader."""

from __future__ import annotations

from dataclasses import dataclass

from tritok.checkpoint.model import Checkpoint
from tritok.preprocessing.request import Request
from tritok.preprocessing.words import check_id, stop_sequences

# As an end id or a pad id, this stands for none.
_NO_ID = -1


@dataclass(frozen=True)
class Stops:
    """Requests share one, so its lists are never changed."""

    end_id: int
    pad_id: int
    # For the reader.
    ids: list[int]
    strings: list[str]
    # The engine takes one end id. Every other stop id goes to it as a word of one token.
    engine_words: list[list[int]]


class StopPlanner:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._usual = self._plan(Request(), skips_special_tokens=True, opening_id=None)

    def plan(self, request: Request, skips_special_tokens: bool, opening_id: int | None = None) -> Stops:
        """`opening_id` is the reply's first token, where that is known. One that only opens a turn is let by."""
        has_own = request.end_id or request.stop_words or request.ignore_eos or request.pad_id is not None
        if has_own or opening_id in self._usual.ids:
            return self._plan(request, skips_special_tokens, opening_id)
        return self._usual

    def _plan(self, request: Request, skips_special_tokens: bool, opening_id: int | None) -> Stops:
        checkpoint, tokenizer = self._checkpoint, self._checkpoint.tokenizer
        asked = [token for token in request.end_id if token != _NO_ID]
        for token in asked:
            check_id("end_id", token, self._vocab_size)
        pad_id = checkpoint.ids.pad.value
        if request.pad_id is not None and request.pad_id != _NO_ID:
            pad_id = request.pad_id
            check_id("pad_id", pad_id, max(self._vocab_size, tokenizer.size))

        strings = list(dict.fromkeys(filter(None, request.stop_words)))
        if skips_special_tokens:
            # A skipped token never shows in the text, so it is matched by id.
            added = tokenizer.added
            asked += [added[text].id for text in strings if text in added and added[text].special]

        end_id, own = checkpoint.ids.end.value, checkpoint.stop_ids
        if request.ignore_eos:
            end_id, own = _NO_ID, []
        ids = list(dict.fromkeys(own + asked))
        engine_words = [[token] for token in ids if token != end_id]
        engine_words += [word for word in stop_sequences(tuple(strings), tokenizer) if word not in engine_words]
        if opening_id in own and opening_id not in (end_id, *asked):
            ids.remove(opening_id)
        return Stops(end_id, pad_id, ids, strings, engine_words)
