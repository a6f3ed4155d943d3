"""Derives the markers of reasoning and of the answer, by comparing the turns that a template wrote."""

from __future__ import annotations

import re

from tritok.formats.compare import Comparer
from tritok.formats.marker import marker
from tritok.formats.samples import ANSWER, IDS, NAMES, THOUGHT, Samples
from tritok.formats.spec import ReplyFormat

_CLOSING_TAG = re.compile(r"\s*(?:</[^\s<>]+>|\[/\w+\])\s*")
_FIRST_OF_CALL = re.compile("|".join((*NAMES, *IDS)))


def derive_reasoning(samples: Samples, compare: Comparer) -> ReplyFormat:
    """An empty format where the template writes no reasoning, or does not mark it."""
    turns = samples.turns
    opener = ""
    # For each kind of turn: what follows the reasoning, and what a turn without reasoning has in that place.
    pairs = []
    for kind in ("answer", "call"):
        if f"thought_{kind}" in turns and kind in turns:
            opener, _, after = turns[f"thought_{kind}"].partition(THOUGHT)
            pairs.append((_before_words(after), _before_words(turns[kind])))
    if not pairs:
        return ReplyFormat()
    in_header = not opener.strip()
    if in_header:
        opener = _own_ending(samples.header, compare)

    after, plain = pairs[0]
    tag = _CLOSING_TAG.match(after)
    has_empty_block = in_header or plain.strip().startswith(opener.strip()) or plain.strip() == after.strip()
    if tag:
        closer = tag[0]
    elif not has_empty_block:
        closer = after.removesuffix(compare.shared_end(after, plain))
    elif len(pairs) == 2:
        closer = compare.shared_start(after, pairs[1][0])
    elif "thought_answer" in turns:
        closer = after
    else:
        closer = "".join(compare.pieces(after.lstrip())[:1])
    if not (opener.strip() and closer.strip()):
        return ReplyFormat()
    return ReplyFormat(reasoning_open=(opener.strip(),), reasoning_close=(closer,))


def _before_words(text: str) -> str:
    return _FIRST_OF_CALL.split(text.partition(ANSWER)[0])[0]


def _own_ending(header: str, compare: Comparer) -> str:
    """The shortest end of the header that has a word, and is nowhere else in it."""
    ending = ""
    for piece in reversed(compare.pieces(header.rstrip())):
        ending = piece + ending
        if header.count(ending) == 1 and any(map(str.isalpha, ending)):
            break
    return ending


def after_reasoning(turn: str, written: ReplyFormat) -> str:
    """A turn without the block of reasoning that starts it, which may be empty or lack its opener."""
    text = turn
    for opener in written.reasoning_open:
        text = text.lstrip().removeprefix(opener)
    text = text.lstrip().removeprefix(THOUGHT).lstrip()
    for closer in written.reasoning_close:
        found = marker(closer).whole.match(text)
        if found:
            return text[found.end() :].lstrip()
    return turn


def with_answer_markers(written: ReplyFormat, samples: Samples) -> ReplyFormat:
    """Adds what stands before and after the answer's words."""
    openers, closers = [], []
    for kind in ("answer", "thought_answer"):
        before, found, after = after_reasoning(samples.turns.get(kind, ""), written).partition(ANSWER)
        if found and before.strip() and THOUGHT not in before:
            openers.append(before)
        if found and after.strip():
            closers.append(after.strip())
    own = ReplyFormat(answer_open=tuple(dict.fromkeys(openers)), answer_close=tuple(dict.fromkeys(closers)))
    return written.joined(own)
