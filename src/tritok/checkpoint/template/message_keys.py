"""Finds what a chat template reads from an assistant's message beyond OpenAI's keys, and what it then writes."""

import itertools
import re
from collections.abc import Callable, Iterator

import jinja2
from jinja2 import nodes
from jinja2.ext import loopcontrols

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import ASKED, RESULT, TemplateProbe
from tritok.formats.samples import ANSWER, SIMPLE, THOUGHT, Comparer
from tritok.formats.spec import ReplyFormat

# Takes the answer and the reasoning, and returns the keys that a message needs for them.
Placement = Callable[[str, str], Message]

_CODE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_KEY = re.compile(r"""(?<=[\w\])])\.([a-z_]\w*)\b(?!\()|(?:\[|\.get\(|attr\(|attribute=)\s*['"](\w+)['"]""")
_QUOTED_WORD = re.compile(r"""['"](\w+)['"]""")
_ABOUT_REASONING = re.compile("think|thought|reason|rational|analy|reflect|scratch|monolog|plan|inner|cot$")
_ABOUT_MEDIA = re.compile("image|img|vision|video|audio|media", re.IGNORECASE)
_USUAL_KEYS = frozenset(("role", "content", "name", "type", "id", "function", "arguments", "tool_calls"))
_ANSWER_TYPES = ("text", "response", "answer", "output_text", "final")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_THOUGHT_IN_TAGS = re.compile(rf"(<([^\s<>]+)>)\s*{THOUGHT}\s*(</\2>)")
_MOST_KEYS = 48


def keys_read(text: str) -> list[str]:
    """The keys that a template's text looks up on anything, those that sound like reasoning first."""
    found = dict.fromkeys(dotted or quoted for code in _CODE.findall(text) for dotted, quoted in _KEY.findall(code))
    keys = [key for key in found if key not in _USUAL_KEYS]
    return sorted(keys, key=lambda key: not _ABOUT_REASONING.search(key))[:_MOST_KEYS]


def find_placement(probe: TemplateProbe, text: str, compare: Comparer) -> Placement | None:
    """The key or structure under which a template takes reasoning, for one that ignores the usual keys."""
    plain = {ANSWER: probe.reply(ANSWER)}
    if probe.tools:
        plain[SIMPLE["haven"]] = probe.reply(calls=[SIMPLE])
    placements = list(_placements(text))
    for word, message in plain.items():
        usual = probe.render(message).rpartition(ASKED)[2]
        for placement, is_named in placements:
            turn = probe.render(message | placement(ANSWER * (word == ANSWER), THOUGHT)).rpartition(ASKED)[2]
            before, found, after = turn.partition(THOUGHT)
            if not found or word not in after or before.endswith(("'", '"')):
                continue
            # A key of any other name may hold a recipient or a date. Reasoning has tags of its own on both sides.
            sides = (before, after.partition(word)[0])
            has_tags = all(any(_is_new_tag(each, usual, compare) for each in compare.pieces(s)) for s in sides)
            if has_tags or (is_named and sides[1].strip()):
                return placement
    return None


def _is_new_tag(piece: str, plain_turn: str, compare: Comparer) -> bool:
    return compare.is_tag(piece) and piece not in plain_turn


def _placements(text: str) -> Iterator[tuple[Placement, bool]]:
    """Each way to give reasoning that the template's text suggests, and whether a word in it says reasoning."""
    keys = keys_read(text)
    named = [key for key in keys if _ABOUT_REASONING.search(key)]
    words = dict.fromkeys(word for code in _CODE.findall(text) for word in _QUOTED_WORD.findall(code))
    kinds = [word for word in words if _ABOUT_REASONING.search(word) and re.search(rf"==\s*['\"]{word}['\"]", text)]
    answer_types = [kind for kind in _ANSWER_TYPES if kind in words] or ["text"]
    looped = [key for key in keys if re.search(rf"\bfor\s+\w+\s+in\b[^%]*\b{key}\b", text)]
    paths = [["content"], *(["content", key] for key in _keys_in("content", text)), *([key] for key in looped[:4])]
    for key in named:
        yield _under(key), True
    for kind, answer_type in itertools.product(kinds[:4], answer_types):
        for path in paths:
            yield _in_parts(path, kind, answer_type, named), True
    for key in keys:
        if key not in named:
            yield _under(key), False
    for outer in ("content", *keys):
        for key in _keys_in(outer, text):
            if outer in named or key in named:
                yield _under(outer, key), True
                yield _under(outer, 0, key), True


def _keys_in(outer: str, text: str) -> list[str]:
    """The keys that a template looks up on the value of `outer`, or on its first item."""
    found = re.findall(rf"""\b{outer}['"\])]*(?:\[0\])?(?:\.get\(['"]|\[['"]|\.)([a-z_]\w*)\b(?!\()""", text)
    return list(dict.fromkeys(found))[:4]


def with_other_reasoning_tags(written: ReplyFormat, probe: TemplateProbe, text: str) -> ReplyFormat:
    """A template may have a key for each level of reasoning, and write each between tags of its own."""
    for key in filter(_ABOUT_REASONING.search, keys_read(text)):
        found = _THOUGHT_IN_TAGS.search(probe.render(probe.reply(ANSWER) | {key: THOUGHT}))
        if found and found[1] not in written.reasoning_open:
            written = written.joined(ReplyFormat(reasoning_open=(found[1],), reasoning_close=(found[3],)))
    return written


def _under(key: str, *steps: str | int) -> Placement:
    def place(answer: str, thought: str) -> Message:
        value: object = thought
        for step in reversed(steps):
            value = [value] if step == 0 else {step: value}
        if key == "content" and isinstance(value, dict):
            value = dict.fromkeys(_ANSWER_TYPES, answer) | value
        return {key: value}

    return place


def _in_parts(path: list[str], kind: str, answer_type: str, keys: list[str]) -> Placement:
    def place(answer: str, thought: str) -> Message:
        parts = [{"type": kind} | dict.fromkeys((kind, "text", "content", *keys), thought)]
        if answer:
            parts.append({"type": answer_type} | dict.fromkeys((answer_type, "text", "content"), answer))
        if len(path) == 1:
            return {path[0]: parts}
        return {path[0]: {path[1]: parts}}

    return place


def tokens_in_turn(probe: TemplateProbe, text: str, control: re.Pattern[str], known: set[str]) -> set[str]:
    """The control tokens, other than `known`, that the template may write in an assistant's turn and nowhere else."""
    question = probe.say("user", ASKED)
    around = [probe.render_all([probe.say("system", RESULT), question]), probe.render(prompt=True)]
    around.append(probe.render(probe.reply(ANSWER), question).rpartition(ANSWER)[2].partition(ASKED)[0])
    around.append(after_call(probe))
    left = set(control.findall(text)) - known - set(control.findall("".join(around)))
    left = {token for token in left if not _ABOUT_MEDIA.search(token)}
    if not left:
        return set()
    written = [probe.render(probe.reply(ANSWER) | {key: THOUGHT}).rpartition(ASKED)[2] for key in keys_read(text)]
    written += _texts_for_assistant(text)
    return left.intersection(control.findall("\n".join(written)))


def after_call(probe: TemplateProbe) -> str:
    """What the template writes between a call's last argument and the next reply, the result included."""
    text = probe.render(probe.reply(calls=[SIMPLE]), probe.result(), prompt=True).rpartition(ASKED)[2]
    return text.rpartition(SIMPLE["mooring"])[2]


def _texts_for_assistant(text: str) -> Iterator[str]:
    """The fixed texts that the template may print in its branches for the assistant's role."""
    try:
        tree = jinja2.Environment(extensions=[loopcontrols]).parse(_GENERATION_TAG.sub("", text))
    except jinja2.TemplateSyntaxError:
        return
    constants = {
        each.target.name: str(each.node.value)
        for each in tree.find_all(nodes.Assign)
        if isinstance(each.target, nodes.Name) and isinstance(each.node, nodes.Const)
    }
    for branch in tree.find_all(nodes.If):
        for statement in _statements_for_assistant(branch):
            for output in (statement, *statement.find_all(nodes.Output)):
                if isinstance(output, nodes.Output):
                    yield from _printed(output, constants)


def _statements_for_assistant(branch: nodes.If) -> list[nodes.Node]:
    tests = [each.test for each in (branch, *branch.elif_)]
    if _compared_with(branch.test, "eq") == {"assistant"}:
        return branch.body
    if _compared_with(branch.test, "ne") == {"assistant"}:
        return branch.else_
    roles = set().union(*(_compared_with(test, "eq") for test in tests))
    if {"user", "tool"} <= roles and "assistant" not in roles:
        return branch.else_
    return []


def _compared_with(test: nodes.Node, operator: str) -> set[str]:
    """The roles that a condition compares something with."""
    operands = (each for each in test.find_all(nodes.Operand) if each.op == operator)
    values = {str(each.expr.value) for each in operands if isinstance(each.expr, nodes.Const)}
    return values & {"system", "user", "assistant", "tool"}


def _printed(node: nodes.Node, constants: dict[str, str]) -> Iterator[str]:
    """Leaves out the texts that an expression only searches for, or replaces."""
    if isinstance(node, nodes.TemplateData):
        yield node.data
    elif isinstance(node, nodes.Const):
        yield str(node.value)
    elif isinstance(node, nodes.Name):
        yield constants.get(node.name, "")
    elif isinstance(node, (nodes.Output, nodes.Add, nodes.Concat, nodes.CondExpr)):
        for child in node.iter_child_nodes(exclude=("test",)):
            yield from _printed(child, constants)
