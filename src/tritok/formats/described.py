"""Reads a format from what a template tells the model or names in its text, where it writes no sample of it."""

import re
from collections.abc import Iterable

from tritok.formats.samples import NAMES
from tritok.formats.spec import CallForm, ReplyFormat

_CALL = (
    r"""(?P<bracket>\[?)\s*\{\s*["'](?P<name>\w*name|tool|function)["']\s*:(?:(?!description).){0,160}?"""
    r"""["'](?P<arguments>arguments|parameters|args|\w*input)["']"""
)
_IN_TAGS = re.compile(
    rf"(?P<opener><\|?(?P<tag>[\w:]+)\|?>)\s*{_CALL}.{{0,400}}?(?P<closer><\|?/(?P=tag)\|?>)", re.DOTALL
)
_IN_FENCE = re.compile(rf"(?:^(?P<label>[A-Z]\w+:)\s*)?(?P<fence>```\w*)\s*{_CALL}", re.DOTALL | re.MULTILINE)
_BARE = re.compile(_CALL, re.DOTALL)
_QUOTED_LABEL = re.compile(r"""['"`]([A-Z]\w+:)['"`]""")
_NO_LABELS = ("Example:", "Format:", "Output:")
_ANSWER_TAG = re.compile("<(response|answer)>")
_REASONING_START = re.compile(r"(?=.*(?:think|thought|reason)).*?(start|begin)", re.IGNORECASE)


def described_calls(instructions: str) -> ReplyFormat:
    """The format of the example of a call in a prompt: JSON between two tags, in a fence, or alone."""
    for pattern in (_IN_TAGS, _IN_FENCE, _BARE):
        for example in pattern.finditer(instructions):
            # One that has a tool's own name is the list of tools.
            if not any(name in example[0] for name in NAMES):
                return ReplyFormat(calls=_forms(example, instructions))
    return ReplyFormat()


def _forms(example: re.Match[str], instructions: str) -> tuple[CallForm, ...]:
    parts = example.groupdict()
    opener, closer = parts.get("opener", ""), parts.get("closer", "")
    gap = ""
    if "fence" in parts:
        labels = [parts["label"], *_QUOTED_LABEL.findall(instructions[: example.start()])[-1:]]
        label = next((f"{text}\n" for text in labels if text and text not in _NO_LABELS), "")
        opener, closer, gap = label + parts["fence"], "```", "\n"

    def form(section_open: str, separator: str, section_close: str) -> CallForm:
        return CallForm(
            section_open=section_open.lstrip(),
            separator=separator,
            section_close=section_close.rstrip(),
            after_text=bool(opener),
            name_key=parts["name"],
            arguments_key=parts["arguments"],
        )

    # Whatever the example shows, models write one call, a list of them, or a line for each.
    forms = [form(opener + "\n", "\n", "\n" + closer), form(opener + gap + "[", ", ", "]" + gap + closer)]
    if parts["bracket"]:
        forms.reverse()
    if gap:
        # The fence may have been there only to set the example off.
        forms.append(form("[", ", ", "]") if parts["bracket"] else form("", "\n", ""))
    return tuple(forms)


def described_wrapper(template: str, around_result: str) -> tuple[str, ...]:
    """The tags in which a template asks for the answer. Those that it puts around a tool's result are not these."""
    for tag in _ANSWER_TAG.finditer(template):
        closer = f"</{tag[1]}>"
        if closer in template and tag[0] not in around_result:
            return tag[0], closer
    return ()


def paired_reasoning_tokens(tokens: Iterable[str]) -> ReplyFormat:
    """Two of a template's control tokens whose own words say that they start and end reasoning."""
    known = dict.fromkeys(tokens)
    for opener in known:
        if found := _REASONING_START.match(opener):
            closer = opener.replace(found[1], "END" if found[1].isupper() else "end", 1)
            if closer in known:
                return ReplyFormat(reasoning_open=(opener,), reasoning_close=(closer,))
    return ReplyFormat()
