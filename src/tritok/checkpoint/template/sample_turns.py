"""Has a chat template write sample turns, and cuts each down to what a model would generate."""

import re
from collections.abc import Collection
from typing import Any

from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.checkpoint.template.probe import ASKED, RESULT, TemplateProbe, probe_forms
from tritok.formats.samples import ANSWER, IDS, NAMES, SAID, SIMPLE, THOUGHT, Comparer, Said, Samples
from tritok.formats.spec import ID_WITH_NAME, filled

# Some templates write reasoning only when it is switched on, under one of these names.
_THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning": True, "thinking_mode": "thinking"}
_SPLIT = re.compile(r"""(?:split|partition)\(\s*(['"])([^\\\n]{3,64}?)\1""")
_MOST_MARKERS = 8
_MOST_HEADER_PIECES = 32


def write_samples(template: ChatTemplate, tools: bool, stops: Collection[str], compare: Comparer) -> Samples:
    probe = TemplateProbe(template, tools, probe_forms(template, tools))
    ids = list(IDS)
    if probe.forms.name_in_id:
        ids = [filled(ID_WITH_NAME, name=name, id=str(n)) for n, name in enumerate(NAMES)]

    def render(said: Said, variables: dict[str, Any]) -> str:
        reply = probe.reply(said.answer, said.thought, said.calls, ids)
        # Some templates refuse to end on a call.
        text = probe.render(reply, variables=variables)
        if not text and said.calls:
            text = probe.render(reply, *map(probe.result, ids[: len(said.calls)]), variables=variables)
        return text.rpartition(ASKED)[2]

    wanted = {kind: said for kind, said in SAID.items() if tools or not said.calls}
    variables: dict[str, Any] = {}
    for attempt in ({}, *({name: value} for name, value in _THINKING_ON.items() if name in template.text(tools))):
        if any(THOUGHT in render(said, attempt) for said in wanted.values() if said.thought):
            variables = attempt
            break
    texts = {kind: render(said, variables) for kind, said in wanted.items()}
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
    turns = {kind: _up_to_stop(turn, stops) for kind, turn in turns.items()}
    ending = ""
    if prompt.startswith(header):
        ending = prompt.removeprefix(header)
    return Samples(header, turns, ending, _up_to_stop(any_call[len(header) :], stops))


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


def _up_to_stop(text: str, stops: Collection[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text
