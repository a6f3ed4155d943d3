"""What is spared on each turn of a long conversation changes no prompt and no verdict."""

import json

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tests.support.data import assistant, user
from tritok import Processor, RequestError
from tritok.checkpoint.template.chat_template import _ENVIRONMENT, ChatTemplate
from tritok.contract.values import load_json, parse_json
from tritok.preprocessing.guides import tool_choice
from tritok.settings import Settings

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
TURN = (
    "<|im_start|>{{ m.role }}\n{{ m.content RESULT }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}"
    "{% endfor %}<|im_end|>\n"
)


def template(shown="messages", quotes_results=False):
    turn = TURN.replace("RESULT", "| tojson if m.role == 'tool' else m.content" if quotes_results else "")
    return "{{ tools | tojson if tools }}{% for m in " + shown + " %}" + turn + "{% endfor %}<|im_start|>assistant\n"


def agent_turns(count, result):
    messages = [user("When is high tide?")]
    for n in range(count):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
        messages = [*messages, assistant("") | {"tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": result.format(n)})
        yield messages


@pytest.mark.parametrize("quotes_results", [False, True])
def test_a_growing_conversation_is_rendered_once_a_turn(byte_model, monkeypatch, quotes_results):
    processor = Processor.from_pretrained(byte_model, chat_template=template(quotes_results=quotes_results))
    renders, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: renders.append(1) or render(*given))
    counts = []
    for messages in agent_turns(5, 'At "{}:00",\nlocal time.'):
        renders.clear()
        processor.prepare(messages=messages, tools=TOOLS)
        counts.append(len(renders))
    assert counts == [2, 2, 1, 1, 1]


@pytest.mark.parametrize("result", ["At {}:00.", "Done.", "tide", "a", "assistant", " "])
@pytest.mark.parametrize(
    "shown",
    [
        "messages[-9:]",
        "messages[:9]",
        "messages[:1] + messages[1:][-8:]",
        "messages if messages | length < 10 or m.role != 'tool' or m is sameas messages[-1]",
        "messages if m.tool_call_id != 'c4'",
    ],
)
def test_a_template_that_drops_only_from_a_long_conversation_is_caught(byte_model, shown, result):
    processor = Processor.from_pretrained(byte_model, chat_template=template(shown))
    *short, long = agent_turns(5, result)
    for messages in short:
        processor.prepare(messages=messages, tools=TOOLS)
    with pytest.raises(RequestError, match="would drop"):
        processor.prepare(messages=long, tools=TOOLS)


def test_a_dropped_role_is_caught_even_if_its_text_stands_elsewhere(byte_model):
    source = template("messages if m.role != 'tool'").replace("m.content", "m.reasoning_content or '' }}{{ m.content")
    processor = Processor.from_pretrained(byte_model, chat_template=source)
    processor.prepare(messages=[user("When?"), assistant("Soon."), user("When?")], tools=TOOLS)
    [messages] = agent_turns(1, "At noon.")
    with pytest.raises(RequestError, match="role tool"):
        processor.prepare(messages=[*messages, assistant("So.") | {"reasoning": "At noon."}, user("Ah.")], tools=TOOLS)


@pytest.mark.parametrize("key", ["<|im_end|>", "a<|im_end|"])
def test_a_string_that_needed_a_mask_gets_it_on_every_turn(byte_model, key):
    source = "{% for m in messages %}{{ m.content }}{% for key in m.extra %}{{ key }}>{% endfor %}{% endfor %}"
    processor = Processor.from_pretrained(byte_model, chat_template=source)
    for _ in range(2):
        ids = processor.prepare(messages=[user("Hi") | {"extra": {key: 1}}]).input_ids
        assert ids.tolist() == [[*f"Hi{key}>".encode()]]


def test_the_sandbox_gives_and_refuses_the_attributes_that_jinjas_own_does():
    def outcome(environment, value, name):
        found = environment.getattr(value, name)
        if isinstance(found, jinja2.Undefined):
            return found._undefined_exception, found._undefined_message
        return getattr(found, "__name__", found)

    keys = {"role": "user", "items": 1, "pop": 2, "_own": 3, "__class__": 4, "format": "{0.__class__}".format}
    own = ImmutableSandboxedEnvironment()
    for value in (keys, "text", ["a"], Namespace(keys), LoopContext(["a"], jinja2.Undefined), None):
        for name in (*keys, *dir(value), "missing", "_Namespace__attrs"):
            assert outcome(_ENVIRONMENT, value, name) == outcome(own, value, name), (type(value), name)
    with pytest.raises(RequestError, match="unsafe"):
        source = "{% set ns = namespace(f='{0.__class__.__name__}'.format) %}{{ ns.f(messages) }}"
        ChatTemplate({"default": source}, "test", {}).render([])


def test_a_strict_schema_is_checked_once_and_a_broken_one_every_time(byte_model, monkeypatch):
    checked, check = [], tool_choice.check_strict_cost
    monkeypatch.setattr(tool_choice, "check_strict_cost", lambda *given: checked.append(1) or check(*given))
    processor = Processor.from_pretrained(byte_model, chat_template=template(), tool_parser="hermes")

    def prepare(least):
        schema = {"title": "Checked once", "properties": {"port": {"type": "string", "minLength": least}}}
        processor.prepare(messages=[user("Hi")], tools=[{"name": "tide", "strict": True, "parameters": schema}])

    for _ in range(2):
        prepare(1)
        with pytest.raises(RequestError, match="not a valid JSON schema"):
            prepare(True)
    assert len(checked) == 1


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)), st.booleans())
def test_json_is_read_as_python_reads_it(value, escapes):
    source = json.dumps(value, ensure_ascii=escapes)
    for read in (load_json(source.encode("utf-8-sig")), parse_json("messages", source, Settings())):
        assert repr(read) == repr(value)
