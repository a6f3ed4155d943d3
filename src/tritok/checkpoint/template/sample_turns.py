"""Has a chat template write sample turns, and cuts each down to what a model would generate."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.checkpoint.template.message_keys import Placement, find_placement
from tritok.checkpoint.template.probe import ASKED, RESULT, TemplateProbe, probe_forms
from tritok.formats.samples import ANSWER, IDS, NAMES, SAID, SIMPLE, THOUGHT, Comparer, Said, Samples
from tritok.formats.spec import ID_WITH_NAME, filled

# Some templates write reasoning only when it is switched on, under one of these names.
_THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning": True, "thinking_mode": "thinking"}
_SPLIT = re.compile(r"""(?:split|partition)\(\s*(['"])([^\\\n]{3,64}?)\1""")
_MOST_MARKERS = 8
_MOST_HEADER_PIECES = 32


class _TurnWriter:
    """Renders the assistant's turn, from the end of the user's words on."""

    def __init__(self, template: ChatTemplate, tools: bool) -> None:
        self.probe = TemplateProbe(template, tools, probe_forms(template, tools))
        self.variables: dict[str, Any] = {}
        self.placement: Placement | None = None
        self._ids = list(IDS)
        if self.probe.forms.name_in_id:
            self._ids = [filled(ID_WITH_NAME, name=name, id=str(n)) for n, name in enumerate(NAMES)]

    def write(self, said: Said) -> str:
        """A template may demand reasoning, or words beside a call. It then gets them, and they are taken out again."""
        text = self._render(said)
        if not text and not said.thought:
            text = self._render(replace(said, thought=THOUGHT)).replace(THOUGHT, "")
        if not text and not said.answer:
            text = self._render(replace(said, answer=ANSWER)).replace(ANSWER, "")
        return text

    def _render(self, said: Said) -> str:
        probe = self.probe
        reply = probe.reply(said.answer, said.thought, said.calls, self._ids)
        if said.thought and self.placement:
            reply |= self.placement(said.answer, said.thought)
        # Some templates refuse to end on a call.
        text = probe.render(reply, variables=self.variables)
        if not text and said.calls:
            text = probe.render(reply, *map(probe.result, self._ids[: len(said.calls)]), variables=self.variables)
        return text.rpartition(ASKED)[2]


def write_samples(template: ChatTemplate, tools: bool, stops: Collection[str], compare: Comparer) -> Samples:
    writer, source = _TurnWriter(template, tools), template.text(tools)
    probe = writer.probe
    wanted = {kind: said for kind, said in SAID.items() if tools or not said.calls}
    for variables in ({}, *({name: value} for name, value in _THINKING_ON.items() if name in source)):
        writer.variables = variables
        if any(THOUGHT in writer.write(said) for said in wanted.values() if said.thought):
            break
    else:
        writer.variables = variables = {}
        writer.placement = find_placement(probe, source, compare)
    # Some templates put instructions after the last message, whatever that is.
    after_question = probe.render(variables=variables).rpartition(ASKED)[2]
    trailer = max((after_question.partition(stop)[2] for stop in stops), key=len, default="")
    texts = {kind: writer.write(said).removesuffix(trailer if trailer.strip() else "") for kind, said in wanted.items()}
    any_call = texts.get("call", "")
    texts = {kind: text for kind, text in texts.items() if _shows(text, SAID[kind])}
    if "call" not in texts:
        texts = {kind: text for kind, text in texts.items() if not SAID[kind].calls}
    if not texts:
        return Samples()

    prompt = probe.render(prompt=True, variables=variables).rpartition(ASKED)[2]
    header = _header(prompt, list(texts.values()), compare)
    turns = {kind: text[len(header) :] for kind, text in texts.items()}
    # A template may space the header of an earlier turn otherwise than that of the prompt.
    rest, pattern = "", ""
    for piece in compare.pieces(prompt.removeprefix(header))[:_MOST_HEADER_PIECES]:
        longer = pattern + r"\s*" + re.escape(piece.strip())
        if not all(re.match(longer, turn) for turn in turns.values()):
            break
        rest, pattern = rest + piece, longer
    if rest.strip():
        header += rest
        turns = {kind: re.sub(pattern + r"\s*", "", turn, count=1) for kind, turn in turns.items()}
    turn_end = _stops_before_call(turns.get("call", ""), stops)
    turns = {kind: _up_to_stop(turn, stops, turn_end if SAID[kind].calls else ()) for kind, turn in turns.items()}
    ending = ""
    if prompt.startswith(header):
        ending = prompt.removeprefix(header)
    return Samples(header, turns, ending, _up_to_stop(any_call[len(header) :], stops, turn_end), turn_end)


def dropped_up_to(template: ChatTemplate) -> str:
    """The marker up to which the template drops an earlier answer's text, as it would drop reasoning; or empty."""
    probe = TemplateProbe(template, False, probe_forms(template, False))
    for _, marker in _SPLIT.findall(template.text())[:_MOST_MARKERS]:
        text = probe.render(probe.reply(THOUGHT + marker + ANSWER), probe.say("user", RESULT))
        if ANSWER in text and THOUGHT not in text and any(map(str.isalpha, marker)):
            return str(marker)
    return ""


def prompt_with_tools(template: ChatTemplate) -> str:
    return TemplateProbe(template, True, probe_forms(template, True)).render(prompt=True)


def before_user_turn(template: ChatTemplate) -> str:
    """What stands between an answer and the user's next words."""
    probe = TemplateProbe(template, False, probe_forms(template, False))
    return probe.render(probe.reply(ANSWER), probe.say("user", RESULT)).partition(ANSWER)[2].partition(RESULT)[0]


def _shows(text: str, said: Said) -> bool:
    if said.thought and THOUGHT not in text:
        return False
    if not said.calls:
        return ANSWER in text
    if said.calls[0] == SIMPLE:
        return text.count(SIMPLE["haven"]) >= len(said.calls)
    return NAMES[0] in text


def _header(prompt: str, texts: list[str], compare: Comparer) -> str:
    """What every turn starts with, as far as the generation prompt has it too."""
    shared = texts[0]
    for text in texts[1:]:
        shared = compare.shared_start(shared, text)
    header = compare.shared_start(shared, prompt)
    # The prompt may have instructions of its own before the assistant's header.
    more = ""
    for piece in compare.pieces(shared[len(header) :])[:8]:
        more += piece
        if more.strip() and prompt.rstrip().endswith(header[-8:] + more.rstrip()):
            return header + more
    return header


def _stops_before_call(turn: str, stops: Collection[str]) -> tuple[str, ...]:
    """The stop token that a call starts with, as a message of its own. Another must be left for the engine."""
    found = tuple(stop for stop in stops if turn.lstrip().startswith(stop))
    return found if len(found) < len(stops) else ()


def _up_to_stop(text: str, stops: Collection[str], before_calls: Collection[str]) -> str:
    """The stops in `before_calls` count only after the last call's name."""
    last_call = max(0, *map(text.rfind, NAMES))
    for stop in stops:
        start = last_call if stop in before_calls else 0
        text = text[:start] + text[start:].partition(stop)[0]
    return text
