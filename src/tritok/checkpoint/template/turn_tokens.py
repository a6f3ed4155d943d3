"""Learns from small renderings which tokens open and end an assistant's turn."""

import itertools
import re
from collections.abc import Collection

from tritok.checkpoint.families import COMPANION_STOPS
from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.checkpoint.template.probe import ASKED, RESULT, TemplateProbe, probe_forms
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.formats.samples import ANSWER, SIMPLE, THOUGHT

_OPENS_REPLY = re.compile(r"\W*assistant\W*", re.IGNORECASE)


def find_turn_ends(template: ChatTemplate, tokenizer: Tokenizer, declared: Collection[str]) -> list[str]:
    """The token that ends an answer and, where they are others, those that end calls. Empty if there is none.

    `declared` are the tokens at which the checkpoint's configs say to stop.
    """
    probe = TemplateProbe(template, False, probe_forms(template, tools=False))
    end = _after_answer(probe, tokenizer, declared)
    if not end:
        return []
    companions = [token for token in COMPANION_STOPS.get(end, ()) if token not in _inside_a_turn(probe, tokenizer)]
    probe = TemplateProbe(template, True, probe_forms(template, tools=True))
    return [end, *_after_calls(probe, tokenizer, end, declared), *companions]


def find_turn_opener(template: ChatTemplate, tokenizer: Tokenizer) -> str:
    """Returns the token that stands for the assistant's role, such as `<|assistant|>`. Empty if the role is text."""
    probe = TemplateProbe(template, False, probe_forms(template, tools=False))
    text = probe.render(probe.reply(ANSWER), probe.say("user", RESULT)).partition(ASKED)[2]
    header, _, rest = text.partition(ANSWER)
    before_any_turn = set(tokenizer.control.findall(rest.partition(RESULT)[0]))
    while token := tokenizer.control.match(header := header.lstrip()):
        if token[0] not in before_any_turn:
            return token[0]
        header = header[token.end() :]
    return ""


def _inside_a_turn(probe: TemplateProbe, tokenizer: Tokenizer) -> set[str]:
    """A token that stands between reasoning and answer closes a part of the turn, not the turn."""
    between = probe.render(probe.reply(ANSWER, THOUGHT)).partition(THOUGHT)[2].partition(ANSWER)[0]
    return set(tokenizer.control.findall(between))


def _after_answer(probe: TemplateProbe, tokenizer: Tokenizer, declared: Collection[str]) -> str:
    """The answer's own closer, or else the next turn's opener."""
    answer = probe.reply(ANSWER)
    at_end = probe.render(answer).partition(ANSWER)[2]
    midway = probe.render(answer, probe.say("user", RESULT)).partition(ANSWER)[2].partition(RESULT)[0]
    inside = _inside_a_turn(probe, tokenizer).difference(declared)
    after = at_end
    if not _closers(at_end, tokenizer):
        after = midway
    tokens = _closers(after, tokenizer)
    for token in tokens:
        # Where a declared stop closes every turn, the tokens before it close only the answer.
        if token in declared and token in at_end and token in midway:
            return token
    for token in tokens:
        if token not in inside or not declared:
            return token
    return ""


def _closers(after: str, tokenizer: Tokenizer) -> list[str]:
    """The control tokens in what follows an answer, if it starts with one."""
    tokens: list[str] = []
    if tokenizer.control.match(after.lstrip()):
        tokens = tokenizer.control.findall(after)
    # Some templates open another assistant turn whether or not they are asked to.
    return list(itertools.takewhile(lambda token: not _OPENS_REPLY.fullmatch(token), tokens))


def _after_calls(probe: TemplateProbe, tokenizer: Tokenizer, end: str, declared: Collection[str]) -> list[str]:
    """A special token that comes once after all the calls, where nothing else would stop the model."""
    if end not in probe.render(probe.reply(ANSWER)).partition(ANSWER)[2]:
        return []
    turn = probe.render(probe.reply(calls=[SIMPLE, SIMPLE])).rpartition(ASKED)[2]
    _, found, after = turn.rpartition(SIMPLE["mooring"])
    tokens = tokenizer.control.findall(after)
    if not (found and tokens) or any(token == end or token in declared for token in tokens):
        return []
    last = tokens[-1]
    is_own = turn.count(SIMPLE["mooring"]) == 2 and turn.count(last) == 1 and turn.rstrip().endswith(last)
    if is_own and tokenizer.added[last].special:
        return [last]
    return []
