"""The markers of a reply format, compiled once for the parser."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tritok.formats.cursor import Marker, marker
from tritok.formats.spec import ReplyFormat, format_from_json
from tritok.formats.spellings import Entry, entries_of


class Markers:
    """A format, ready to match."""

    def __init__(self, written: ReplyFormat) -> None:
        self.format = written
        # A model may stutter on the token that starts a marker.
        stutters = [
            token + text for text in written.reasoning_open for token in written.special if text.startswith(token)
        ]
        self.reasoning_open = _compiled([*written.reasoning_open, *stutters])
        self.reasoning_close = _compiled(written.reasoning_close)
        self.answer_open = _compiled(written.answer_open)
        self.answer_close = _compiled(sorted(written.answer_close, key=len, reverse=True))
        self.opens_with_space = any(not text.strip() for text in written.answer_open)
        self.block_open = _compiled(written.block_open)
        self.turn_end = _compiled(written.turn_end if written.calls else ())
        self.wrapper_open = _compiled(written.answer_wrapper[:1])
        self.wrapper_close = _compiled(written.answer_wrapper[1:])
        self.special_open = [each for each in self.reasoning_open if each.text.startswith(written.special)]
        self.special_close = [each for each in self.reasoning_close if each.text in written.special]
        self.empty_block = _compiled(
            [f"{opener} {closer}" for opener in written.reasoning_open[:1] for closer in written.reasoning_close[:1]]
        )
        self.entries = entries_of(written)
        self.after_text = [entry for entry in self.entries if entry.form.after_text and entry.first]
        self.in_reasoning = [entry for entry in self.after_text if not entry.form.is_bare]
        self.call_starts = _compiled(_call_starts(written))
        in_answer = [*self.answer_close, *self.turn_end, *self.wrapper_close, *self.special_open, *self.special_close]
        self.answer_firsts = _firsts(in_answer, self.after_text)
        self.reasoning_firsts = _firsts(self.reasoning_close, self.in_reasoning)

    def has_token(self, text: str) -> bool:
        return any(token in text for token in self.format.tokens)


def _compiled(texts: Sequence[str]) -> list[Marker]:
    return [marker(text) for text in texts if text.strip()]


def _call_starts(written: ReplyFormat) -> list[str]:
    """The markers that show a call, whatever follows them."""
    others = [*replace(written, calls=()).markers(), *written.turn_end]
    starts = []
    for form in written.calls:
        # A word alone, such as `Action:`, may be prose.
        texts = [form.trigger, form.opening] if form.trigger.startswith(("<", "[")) else [form.opening]
        own = [text for text in texts if not any(text.strip() in other for other in others)]
        is_marked = not form.is_bare or form.opening.lstrip().startswith(written.tokens)
        if is_marked and form.after_text and not form.opening.lstrip().startswith(written.answer_close):
            starts += own[:1]
    return starts


def _firsts(markers: Sequence[Marker], entries: Sequence[Entry]) -> frozenset[str]:
    return frozenset([each.first for each in markers] + [entry.first for entry in entries]) - {""}


@lru_cache(maxsize=64)
def markers_of(text: str) -> Markers:
    return Markers(format_from_json(text))
