"""The parts of calls that a reader gives out before the reply has ended."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import user
from tritok import Processor

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "object"}}}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": {"name": "Tromsø }"}}}</tool_call>'
END = 257


@pytest.fixture(scope="module")
def processor(byte_model):
    return Processor.from_pretrained(byte_model, tool_parser="hermes", reasoning_parser="think")


def read(processor, text, size=1, **fields):
    """The reply, and each call that was begun as its id, name, pieces and whether it was completed."""
    reader = processor.reader(processor.prepare(messages=[user("Hi")], tools=TOOLS, **fields))
    ids = [*text.encode(), END]
    deltas = [reader.feed(ids[start : start + size]) for start in range(0, len(ids), size)]
    calls = []
    for part in [part for delta in (*deltas, reader.finish()) for part in delta.call_parts]:
        if part.name:
            assert part.number == len(calls)
            calls.append({"id": part.id, "name": part.name, "pieces": [], "is_whole": False})
        else:
            assert part.number == len(calls) - 1 and not calls[-1]["is_whole"]
            calls[-1]["pieces"].append(part.arguments)
            calls[-1]["is_whole"] = part.is_last
    return reader.reply, calls


def test_arguments_come_in_pieces(processor):
    reply, [first, second] = read(processor, f"Look.{CALL}\n{CALL}")
    assert len(first["pieces"]) > 5 and first["id"] != second["id"]
    assert json.loads("".join(second["pieces"])) == {"port": {"name": "Tromsø }"}}
    assert [call["id"] for call in reply.tool_calls] == [first["id"], second["id"]]


FRAGMENTS = [CALL, CALL[:30], CALL[:-14], CALL[:-12], CALL.replace("tide", "ebb"), "<think>", "</think>", "Hm. ", "\n"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=4), st.integers(1, 40), st.integers(1, 300), st.booleans())
def test_only_the_replys_own_calls_ever_have_arguments_that_parse(processor, fragments, size, limit, parallel):
    reply, calls = read(processor, "".join(fragments), size, max_tokens=limit, parallel_tool_calls=parallel)
    whole = [(call["id"], call["name"], "".join(call["pieces"])) for call in calls if call["is_whole"]]
    assert whole == [(call["id"], *call["function"].values()) for call in reply.tool_calls]
    for call in calls:
        if not call["is_whole"]:
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(call["pieces"]))


def test_a_draft_in_the_reasoning_is_never_begun(processor):
    reply, calls = read(processor, f"<think>Perhaps\n{CALL}\nOr not.</think>No.")
    assert (reply.text, calls) == ("No.", [])
