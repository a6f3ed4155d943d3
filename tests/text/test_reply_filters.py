"""A reply filter sees the answer, the reasoning and each string in a call's arguments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import ROOT, make_folder, user
from tests.support.formats import tool
from tritok import Processor, RequestError, TritokError

TOOLS = [tool("tide", {"port": {"type": "string"}})]
END = 257
# It shows where each filter begins and ends, holds back the last character, and adds what JSON must escape.
MARKER = """
class Marker:
    held = '"'
    def feed(self, text):
        text = self.held + text.upper()
        self.held = text[-1]
        return text[:-1]
    def finish(self):
        return self.held + "\\\\"
def reply_filter():
    return Marker()
"""


def marked(value):
    if isinstance(value, str):
        return f'"{value.upper()}\\'
    if isinstance(value, list):
        return list(map(marked, value))
    if isinstance(value, dict):
        return {marked(key) if "@" in key else key: marked(item) for key, item in value.items()}
    return value


def load(model, folder, source=MARKER, tool_parser="hermes"):
    plugin = make_folder(folder, {"marker.py": source}) / "marker.py"
    return Processor.from_pretrained(model, plugin=plugin, tool_parser=tool_parser, reasoning_parser="think")


@pytest.fixture(scope="module")
def processor(byte_model, tmp_path_factory):
    return load(byte_model, tmp_path_factory.mktemp("plugin"))


def call(arguments, name="tide"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def read(processor, text, size=1, **fields):
    """The whole reply, its deltas, and the arguments that were streamed."""
    reader = processor.reader(processor.prepare(messages=[user("Hi")], tools=TOOLS, **fields))
    ids = [*text.encode(), END]
    deltas = [*(reader.feed(ids[start : start + size]) for start in range(0, len(ids), size)), reader.finish()]
    return reader.reply, deltas, [part.arguments for delta in deltas for part in delta.call_parts]


strings = st.text('ab"\\\n{}[],: é🦩', max_size=6)
keys = st.sampled_from(["port", "ship_name", "bob@example.org"])
values = st.recursive(
    strings | st.integers(0, 99) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(keys, values, max_size=3), st.integers(1, 300))
def test_each_part_and_each_string_gets_a_filter_of_its_own(processor, arguments, size):
    reply, _, pieces = read(processor, f"<think>hm</think>low{call(arguments)}", size)
    [made] = reply.tool_calls
    assert (reply.reasoning, reply.text) == (marked("hm"), marked("low"))
    assert json.loads(made["function"]["arguments"]) == marked(arguments)
    assert "".join(pieces) == made["function"]["arguments"]


def test_arguments_still_stream_and_the_reasoning_ends_before_the_answer(processor):
    _, deltas, pieces = read(processor, f"<think>hm</think>low{call({'port': 'longyearbyen'})}")
    assert len(pieces) > 10 and "l" not in "".join(pieces)
    last_thought = max(n for n, delta in enumerate(deltas) if delta.reasoning)
    assert not any(delta.text for delta in deltas[:last_thought])


def test_a_call_that_is_cut_or_malformed_shows_nothing_unfiltered(processor):
    broken = call({"port": "secret"}).replace("}}", " oops")
    for fields, text in (({}, broken), ({"max_tokens": 58}, "")):
        reply, _, pieces = read(processor, broken, **fields)
        assert reply.text == marked(text) and "SEC" in "".join(pieces) and "sec" not in "".join(pieces)


def test_a_made_up_name_is_filtered(processor):
    assert read(processor, call({}, "secret"))[0].tool_calls[0]["function"]["name"] == marked("secret")


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_xml", '<tool_call><function=tide><parameter=port>\na"\\\nb\n</parameter></function></tool_call>'),
        ("pythonic", r"""[tide(port='a"\\\nb')]"""),
    ],
)
def test_other_syntaxes(byte_model, tmp_path, parser, text):
    _, _, pieces = read(load(byte_model, tmp_path, tool_parser=parser), text)
    assert json.loads("".join(pieces)) == marked({"port": 'a"\\\nb'})


@pytest.mark.parametrize("part", ["answer", "reasoning", "calls"])
def test_filters_narrows_it(byte_model, tmp_path, part):
    processor = load(byte_model, tmp_path, f"FILTERS = ({part!r},){MARKER}")
    reply, _, pieces = read(processor, f"<think>a</think>a{call({'port': 'a'})}")
    found = {"answer": reply.text, "reasoning": reply.reasoning, "calls": json.loads("".join(pieces))["port"]}
    assert found == dict.fromkeys(found, "a") | {part: marked("a")}


@pytest.mark.parametrize("value", ["'answer'", "()", "('answers',)", "None", "[['answer']]"])
def test_a_bad_filters_is_refused_at_load(byte_model, tmp_path, value):
    with pytest.raises(TritokError, match=r"FILTERS is .* answer, reasoning, calls"):
        load(byte_model, tmp_path, f"FILTERS = {value}{MARKER}")


@pytest.mark.parametrize("field", ["logprobs", "return_generation_logits"])
def test_no_output_shows_the_tokens_behind_a_filter(byte_model, field):
    processor = Processor.from_pretrained(byte_model, plugin=ROOT / "examples/redact.py")
    with pytest.raises(RequestError, match=f"{field} would show"):
        processor.prepare(text_input="Hi", **{field: True})
