"""The other spellings of a form of calls that have one plain meaning. They hold for every format, named or not."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from tritok.formats.cursor import marker
from tritok.formats.spec import CallForm, ReplyFormat

# What models put around a list of calls that has no marker of its own, by its syntax.
_AROUND_BARE_LIST = {
    "json": (("```json\n", "\n```"), ("```\n", "\n```"), ("<tool_call>", "</tool_call>"), ("[TOOL_CALLS]", "")),
    "python": (("<|python_start|>", "<|python_end|>"),),
}
_NAME_AGAIN_IN_JSON = re.compile(r'(.*\{name\}.*)\{\s*"(\w+)":\s*"\{name\}",\s*"(\w+)":\s*', re.DOTALL)
_WORD_BEFORE_NAME = re.compile(r"(?<=>)[a-z]+[.:](?=\{name\})")
_TYPE_ATTRIBUTE = re.compile(r'\s+\w+="\{type\}"')
_BARRED_TAG = re.compile(r"<\|(/?\w+)\|>")


@dataclass(frozen=True)
class Entry:
    """A way into a run of calls."""

    form: CallForm
    # What the first call starts with.
    section_open: str
    open: str
    # The model left its outer tag out. Prose may mention the inner one, so it must start a line.
    is_partial: bool = False
    # The format itself does not have this spelling, so only an offered tool's name shows a call.
    is_borrowed: bool = False
    # The call comes after a token that could have ended the turn, so it must be there in full.
    needs_arguments: bool = False

    @property
    def first(self) -> str:
        """Its first character; empty where that is a tool's name."""
        opening = (self.section_open + self.open).strip()
        return marker(opening).first if opening else "{"

    @property
    def needs_offered_name(self) -> bool:
        return self.is_partial or self.is_borrowed or self.form.is_bare


def entries_of(written: ReplyFormat) -> list[Entry]:
    """Every way into calls, the format's own spellings first."""
    whole, borrowed, partial = [], [], []
    for form in written.calls:
        follows_turn = form.opening.lstrip().startswith(written.turn_end)
        whole.append(Entry(form, form.section_open, form.open, needs_arguments=follows_turn))
        whole += [Entry(other, other.section_open, other.open) for other in _with_whole_object(form)]
        borrowed += [Entry(other, other.section_open, other.open, is_borrowed=True) for other in _other_lists(form)]
        if form.section_open and not replace(form, section_open="").is_bare:
            partial.append(Entry(form, "", form.open, is_partial=True))
        if form.after_text and (inner := inner_opener(form)):
            partial.append(Entry(form, "", inner, is_partial=True))
    return list(dict.fromkeys(whole + borrowed + partial))


def _with_whole_object(form: CallForm) -> Iterator[CallForm]:
    """Where a header and the call's JSON both have the name, the JSON alone is enough, with its keys in any order."""
    found = _NAME_AGAIN_IN_JSON.fullmatch(form.open)
    if found and form.syntax == "json" and form.close.startswith("}"):
        header, name_key, arguments_key = found.groups()
        for name in ("", "{id}"):
            opener = header.replace("{name}", name)
            yield replace(form, open=opener, close=form.close[1:], name_key=name_key, arguments_key=arguments_key)


def _other_lists(form: CallForm) -> Iterator[CallForm]:
    before, after = form.section_open.rstrip(), form.section_close.lstrip()
    if not (before.endswith("[") and after.startswith("]")):
        return
    if before == "[":
        for opener, closer in _AROUND_BARE_LIST.get(form.syntax, ()):
            yield replace(form, section_open=opener + before, section_close=after + closer, after_text=True)
    elif form.syntax == "python":
        as_json = replace(form, syntax="json", open="")
        yield as_json
        for each in (as_json, form):
            yield replace(each, section_open=before[:-1], section_close=after[1:])
    elif _BARRED_TAG.match(before):
        opener = _BARRED_TAG.sub(r"<\1>", before)
        closer = _BARRED_TAG.sub(r"<\1>", after)
        yield replace(form, section_open=opener, section_close=closer)


def inner_opener(form: CallForm) -> str:
    """For a call in two tags, the inner one, which has the name. Otherwise empty."""
    inner = re.search(r"(?<=[>\n])<[^<>]*\{name\}.*", form.open, re.DOTALL)
    return inner[0] if inner and form.syntax == "tags" else ""


@lru_cache(maxsize=256)
def self_closing(form: CallForm, opener: str) -> str:
    """The opener as an XML tag that closes itself, for a call without arguments. Empty if it is no such tag."""
    if form.syntax == "tags" and "</" in form.close and re.search(r"\{name\}[^<>]*(?<![|/])>\s*\Z", opener):
        return opener.rstrip().removesuffix(">") + " />"
    return ""


def without_name_prefix(opener: str) -> str:
    """The opener without a fixed word between a tag and the name, such as `call:` or `functions.`."""
    return _WORD_BEFORE_NAME.sub("", opener)


def without_type(argument_open: str) -> str:
    """An argument's tag without the attribute that gives the type, which the tool's schema also does."""
    return _TYPE_ATTRIBUTE.sub("", argument_open)


def offered_name(name: str, offered: Collection[str]) -> str:
    """The offered tool that `functions.tide`, `tide.tide` or `:tide` stands for. Any other name is kept."""
    if name in offered:
        return name
    name = name.removeprefix(":")
    namespace, _, short = name.partition(".")
    if short in offered and namespace in ("functions", short):
        return short
    return name
