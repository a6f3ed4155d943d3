"""What ends a reply, for the engine and for the reader."""

from __future__ import annotations

from tritok.checkpoint.model import Checkpoint
from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.formats.spec import format_from_json
from tritok.preprocessing.request import Request
from tritok.preprocessing.words import check_id, stop_sequences

# As an end id or a pad id, this stands for none.
_NO_ID = -1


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
        prompt.stop_words, prompt.withheld_stop_words = words[:given], words[given:]

        # A replayed prompt may start with a stop id that there only opens a turn.
        if self._replays_prompt and (first := int(prompt.ids[0])) in own and first not in (end_id, *asked):
            ids.remove(first)
        reply.stop_ids = ids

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
