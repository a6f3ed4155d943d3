"""Formats that tritok has no row for are derived from the template. These templates were written for the test."""

from dataclasses import replace

import pytest

from tests.support.formats import (
    QUESTION,
    TOOLS,
    call_message,
    chat_template,
    ids_of_text,
    own_checkpoint,
    read,
    written_turn,
)
from tritok import Processor

RAW = "{{ v if v is string else v | tojson }}"
JSON = "{{ v | tojson }}"
ARGUMENTS = "{{ c.arguments | tojson }}"
TYPE = (
    "{{ 'str' if v is string else 'bool' if v is boolean else 'num' if v is number else 'map' if v is mapping"
    " else 'list' }}"
)


def each(call, between=""):
    return "{% for c in calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def pairs(pair, between=""):
    return (
        "{% for k, v in c.arguments.items() %}" + pair + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    )


CALLS = {
    "the name as a key": "<|acts|>[" + each('{"{{ c.name }}": ' + ARGUMENTS + "}", ", ") + "]<|done|>",
    "Python, a line each": "<calls>" + each("{{ c.name }}(" + pairs("{{ k }}=" + JSON, ", ") + ")", "\n") + "</calls>",
    "Python in a fence": each(
        "```tool_code\nprint(api.{{ c.name }}("
        + pairs("{{ k }}={{ [v] | string | replace('[', '', 1) | reverse | replace(']', '', 1) | reverse }}", ", ")
        + "))\n```",
        "\n",
    ),
    "JSON in brackets": each("<|run|>{{ c.name }}(" + ARGUMENTS + ")"),
    "two tokens before JSON": each(
        '<|act|><|plugin|>\n{"name": "{{ c.name }}", "parameters": ' + ARGUMENTS + "}<|did|>"
    ),
    "a fenced list": "Action: ```json\n[\n"
    + each('  {\n    "tool_name": "{{ c.name }}",\n    "input": {{ c.arguments | tojson(indent=2) }}\n  }', ",\n")
    + "\n]\n```",
    "lines of prose": each("\nAction: {{ c.name }}\nAction Input: " + ARGUMENTS),
    "OpenAI's shape": "<|calls|>{{ m.tool_calls | tojson }}",
    "arguments in a string": each('<use>{"name": "{{ c.name }}", "input": {{ c.arguments | tojson | tojson }}}</use>'),
    "a string after the name": each("<|call|>{{ c.name }}<|with|>{{ c.arguments | tojson | tojson }}<|called|>"),
    "the name last": each('<use>{"args": ' + ARGUMENTS + ', "fn": "{{ c.name }}"}</use>', "\n"),
    "Python's repr": each("<use>{{ c }}</use>"),
    "a list in an object": '{"tool_calls": {{ calls | tojson }}}',
    "a tag for each part": each(
        "<use_tool>\n<server>default</server>\n<tool>{{ c.name }}</tool>\n<input>\n"
        + ARGUMENTS
        + "\n</input>\n</use_tool>"
    ),
    "ids and counters": each(
        '<call n="{{ loop.index }}" id="{{ m.tool_calls[loop.index0].id }}" name="{{ c.name }}">'
        + ARGUMENTS
        + "</call>"
    ),
    "names as tags": each("<{{ c.name }}>\n" + pairs("<{{ k }}>" + RAW + "</{{ k }}>\n") + "</{{ c.name }}>", "\n"),
    "CDATA": each(
        '<function name="{{ c.name }}">'
        + pairs(
            '<param name="{{ k }}">{% if v is string and ("<" in v or "\\n" in v) %}<![CDATA[{{ v }}]]>'
            "{% else %}{{ v }}{% endif %}</param>"
        )
        + "</function>",
        "\n",
    ),
    "escaped XML": each(
        "<do name='{{ c.name }}'>"
        + pairs("<arg name='{{ k }}'>{{ (v if v is string else v | tojson) | e }}</arg>")
        + "</do>"
    ),
    "a section of keys and values": "<|many|>\n"
    + each("<|one|>{{ c.name }}<|sep|>\n" + pairs("<key>{{ k }}</key>\n<val>" + RAW + "</val>\n") + "<|enough|>\n")
    + "<|no_more|>",
    "a tag for the type": each(
        "<x|call>{{ c.name }}\n"
        + pairs("<x|key>{{ k }}</x|key>\n<x|type>" + TYPE + "</x|type>\n<x|value>" + RAW + "</x|value>\n")
        + "</x|call>",
        "\n",
    ),
    "the type first": each(
        "<|go|>{{ c.name }}" + pairs("<|arg|>" + TYPE + " {{ k }}<|is|>" + RAW + "<|gra|>") + "<|og|>"
    ),
    "only opening tokens": each("<|go|>{{ c.name }}" + pairs("<|key|>{{ k }}<|value|>" + RAW) + "<|og|>"),
    "JSON values in tags": each("<go {{ c.name }}>" + pairs("<a {{ k }}>" + JSON + "</a>") + "</go>"),
    "attributes": each('<call tool="{{ c.name }}"' + pairs(" {{ k }}=" + JSON) + "/>", "\n"),
    "YAML": each("```tool\nname: {{ c.name }}\n" + pairs("{{ k }}: " + JSON + "\n") + "```", "\n"),
    "a flat object": each('<|go|>{"tool": "{{ c.name }}"' + pairs(', "{{ k }}": ' + JSON) + "}"),
    "Lisp": each("<|go|>({{ c.name }}" + pairs(" :{{ k }} " + JSON) + ")"),
    "a command line": each("<|sh|>{{ c.name }}" + pairs(" --{{ k }} " + JSON) + "<|hs|>"),
    "keys without quotes": each("<|go|>{{ c.name }}{ " + pairs("{{ k }}: " + JSON, ", ") + "}<|og|>"),
    "keywords with colons": each("@{{ c.name }}(" + pairs("{{ k }}: " + JSON, "; ") + ")", "\n"),
    "square tags": each("[CALL {{ c.name }}]\n" + pairs("[ARG {{ k }}]" + RAW + "[/ARG]\n") + "[/CALL]", "\n"),
}
THOUGHTS = {
    "tags": ("<ponder>\n{{ m.reasoning_content }}\n</ponder>\n", "{{ m.content }}"),
    "tokens": ("<|inner|>{{ m.reasoning_content }}<|outer|>", "{{ m.content }}"),
    "two blocks": ("<why>{{ m.reasoning_content }}</why>\n", "<reply>\n{{ m.content }}\n</reply>"),
    "headings": ("My steps:\n{{ m.reasoning_content }}\n[FINAL REPLY]\n", "{{ m.content }}"),
    "channels": ("<|to|>self<|says|>{{ m.reasoning_content }}<|said|>", "<|to|>all<|says|>{{ m.content }}<|said|>"),
}
HARD = {
    "port": 'Tromsø & "Vardø" <north>,\n(two) [of] {them}',
    "days": -3,
    "code": "0042",
    "metric": True,
    "tags": ["a, b", "7"],
    "opt": {"flag": "12", "draft": 1.5},
}
SAID = [
    [("tide", {"port": "Oslo"})],
    [("time", {})],
    [("tide", HARD), ("time", {}), ("tide", {"port": "7", "days": 7})],
]


def check_round_trip(processor, calls, content="", thought=""):
    message = call_message(calls, content, reasoning_content=thought)
    ids = ids_of_text(processor, written_turn(processor, message))
    prompt = processor.prepare(messages=QUESTION, tools=TOOLS)
    for step in (0, 1, 7):
        assert read(processor, prompt, ids, step) == (content, thought, calls)
    return prompt, ids


@pytest.mark.parametrize("style", CALLS)
def test_calls_are_derived_and_a_cut_invents_none(style):
    processor = Processor.from_pretrained(own_checkpoint(chat_template(CALLS[style])))
    for calls in SAID:
        check_round_trip(processor, calls)
    calls = [("tide", {"port": "Oslo", "days": 12}), ("time", {})]
    prompt, ids = check_round_trip(processor, calls, "I will look (again).")
    for length in range(1, len(ids)):
        cut = replace(prompt, reply=replace(prompt.reply, max_tokens=length))
        for plan in (prompt, cut):
            found = read(processor, plan, ids[:length])[2]
            assert found == calls[: len(found)], length


@pytest.mark.parametrize("style", THOUGHTS)
def test_reasoning_is_derived(style):
    template = chat_template(CALLS["the name as a key"], *THOUGHTS[style])
    processor = Processor.from_pretrained(own_checkpoint(template))
    for calls in ([], SAID[0]):
        for thought in ("", "One step.\nThen <another>."):
            check_round_trip(processor, calls, "It is low.", thought)
    check_round_trip(processor, SAID[0], "", "One step.")


@pytest.mark.parametrize(
    ("ending", "opener", "closer"), [("My steps:\n", "", "[FINAL REPLY]"), ("", "«muse»", "«/muse»")]
)
def test_reasoning_is_found_where_the_template_only_drops_it(ending, opener, closer):
    template = chat_template("", answer=f"{{{{ m.content.split('{closer}')[-1] }}}}")
    template += f"{{% if add_generation_prompt %}}{ending}{{% endif %}}"
    processor = Processor.from_pretrained(own_checkpoint(template))
    ids = ids_of_text(processor, f"{opener}One step.\n{closer}\nIt is low.<|over|>")
    assert read(processor, processor.prepare(messages=QUESTION), ids, 1) == ("It is low.", "One step.", [])


def test_a_template_that_writes_no_calls_may_show_the_model_an_example():
    example = 'Call so: <acts>\n{"name": <tool>, "arguments": <object>}\n...\n</acts>'
    processor = Processor.from_pretrained(own_checkpoint(example + chat_template("")))
    call = '{"name": "tide", "arguments": {"port": "Oslo"}}'
    prompt = processor.prepare(messages=QUESTION, tools=TOOLS)
    for text in (f"<acts>\n{call}\n{call}\n</acts>", f"<acts>[{call}, {call}]</acts>"):
        assert read(processor, prompt, ids_of_text(processor, text), 1) == ("", "", SAID[0] * 2)


def test_calls_that_cannot_be_read_back_stay_text_with_their_markers():
    backwards = each("<|go|>{{ c.arguments | tojson | reverse }}<|of|>{{ c.name }}<|og|>")
    processor = Processor.from_pretrained(own_checkpoint(chat_template(backwards)))
    turn = written_turn(processor, call_message(SAID[0]))
    prompt = processor.prepare(messages=QUESTION, tools=TOOLS)
    assert read(processor, prompt, ids_of_text(processor, turn)) == (turn.removesuffix("<|over|>"), "", [])
    assert processor.preprocessor.reply_format.has_unread_calls
