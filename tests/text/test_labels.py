"""What the collator labels in conversations with calls and reasoning."""

from functools import cache
from itertools import groupby

import pytest

from tests.support.data import assistant, user
from tests.support.formats import QUESTION, TOOLS, call_message, public_checkpoint, public_processor, tool
from tritok import Collator
from tritok.errors import RequestError

QWEN = "Qwen-Qwen2.5-7B-Instruct"
RESULT = {"role": "tool", "tool_call_id": "berth0000", "content": "1.8 m"}


@cache
def collator(name):
    return Collator.from_pretrained(public_checkpoint(name), return_tensors="np")


def labelled(name, **example):
    """The text of each run of labels."""
    decode = public_processor(name).preprocessor.tokenizer.decode
    labels = collator(name)([example])["labels"][0].tolist()
    return [decode(run) for is_label, run in groupby(labels, lambda label: label != -100) if is_label]


@pytest.mark.parametrize(
    ("name", "call_start", "call_end", "answer"),
    [
        ("Cohere2MoE", "<|START_ACTION|>", "<|END_OF_TURN_TOKEN|>", "Low.<|END_TEXT|><|END_OF_TURN_TOKEN|>"),
        ("openai-gpt-oss-120b", " to=functions.tide", "<|call|>", "<|channel|>final<|message|>Low.<|return|>"),
        ("upstage-Solar-Open-100B", "<|tool_calls|>", "<|calls|>", "<|content|>Low.<|end|><|endoftext|>"),
        ("vllm_gemma3_pythonic", "[tide(", "<end_of_turn>", "Low.<end_of_turn>"),
        ("GigaChat3-10B-A1.8B", "function call", "<|message_sep|>", "Low.<|message_sep|>"),
        ("google-gemma-4-31B-it", "<|tool_call>", "<|tool_response>", "Low.<turn|>"),
    ],
)
def test_calls_and_the_real_stop_token_are_labelled(name, call_start, call_end, answer):
    messages = [*QUESTION, call_message([("tide", {"port": "Oslo"})]), RESULT, assistant("Low.")]
    call, last = labelled(name, messages=messages, tools=TOOLS)
    assert call_start in call and "Oslo" in call and call.endswith(call_end)
    assert last.endswith(answer) and "1.8 m" not in call + last


def test_an_answer_of_weight_0_is_not_labelled():
    messages = [user("a"), assistant("bad") | {"weight": 0}, user("c"), assistant("d") | {"weight": 1.0}]
    assert labelled(QWEN, messages=messages) == ["d<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([user("a"), assistant("b") | {"weight": 0}], "Every answer in messages has weight 0"),
        ([user("a"), assistant("b") | {"weight": 0.5}], r"messages\[1\].weight is 0.5"),
        ([user("a") | {"weight": 1}, assistant("b")], r"messages\[0\].weight is 1"),
    ],
)
def test_a_weight_that_cannot_be_honoured_is_refused(messages, words):
    with pytest.raises(RequestError, match=words):
        labelled(QWEN, messages=messages)


def test_the_nulls_that_arrow_adds_change_nothing():
    def example(properties, arguments, **padding):
        offered = tool("tide", {})
        offered["function"]["parameters"]["properties"] = properties
        call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        return {"messages": [user("a") | padding, {"role": "assistant", "tool_calls": [call]}], "tools": [offered]}

    plain = example({"port": {"type": "string"}}, {"port": "Oslo"})
    padded = example(
        {"port": {"type": "string", "enum": None}, "zone": None}, {"port": "Oslo", "zone": None}, weight=None
    )
    batch = collator(QWEN)([plain, padded])
    for name in ("input_ids", "labels"):
        assert batch[name][0].tolist() == batch[name][1].tolist()
    assert '{"zone": null}' in labelled(QWEN, **example({}, '{"zone": null}'))[0]
