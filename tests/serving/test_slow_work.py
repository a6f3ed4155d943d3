"""Which requests are prepared on the thread that streams, and which in a worker."""

import pytest

from tests.support.data import preprocessor, user
from tritok.contract.messages import Notices
from tritok.serving.offload.preparer import Preparer

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
JSON = {"guided_decoding_guide_type": "json"}


@pytest.mark.parametrize(
    ("fields", "is_quick"),
    [
        ({}, True),
        ({"tools": TOOLS, "tool_choice": "auto"}, True),
        (JSON, True),
        ({"tools": TOOLS, "tool_choice": "required"}, False),
        ({"tools": TOOLS, **JSON}, False),
        ({"tools": [{"name": "tide", "strict": True, "parameters": {"title": "New"}}]}, False),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a+"}, False),
        ({"guided_decoding_guide_type": "ebnf_grammar", "guided_decoding_guide": 'root ::= "a"'}, False),
        ({"messages": [user("a")] * 1000}, False),
        ({"messages": [user("a" * 200_000)]}, False),
    ],
)
def test_prepare_says_when_it_reaches_slow_work(byte_model, fields, is_quick):
    preparer = Preparer(preprocessor(byte_model, backend="llmapi", tool_parser="hermes"), Notices())
    assert bool(preparer.prepare_if_quick([{"messages": [user("Hi")], **fields}])) == is_quick


def test_a_strict_tool_needs_a_worker_only_the_first_time(byte_model):
    preparer = Preparer(preprocessor(byte_model, tool_parser="hermes"), Notices())
    rows = [{"messages": [user("Hi")], "tools": [{"name": "a", "strict": True, "parameters": {"title": "Once"}}]}]
    assert preparer.prepare_if_quick(rows) is None
    [first] = preparer.prepare(rows, lambda: False)
    assert preparer.prepare_if_quick(rows)[0].reply == first.reply


def test_a_template_that_loops_on_a_short_message_is_slow_work(byte_model):
    loops = "{% if messages[0].content == 'spin' %}{% for _ in range(99999) %}{% for _ in range(99999) %}"
    template = loops + "{% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}"
    preparer = Preparer(preprocessor(byte_model, chat_template=template), Notices())
    assert preparer.prepare_if_quick([{"messages": [user("spin")]}]) is None
