"""examples/redact.py covers all of a conversation."""

import json
import runpy
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import ROOT, user

PLUGIN = runpy.run_path(str(ROOT / "examples/redact.py"))
edit, redact = PLUGIN["edit_request"], PLUGIN["redact"]
BOB = "bob@bücher.de"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_every_place_in_a_conversation_is_covered():
    arguments = {"to": [f"Hi\n{BOB}"], BOB: 4111111111111111}
    calls = [
        {"id": "call_1700000000000", "function": {"name": "f", "arguments": written}}
        for written in (arguments, json.dumps(arguments))
    ]
    thinking = [{"type": "thinking", "thinking": BOB}]
    messages = [
        user(BOB) | {"name": BOB},
        {"role": "assistant", "content": thinking, "reasoning_content": BOB, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1700000000000", "content": json.dumps({"from": BOB})},
    ]
    tools = [{"function": {"name": "f", "description": BOB, "parameters": {"maximum": 2**53}}}]
    request = edit({"messages": messages, "tools": tools, "documents": [{"title": BOB, "text": BOB}]})
    text = json.dumps(request)
    assert not any(piece in text for piece in ("bob", "cher", "4111"))
    assert text.count("call_1700000000000") == 3 and str(2**53) in text
    written = request["messages"][1]["tool_calls"][1]["function"]["arguments"]
    assert json.loads(written) == {"to": ["Hi\n[email]"], "[email]": "[card]"}


def test_text_is_covered_across_parts_and_media_is_left_alone():
    image = {"type": "image", "base64": "A4111111111111111A"}
    content = [*parts("To bo", "b@exam", "ple.org, 4111 1111 ", "1111 1111 or a@b.org!"), image]
    [message] = edit({"messages": [user(content)]})["messages"]
    assert message["content"] == [*parts("To [email]", "", ", [card]", " or [email]!"), image]


@pytest.mark.parametrize("address", [BOB, "bu\u0308cher@a.de", "иван@почта.рф", "用户@例子.公司", "राम@डाटामेल.भारत"])
def test_an_address_may_be_in_any_script(address):
    assert redact(f"To {address}.") == "To [email]."


def test_the_words_beside_an_address_stay():
    assert redact("请发给bob@example.org谢谢") == "请发给[email]谢谢"


@given(st.lists(st.sampled_from(["ü", "@", "b.de", " ", "\u0308", "4111 1111", "-", ".", "潮", "。"]), max_size=14))
def test_a_reply_is_redacted_however_it_is_split(pieces):
    redactor = PLUGIN["reply_filter"]()
    assert "".join(map(redactor.feed, pieces)) + redactor.finish() == redact("".join(pieces))


@pytest.mark.parametrize("unit", ["a", "潮", "a@", "a.", "a潮", "1 "])
def test_a_long_word_takes_linear_time(unit):
    start = time.process_time()
    redact("a@" + unit * 50_000)
    assert time.process_time() - start < 1
