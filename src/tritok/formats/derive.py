"""Derives the markers of reasoning and the form of calls, by comparing the turns that a template wrote."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tritok.formats.cursor import NoCallError, marker
from tritok.formats.literals import literal_at
from tritok.formats.samples import ANSWER, IDS, NAMES, SIMPLE, THOUGHT, TYPE_OF_KEY, Comparer, Samples
from tritok.formats.spec import ESCAPINGS, CallForm, ReplyFormat

_CLOSING_TAG = re.compile(r"\s*(?:</[^\s<>]+>|\[/\w+\])\s*")
_FIRST_OF_CALL = re.compile("|".join((*NAMES, *IDS)))

(_KEY, _VALUE), (_NEXT_KEY, _NEXT_VALUE) = SIMPLE.items()
_PYTHON = re.compile(rf"""\(\s*{_KEY}\s*=\s*(["']){_VALUE}\1[\s,]*{_NEXT_KEY}\s*=\s*\1{_NEXT_VALUE}\1[\s,]*\)""")
_GEMMA = re.compile(rf"\{{\s*{_KEY}\s*:\s*(\S+){_VALUE}\1\s*,\s*{_NEXT_KEY}\s*:\s*\1{_NEXT_VALUE}\1\s*\}}")
_TAGS = re.compile(rf"{_KEY}(.*?){_VALUE}(.*?){_NEXT_KEY}\1{_NEXT_VALUE}", re.DOTALL)
_COUNTER = re.compile(r"(?<![^\W_])[0-2](?![^\W_])")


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


def with_blocks(written: ReplyFormat, samples: Samples, compare: Comparer) -> ReplyFormat:
    """Where the parts of a turn are messages, what stands between two of them may stand between any two.

    That is a token which closes one message, and then the end of the prompt's header, which opens the next.
    """
    if not written.answer_open:
        return written
    for joint in (*written.reasoning_close, *written.answer_close, *(form.separator for form in written.calls)):
        closer, *rest = compare.pieces(joint.strip()) or [""]
        opener = "".join(rest).strip()
        if not (opener and compare.is_tag(closer) and compare.is_tag(compare.pieces(opener)[0])):
            continue
        if samples.header.rstrip().endswith(opener):
            closers = (closer,) if joint in written.reasoning_close else ()
            written = written.joined(ReplyFormat(reasoning_close=closers, answer_close=(closer,), block_open=(opener,)))
    return written


@dataclass(frozen=True)
class _Guess:
    """A form without its outer markers, and the text of one call that it accounts for."""

    form: CallForm
    start: int
    end: int


def derive_calls(frame: ReplyFormat, samples: Samples, compare: Comparer) -> Iterator[ReplyFormat]:
    """Formats that may read the template's calls. `frame` has its markers for reasoning and the answer."""
    turns = {kind: after_reasoning(text, frame) for kind, text in samples.turns.items()}
    deriver = _Deriver(turns, compare)
    for guess in deriver.guesses():
        derived = deriver.outer_markers(guess)
        [form] = derived.calls
        derived = replace(
            derived,
            answer_open=tuple(text for text in derived.answer_open if not frame.opens_reasoning(text)),
            calls=(*_with_quotes(form), form, *_after_header(form, samples.header, compare)),
        )
        yield derived
        without_arguments = deriver.without_arguments(form)
        if without_arguments:
            yield replace(derived, calls=(*derived.calls, without_arguments))


def _with_quotes(form: CallForm) -> Iterator[CallForm]:
    """Some templates write Python's calls without quotes around strings. Their models use the quotes."""
    if form.open.endswith("{name}(") and form.argument_open == "{key}=" and form.close.startswith(")"):
        yield replace(
            form, syntax="python", open=form.open[:-1], close=form.close[1:], argument_open="", argument_close=""
        )


def _after_header(form: CallForm, header: str, compare: Comparer) -> Iterator[CallForm]:
    """Where each call is a message of its own, the prompt's header may already have opened the first."""
    opened = compare.shared_end(header.rstrip(), form.open.partition("{name}")[0])
    if any(map(compare.is_tag, compare.pieces(opened))) and form.open.startswith(opened):
        rest = form.open.removeprefix(opened)
        yield replace(form, section_open="", open=rest, separator=form.separator + opened, after_text=False)


class _Deriver:
    def __init__(self, turns: dict[str, str], compare: Comparer) -> None:
        self._turns = turns
        self._call = turns["call"]
        self._compare = compare

    def guesses(self) -> Iterator[_Guess]:
        call = self._call
        objects = list(_literals_in(call, r"\{"))
        for value, start, end in reversed(objects):
            names = [key for key, item in value.items() if item == NAMES[0]]
            arguments = [key for key, item in value.items() if _is_arguments(item)]
            if names and arguments and NAMES[0] not in call[:start]:
                id_follows = value.get("id") == IDS[0] and list(value).index("id") > list(value).index(names[-1])
                yield _Guess(
                    CallForm(name_key=names[-1], arguments_key=arguments[0], id_follows=id_follows), start, end
                )
        name_at = call.find(NAMES[0])
        if name_at < 0:
            return
        for value, start, end in objects:
            if value == SIMPLE and start > name_at:
                yield _Guess(CallForm(open=self._general(call[name_at:start])), name_at, end)
        for value, start, end in _literals_in(call, r'"(?=\{)'):
            if _is_arguments(value) and start > name_at:
                yield _Guess(CallForm(open=self._general(call[name_at:start])), name_at, end)
        for syntax, pattern in (("python", _PYTHON), ("gemma", _GEMMA)):
            found = pattern.search(call, name_at)
            if found:
                form = CallForm(syntax, open=self._general(call[name_at : found.start()]))
                if syntax == "gemma" and found[1] not in "\"'":
                    form = replace(form, quote=found[1])
                yield _Guess(form, name_at, found.end())
        yield from self._tag_guesses(name_at)

    def _tag_guesses(self, name_at: int) -> Iterator[_Guess]:
        call = self._call
        found = _TAGS.search(call, name_at)
        if not found:
            return
        first, last = call[name_at : found.start()], call[found.end() :]
        between = found[2].replace(_KEY, "{key}")
        for closer, separator, opener in self._compare.splits(first, between, last.replace(_NEXT_KEY, "{key}"))[:8]:
            form = CallForm(
                "tags",
                open=self._general(first.removesuffix(opener)),
                argument_open=opener + "{key}" + found[1].replace(_KEY, "{key}"),
                argument_close=closer + separator,
            )
            end = found.end() + len(closer.replace("{key}", _NEXT_KEY))
            for escaping in ESCAPINGS:
                escaped = replace(form, escaping=escaping)
                if escaping == "json":
                    if not (form.argument_open.endswith('"') and closer.startswith('"')):
                        continue
                    escaped = replace(
                        escaped, argument_open=form.argument_open[:-1], argument_close=form.argument_close[1:]
                    )
                yield _Guess(self._with_type_words(escaped), name_at, end)

    def _with_type_words(self, form: CallForm) -> CallForm:
        """Finds the word, if there is one, by which an argument's tag gives its type."""
        typed = self._turns.get("typed_call", "")
        if all(form.argument_open.strip().replace("{key}", key) in typed for key in TYPE_OF_KEY):
            return form
        pieces = self._compare.pieces(form.argument_open)
        for n, piece in enumerate(pieces):
            if not piece.isalpha():
                continue
            opener = "".join([*pieces[:n], "{type}", *pieces[n + 1 :]])
            words = {match["key"]: match["type"] for match in marker(opener).whole.finditer(typed)}
            if words.keys() >= TYPE_OF_KEY.keys():
                type_words = {kind: words[key] for key, kind in TYPE_OF_KEY.items()}
                return replace(form, argument_open=opener, type_words=type_words)
        return form

    def outer_markers(self, guess: _Guess) -> ReplyFormat:
        compare, call = self._compare, self._call
        body = self._general(call[guess.start : guess.end])
        first, last = self._general(call[: guess.start]), self._general(call[guess.end :])

        # What calls start with, whether or not words come before them.
        answer_open, joint = "", ""
        after_text = None
        before, spoke, after = self._general(self._turns.get("answer_call", "")).partition(ANSWER)
        if spoke and body in after:
            between = after.partition(body)[0].lstrip()
            opening = compare.shared_end(first, between)
            answer_open, joint = before, between.removesuffix(opening).strip()
            first, after_text = opening, not joint

        closer, separator, opener = last, "", first
        parts = self._general(self._turns.get("two_calls", "")).split(body)
        if len(parts) == 3:
            closer, separator, opener = compare.splits(first, parts[1], last)[0]
        form = replace(
            guess.form,
            section_open=first.removesuffix(opener).lstrip(),
            open=opener + guess.form.open,
            close=closer,
            separator=separator,
            section_close=last.removeprefix(closer).rstrip(),
            first_id=self._first_id(),
        )
        if after_text is None:
            pieces = compare.pieces(form.opening.strip())
            after_text = not form.is_bare and (compare.is_tag(pieces[0]) or not form.opening.startswith(" "))
        return ReplyFormat(
            answer_open=(answer_open,) * bool(answer_open.strip()),
            answer_close=(joint,) * bool(joint),
            calls=(replace(form, after_text=after_text),),
        )

    def without_arguments(self, form: CallForm) -> CallForm | None:
        """For a template that leaves out the brackets around no arguments."""
        _, named, rest = self._general(self._turns.get("empty_call", "")).partition("{name}")
        closer = rest.rstrip().removesuffix(form.section_close)
        if not named or form.name_in_json or not closer.strip():
            return None
        return replace(form, syntax="none", open=form.open.partition("{name}")[0] + "{name}", close=closer)

    def _first_id(self) -> str:
        if IDS[0] in self._call:
            return IDS[0]
        counters = [piece for piece in self._compare.pieces(self._call) if piece in ("0", "1")]
        return next(iter(counters), "0")

    def _general(self, text: str) -> str:
        """A stretch of a turn, with placeholders for what differs from call to call."""
        for name, call_id in zip(NAMES, IDS, strict=True):
            text = text.replace(name, "{name}").replace(call_id, "{id}")
        pieces = self._compare.pieces(text)
        return "".join(piece if self._compare.is_tag(piece) else _COUNTER.sub("{id}", piece) for piece in pieces)


def _literals_in(text: str, first: str) -> Iterator[tuple[Any, int, int]]:
    """Each JSON value that starts at the pattern `first`, with its start and its end, the outer ones first."""
    for found in re.finditer(first, text):
        with contextlib.suppress(NoCallError):
            value, end = literal_at(text, found.start(), "json")
            yield value, found.start(), end


def _is_arguments(value: Any) -> bool:
    if isinstance(value, str):
        with contextlib.suppress(NoCallError):
            value, _ = literal_at(value)
    return bool(value == SIMPLE)
