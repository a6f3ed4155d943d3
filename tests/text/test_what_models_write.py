"""Replies that stray from their template's format, as users have reported them."""

import pytest

from tests.support.formats import QUESTION, TOOLS, call_message, ids_of_text, public_processor, read, written_turn

OSLO = ("tide", {"port": "Oslo"})
CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nOslo\n</parameter>\n</function>\n</tool_call>"


def reading(name, text, tools=TOOLS):
    processor = public_processor(name)
    prompt = processor.prepare(messages=QUESTION, tools=tools)
    ids = [*ids_of_text(processor, text), prompt.end_id]
    assert read(processor, prompt, ids) == read(processor, prompt, ids, 1)
    return read(processor, prompt, ids)


def after_thinking(text):
    answer, reasoning, calls = reading("Qwen3.5-4B", "ok\n</think>\n\n" + text)
    assert reasoning == "ok"
    return answer, calls


@pytest.mark.parametrize(
    ("name", "closer"),
    [
        ("Qwen3-Coder", "</parameter>\n"),
        ("Qwen3-Coder", "</function>\n"),
        ("GLM-4.6", "</arg_value>"),
        ("ByteDance-Seed-OSS", "</parameter>"),
        ("MiniMax-M2", "</parameter>"),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_value_without_its_closing_tag_ends_at_the_next_tag(name, closer, count):
    calls = [("tide", {"port": "Oslo", "days": 2})]
    turn = written_turn(public_processor(name), call_message(calls, reasoning_content="ok"))
    assert closer in turn
    answer, _, found = reading(name, turn.replace(closer, "", count))
    assert (answer, found) == ("", calls)


def test_a_later_call_does_not_vanish_into_an_open_value():
    first = CALL.replace("</parameter>\n", "")
    assert after_thinking(f"{first}\n{CALL}") == ("", [OSLO, OSLO])


@pytest.mark.parametrize(
    ("name", "opening", "call"),
    [
        ("Qwen3.5-4B", "", CALL),
        ("Qwen-Qwen3-0.6B", "<think>\n", '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'),
        ("GLM-4.7-Flash", "", "<tool_call>tide<arg_key>port</arg_key><arg_value>Oslo</arg_value></tool_call>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", '[TOOL_CALLS]tide[ARGS]{"port": "Oslo"}'),
    ],
)
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_closes(name, opening, call):
    assert reading(name, f"{opening}I need the tide.\n{call}") == ("", "I need the tide.", [OSLO])
    closer = public_processor(name).preprocessor.reply_format.format.reasoning_close[0]
    assert reading(name, f"{opening}Perhaps\n{call}{closer}No.") == ("No.", f"Perhaps\n{call}", [])


def test_a_call_without_its_outer_tag_counts_and_prose_about_the_tag_does_not():
    assert after_thinking("Checking.\n\n" + CALL.removeprefix("<tool_call>\n")) == ("Checking.", [OSLO])
    for prose in ("Write <function=tide> and then </function>.", "Like so:\n<function=other>\n</function>"):
        assert after_thinking(prose) == (prose, [])


def test_python_literals_are_values_unless_the_argument_is_a_string():
    values = {"port": "['a']", "tags": "['a', 'b']", "opt": "{'x': True}"}
    right = [("tide", {"port": "['a']", "tags": ["a", "b"], "opt": {"x": True}})]
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    assert after_thinking(f"<tool_call>\n<function=tide>\n{inner}</function>\n</tool_call>") == ("", right)
    inner = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    assert reading("GLM-4.6", f"<tool_call>tide\n{inner}</tool_call>")[2] == right


def test_a_model_quotes_the_strings_that_its_template_does_not():
    assert reading("vllm_llama3.2_pythonic", '[tide(port="Oslo")]') == ("", "", [OSLO])


def test_gpt_oss_has_its_channels_apart_without_tools():
    text = "<|channel|>analysis<|message|>Easy sum.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    assert reading("openai-gpt-oss-120b", text, tools=None) == ("Four.", "Easy sum.", [])
