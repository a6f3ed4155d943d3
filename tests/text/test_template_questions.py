"""Templates that show their format only when asked the right way. They were written for the test."""

import json
import logging

import pytest

from tests.support.formats import QUESTION, TOOLS, chat_template, ids_of_text, own_checkpoint, read
from tritok import Processor
from tritok.cli import main
from tritok.serving.metrics import Metrics, Series

CALLS = "{% for c in calls %}<|do|>{{ c | tojson }}<|done|>{% endfor %}"
CALL = '{"name": "time", "arguments": {}}'
TIME = [("time", {})]


def template(turn, calls=CALLS):
    """`turn` writes all that an assistant's message `m` has before its calls."""
    text = chat_template(calls, answer="@").replace("{% if m.reasoning_content %}{% endif %}", "")
    return text.replace("{% if m.content %}@{% endif %}", turn)


def why(value):
    return f"{{% if {value} %}}<|why|>{{{{ {value} }}}}<|so|>{{% endif %}}"


def demand(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def parts(items, kind, key, answer="text"):
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for part in {items} %}}{{% if part.type == '{kind}' %}}<|why|>{{{{ part.{key} }}}}<|so|>"
        f"{{% elif part.type == '{answer}' %}}{{{{ part.text }}}}{{% endif %}}{{% endfor %}}{{% endif %}}"
    )


def reading(text, reply, tools=TOOLS):
    processor = Processor.from_pretrained(own_checkpoint(text))
    prompt = processor.prepare(messages=QUESTION, tools=tools)
    return read(processor, prompt, ids_of_text(processor, reply + "<|over|>"), 1)


WORDS = "{{ m.content }}"
TURNS = {
    "reasoning is demanded": demand("not m.reasoning_content") + why("m.reasoning_content") + WORDS,
    "demanded beside calls": demand("m.tool_calls and not m.thinking") + why("m.thinking") + WORDS,
    "words are demanded": demand("not m.content") + why("m.reasoning_content") + WORDS,
    "another key": why("m.rationale") + WORDS,
    "another key, demanded": demand("not m.rationale") + why("m.rationale") + WORDS,
    "a key whose name says nothing": why("m.get('aside')") + WORDS,
    "an empty block": "<|why|>{{ m['thought'] }}<|so|>" + WORDS,
    "a key in a key": "{% if m.extra %}" + why("m.extra.analysis") + "{% endif %}" + WORDS,
    "a part of its own": parts("m.content", "reasoning", "summary_of_thought"),
    "blocks in the content": parts("m.content.blocks", "thoughts", "text", answer="response"),
}


@pytest.mark.parametrize("style", TURNS)
def test_reasoning_and_calls_are_found(style, caplog):
    text = template(TURNS[style])
    assert reading(text, f"<|why|>Hm.<|so|>Wait.<|do|>{CALL}<|done|>") == ("Wait.", "Hm.", TIME)
    assert reading(text, "<|why|>Hm.<|so|>Nine.", tools=None) == ("Nine.", "Hm.", [])
    assert not caplog.records


def test_each_level_of_reasoning_may_have_tags_of_its_own():
    turn = (
        demand("m.think_fast is not defined and m.reasoning_content is not defined")
        + "{% if m.think_fast %}<x|fast>{{ m.think_fast }}</x|fast>"
        "{% else %}<x|slow>{{ m.reasoning_content }}</x|slow>{% endif %}"
    )
    opening = "{% if add_generation_prompt %}<x|{{ 'fast' if reasoning_effort == 'low' else 'slow' }}>{% endif %}"
    processor = Processor.from_pretrained(own_checkpoint(template(turn + WORDS) + opening))
    for effort, tag in (("low", "fast"), ("high", "slow")):
        prompt = processor.prepare(messages=QUESTION, tools=TOOLS, chat_template_kwargs={"reasoning_effort": effort})
        ids = ids_of_text(processor, f"Hm.</x|{tag}>Wait.<|do|>{CALL}<|done|>")
        assert read(processor, prompt, ids, 1) == ("Wait.", "Hm.", TIME)


def test_a_key_that_names_a_recipient_is_not_reasoning():
    text = template("{% if m.recipient %}to={{ m.recipient }}: {% endif %}" + WORDS)
    assert reading(text, "to=Ann: Nine.") == ("to=Ann: Nine.", "", [])


LISTED = '[{"tool_name": "time", "parameters": {}}]'
EXAMPLE = '[\n  {"tool_name": the name, "parameters": an object}\n]'


@pytest.mark.parametrize(
    ("instruction", "reply"),
    [
        (f"Answer so:\n```\n{EXAMPLE}\n```", f"```\n{LISTED}\n```"),
        (f"Answer so:\n```\n{EXAMPLE}\n```", LISTED),
        (f"Write 'Deeds:' and a list, for example:\n```json\n{EXAMPLE}```", f"Deeds: ```json\n{LISTED}\n```"),
        ('Reply\n```tool_call\n{"name": ..., "args": ...}\n```', '```tool_call\n{"name": "time", "args": {}}\n```'),
        (f"Answer with {EXAMPLE} alone.", LISTED),
    ],
)
def test_calls_are_read_as_the_instructions_show(instruction, reply):
    assert reading(instruction + template(WORDS, calls=""), reply) == ("", "", TIME)


@pytest.mark.parametrize(
    "turn",
    [
        WORDS + "{% if m.score is defined and m.score > 1 %}<|mood|>{% endif %}",
        "{% macro note(m) %}{% if m.felt %}<|mood|>{% endif %}{% endmacro %}" + WORDS + "{{ note(m) }}",
    ],
    ids=["on a condition", "in a macro"],
)
def test_a_token_that_no_format_explains_stays_and_is_named_and_counted(turn, caplog, capsys):
    text = template(turn)
    if "score" in turn:
        text = text.replace("m.role != 'assistant'", "m.role == 'user' or m.role == 'tool'")
    folder = own_checkpoint(text)
    with caplog.at_level(logging.WARNING):
        processor = Processor.from_pretrained(folder)
    assert "writes <|mood|> in an assistant's turn" in caplog.text

    metrics = Metrics()
    for tools in (None, TOOLS):
        reader = processor.reader(processor.prepare(messages=QUESTION, tools=tools))
        reader.feed(ids_of_text(processor, "Nine.<|mood|>glad<|turn|><|do|>time"))
        reader.finish()
        assert reader.reply.text.startswith("Nine.<|mood|>glad") and "<|turn|>" not in reader.reply.text
        metrics.finished(reader.reply)
    counts = metrics.take()
    assert (counts[Series("unexplained_tokens_total")], counts[Series("unread_calls_total")]) == (2, 1)

    main(["inspect", str(folder), "--json"])
    assert json.loads(capsys.readouterr().out)["unexplained_tokens"] == ["<|mood|>"]
