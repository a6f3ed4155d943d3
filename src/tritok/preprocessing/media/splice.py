"""Puts each item's ids in the place of its anchor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.media_tensor import Array
from tritok.preprocessing.media.processor import Item


@dataclass(frozen=True)
class Expanded:
    ids: Ids
    # For each id before expansion: whether it was an anchor, and how many of `ids` it became.
    anchors: Array
    widths: Array
    # Arrays with a value for each of `ids`, such as `mm_token_type_ids`.
    marks: dict[str, Array]
    items: list[Item]


class Splicer:
    """A processor expands text and then encodes it, so plain text at an item's edge merges with the text beside it.

    Gemma 3 puts two line breaks before an image. After a template's own line break, the three are one token.
    With `joins_text`, such text is encoded again together with its neighbour.
    """

    def __init__(self, tokenizer: Tokenizer, anchor: int, joins_text: bool) -> None:
        self._tokenizer = tokenizer
        self._anchor = anchor
        self._joins_text = joins_text
        self._controls = {token.id: token.content for token in tokenizer.added.values() if token.is_control}

    def splice(self, ids: Ids, items: list[Item]) -> Expanded:
        anchors = ids == self._anchor
        places = np.flatnonzero(anchors).tolist()
        tokens = ids.tolist()
        spliced: list[int] = tokens[: places[0]]
        widths = np.ones(len(ids), dtype=np.int64)
        spans = []
        for item, place, following in zip(items, places, [*places[1:], len(ids)], strict=True):
            own, after = item.ids.tolist(), tokens[place + 1 : following]
            first, last = 0, len(own)
            if self._joins_text:
                first, last = self._plain_start(own), len(own) - self._plain_start(own[::-1])
            length = len(spliced)
            self._append_text(spliced, own[:first])
            spans.append((len(spliced), first, last))
            spliced += own[first:]
            if last < len(own):
                plain = self._plain_start(after)
                self._append_text(spliced, after[:plain])
                spliced += after[plain:]
            else:
                spliced += after
            # What merging takes or adds is counted to the anchor.
            widths[place] = len(spliced) - length - len(after)

        marks: dict[str, Array] = {}
        for item, (start, first, last) in zip(items, spans, strict=True):
            for name, values in item.marks.items():
                padded = marks.setdefault(name, np.zeros(len(spliced) + 2, dtype=np.int64))
                padded[start : start + last - first + 2] |= values[first : last + 2]
        marks = {name: padded[1:-1] for name, padded in marks.items()}
        return Expanded(np.array(spliced, dtype=np.int32), anchors, widths, marks, items)

    def _plain_start(self, tokens: list[int]) -> int:
        """How many ids come before the first control token."""
        return next((n for n, token in enumerate(tokens) if token in self._controls), len(tokens))

    def _append_text(self, spliced: list[int], text_ids: list[int]) -> None:
        """Encodes the plain text at the end of `spliced` again, with that of `text_ids` after it."""
        if not text_ids:
            return
        start = len(spliced) - self._plain_start(spliced[::-1])
        mask = self._tokenizer.control_mask()
        text = mask.hide(self._tokenizer.decode(spliced[start:] + text_ids))
        # After a control token, text is not encoded as it is at the start of a prompt.
        if start:
            start -= 1
            text = self._controls[spliced[start]] + text
        spliced[start:] = self._tokenizer.encode(text, mask).tolist()
