"""Stop strings apply only to the answer, and `min_tokens` holds back every stop."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import user
from tests.support.formats import ids_of_text, public_processor, public_replies, read, tool
from tritok import Processor, RequestError
from tritok.contract.prompt import ReplyPlan
from tritok.contract.tensors import PREPARED_NAMES, REPLY_PLAN
from tritok.postprocessing.reader import whole_reply
from tritok.postprocessing.tokens import Score
from tritok.serving.tensors import prepared_outputs

TOOLS = [tool("tide", {"port": {"type": "string"}})]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "St. John"}}\n</tool_call>'
START, END = 256, 257


@pytest.fixture(scope="module")
def processor(byte_model):
    return Processor.from_pretrained(byte_model, tool_parser="hermes", reasoning_parser="think")


def ids_of(*parts):
    return [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]


def reply_to(processor, prompt, ids, size=1):
    reader = processor.reader(prompt)
    tokens = []
    for start in range(0, len(ids), size):
        chunk = ids[start : start + size]
        tokens += reader.feed(chunk, [Score(-1.0)] * len(chunk) * prompt.reply.logprobs).logprobs
    tokens += reader.finish().logprobs
    reply = reader.reply
    calls = [json.loads(call["function"]["arguments"])["port"] for call in reply.tool_calls]
    listed = "".join(token["token"] for token in tokens)
    return reply.reasoning, reply.text, calls, reply.finish_reason, reply.num_output_tokens, listed


@pytest.mark.parametrize("size", [1, 3, 999])
@pytest.mark.parametrize(
    ("stop", "before", "after", "expected"),
    [
        ("Obs:", "<think>Obs: hm</think>Low ", "Obs: high", ("Obs: hm", "Low ", [], "stop")),
        ("\n", "<think>\na\nb\n</think>\n\nLow", "\nhigh", ("a\nb", "Low", [], "stop")),
        ("\n", "Low", "\n", ("", "Low", [], "stop")),
        ("\n", f"Look\n{CALL}\n{CALL}", "", ("", "Look", ["St. John"] * 2, "tool_calls")),
        (".", f"<think>a\n{CALL}", "", ("a", "", ["St. John"], "tool_calls")),
        ("</tool_call>", CALL + CALL, "", ("", "", ["St. John"] * 2, "tool_calls")),
        (".", "Look", f".{CALL}", ("", "Look", [], "stop")),
        (".", f"{CALL}Done", f".{CALL}", ("", "Done", ["St. John"], "tool_calls")),
        (".", '<tool_call>{"a', '.b" oops', ("", '<tool_call>{"a', [], "stop")),
    ],
)
def test_a_stop_string_cuts_only_the_answer(processor, size, stop, before, after, expected):
    prompt = processor.prepare(messages=[user("Hi")], tools=TOOLS, stop_words=[stop], logprobs=True)
    count = len(before) + (len(stop) if after else 0)
    assert reply_to(processor, prompt, ids_of(before, after, END), size) == (*expected, count, before)


FRAGMENTS = [CALL, CALL[:40], "<think>", "</think>", "Hm. ", "\n", " ", "<", "潮", "a", START]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=7),
    st.lists(st.sampled_from(["\n", ". ", "<", "潮", "a\n", "think", "<|im_start|>"]), min_size=1, max_size=2),
    st.integers(2, 200),
    st.integers(0, 20),
    st.integers(20, 200),
    st.booleans(),
)
def test_any_chunking_gives_the_same_reply(processor, parts, stops, size, least, most, keeps):
    fields = {"min_tokens": least, "max_tokens": most, "include_stop_str_in_output": keeps, "logprobs": True}
    prompt = processor.prepare(messages=[user("Hi")], tools=TOOLS, stop_words=stops, **fields)
    ids = ids_of(*parts, END)
    reply = reply_to(processor, prompt, ids)
    assert reply == reply_to(processor, prompt, ids, size)
    assert reply[4] >= min(least, len(ids))


@pytest.mark.parametrize("size", [1, 999])
def test_a_special_token_as_a_stop_string_also_ends_only_the_answer(processor, size):
    prompt = processor.prepare(messages=[user("Hi")], tools=TOOLS, stop_words=["<|im_start|>"])
    ids = ids_of("<think>a", START, "b</think>", CALL[:53], START, CALL[53:], "Low", START, "high")
    assert reply_to(processor, prompt, ids, size)[:3] == ("ab", "Low", ["St. John"])
    assert not prompt.stop_words


def test_the_engine_gets_stop_strings_only_where_all_of_the_reply_is_answer(processor, byte_model):
    stops = {"stop_words": ["."], "end_id": [33]}
    plain = Processor.from_pretrained(byte_model, tool_parser="hermes")
    assert plain.prepare(messages=[user("Hi")], **stops).stop_words == [[33], [46]]
    assert plain.prepare(messages=[user("Hi")], tools=TOOLS, **stops).stop_words == [[33]]
    assert processor.prepare(messages=[user("Hi")], **stops).stop_words == [[33]]


def test_only_an_ensemble_without_a_plan_leaves_every_stop_to_the_engine(processor):
    prompts, settings = [processor.prepare(text_input="Hi", stop_words=["."])], processor.preprocessor.settings
    assert prepared_outputs(prompts, ["STOP_WORDS_IDS"], settings)["STOP_WORDS_IDS"].tolist() == [[[46], [1]]]

    outputs = prepared_outputs(prompts, [*PREPARED_NAMES.values(), REPLY_PLAN.name], settings)
    plan = ReplyPlan(**json.loads(outputs[REPLY_PLAN.name].item()))
    reply = whole_reply(processor.postprocessor.vocabulary, plan, ids_of("<think>a.b</think>c.d"))
    assert "STOP_WORDS_IDS" not in outputs and (reply.reasoning, reply.text) == ("a.b", "c")


@pytest.mark.parametrize("size", [1, 999])
@pytest.mark.parametrize("prompt", [{"text_input": "Hi"}, {"messages": [user("Hi")], "tools": TOOLS}])
@pytest.mark.parametrize(
    ("fields", "written", "text", "count"),
    [
        ({"stop_words": ["."]}, ["Hi. Low. No."], "Hi. Low", 8),
        ({"stop_words": ["."]}, ["Hello.. No"], "Hello.", 7),
        ({"stop_words": ["\n"]}, ["Hello\na\nb"], "Hello\na", 8),
        ({"end_id": [START]}, ["Hi", START, " no", START, "!"], "Hi no", 6),
        ({"stop_words": ["<|im_start|>"]}, ["Hi", START, " no", START, "!"], "Hi no", 6),
        ({}, ["Hi", END, " no", END, "!"], "Hi no", 6),
    ],
)
def test_min_tokens_holds_back_every_stop(byte_model, size, prompt, fields, written, text, count):
    processor = Processor.from_pretrained(byte_model, tool_parser="hermes")
    reply = reply_to(processor, processor.prepare(min_tokens=6, **prompt, **fields), ids_of(*written), size)
    assert reply[1:5] == (text, [], "stop", count)


def test_an_engine_is_given_no_stop_that_it_would_apply_before_min_tokens(byte_model):
    fields = {"text_input": "Hi", "min_tokens": 6, "stop_words": ["."], "end_id": [33]}
    assert Processor.from_pretrained(byte_model, backend="transformers").prepare(**fields).stop_words == [[33]]
    assert Processor.from_pretrained(byte_model, backend="tensorrtllm").prepare(**fields).stop_words == []


def test_in_public_formats_a_stop_string_leaves_reasoning_and_calls_whole():
    for name, rows in list(public_replies().items())[::4]:
        processor = public_processor(name)
        for row in rows:
            ids = ids_of_text(processor, row["output"] + row["end"])
            fields = {key: row[key] for key in ("messages", "tools", "chat_template_kwargs") if row[key]}
            try:
                text, reasoning, calls = read(processor, processor.prepare(**fields), ids)
            except RequestError:
                # Some templates have no place for tools.
                continue
            stops = [stop for stop in ("\n", "e", " ", '"', "<") if stop not in text]
            assert read(processor, processor.prepare(stop_words=stops, **fields), ids, 2) == (text, reasoning, calls)
