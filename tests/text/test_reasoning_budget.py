"""Reasoning is counted, and closed at its budget."""

import json
import re
from functools import cache

import pytest

from tests.support.formats import (
    QUESTION,
    TOOLS,
    chat_template,
    ids_of_text,
    own_checkpoint,
    public_processor,
    public_replies,
    text_of,
)
from tritok import Processor, RequestError

CALLS = "{% for c in calls %}<tool_call>\n{{ c | tojson }}\n</tool_call>{% endfor %}"
TEMPLATE = chat_template(CALLS, "<think>\n{{ m.reasoning_content }}\n</think>\n\n") + "{{ opening }}"
CLOSER = "\n</think>\n\n"
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


@cache
def thinker(**flags):
    return Processor.from_pretrained(own_checkpoint(TEMPLATE), **flags)


def generate(processor, turns, step=1, **fields):
    """Plays an engine that writes the next of `turns` for each prompt. Returns the reply, and the prompts."""
    prompts = [processor.prepare(**{"messages": QUESTION, **fields})]
    reader = processor.reader(prompts[0])
    for turn in turns:
        ids = [*ids_of_text(processor, turn), prompts[0].end_id]
        for start in range(0, len(ids), step):
            reader.feed(ids[start : start + step])
        if not (following := processor.resume(prompts[0], reader)):
            break
        prompts.append(following)
    reader.finish()
    return reader.reply, prompts


def added_to(processor, prompts):
    return text_of(processor, prompts[-1]).removeprefix(text_of(processor, prompts[0]))


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(
    ("turn", "fields", "count"),
    [
        ("<think>abc</think>answer", {}, 3),
        ("<think>\na <b> 潮\n</think>\n\nanswer", {}, 11),
        ("abc</think>answer", {"chat_template_kwargs": {"opening": "<think>"}}, 3),
        ("<think>abcdef", {"max_tokens": 11}, 4),
        ("<think>ab</think><think>cd</think>answer", {}, 4),
        ("<think>ab</think>one two", {"stop_words": [" two"]}, 2),
        ("It writes <think>abc</think>.", {}, 0),
        (f"<think>ab\n{CALL}", {"tools": TOOLS}, 3),
        (f"<think>{CALL}?</think>answer", {"tools": TOOLS}, len(CALL) + 1),
    ],
)
def test_the_tokens_between_the_markers_are_counted(turn, fields, count, step):
    assert generate(thinker(), [turn], step, **fields)[0].num_reasoning_tokens == count


@pytest.mark.parametrize("step", [1, 4, 1000])
@pytest.mark.parametrize(
    ("turn", "budget", "kept"),
    [
        ("<think>abcdefgh</think>no", 5, "<think>abcde"),
        ("<think>abcdefgh</think>no", 0, "<think>"),
        # A character is finished first, and so is what may be a marker.
        ("<think>a潮汐汐</think>no", 2, "<think>a潮"),
        ("<think>ab</b>cdefgh</think>no", 3, "<think>ab</b"),
        ("<think>" + "<" * 99, 3, "<think>" + "<" * 12),
    ],
)
def test_the_block_is_closed_at_the_budget_and_the_model_answers(turn, budget, kept, step):
    reply, prompts = generate(thinker(), [turn, "High."], step, thinking_token_budget=budget, max_tokens=200)
    assert added_to(thinker(), prompts) == kept + CLOSER
    thought = kept.removeprefix("<think>")
    assert (reply.reasoning, reply.text, reply.finish_reason) == (thought, "High.", "stop")
    assert reply.num_reasoning_tokens == len(thought.encode())
    so_far = len((kept + CLOSER).encode())
    assert (reply.num_input_tokens, reply.num_output_tokens) == (len(prompts[0].ids), so_far + 5)
    assert prompts[1].options["request_output_len"] == 200 - so_far


@pytest.mark.parametrize("turn", ["<think>abc</think>A long answer.", "No reasoning, and <think> quoted."])
def test_a_reply_within_its_budget_is_left_alone(turn):
    reply, prompts = generate(thinker(), [turn], thinking_token_budget=4)
    assert len(prompts) == 1
    assert reply == generate(thinker(), [turn])[0]


def test_a_call_that_has_begun_is_not_cut():
    reply, prompts = generate(thinker(), [f"<think>ab\n{CALL}"], thinking_token_budget=6, tools=TOOLS)
    assert (len(prompts), reply.finish_reason) == (1, "tool_calls")


def test_a_block_that_the_prompt_opened_is_closed_before_its_first_token():
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    reply, prompts = generate(thinker(), ["abc", "High."], thinking_token_budget=0, **opened)
    assert (added_to(thinker(), prompts), reply.reasoning, reply.text) == (CLOSER, "", "High.")


def test_a_model_that_keeps_reasoning_costs_a_bounded_number_of_requests():
    reply, prompts = generate(thinker(), ["<think>abcdefgh"] * 99, thinking_token_budget=2)
    assert (len(prompts), reply.reasoning, reply.finish_reason) == (4, "ab", "length")


def test_the_closer_counts_against_max_tokens():
    reply, prompts = generate(thinker(), ["<think>abcdefgh"], thinking_token_budget=2, max_tokens=10)
    assert (len(prompts), reply.num_output_tokens, reply.finish_reason) == (1, 10, "length")


def test_a_reply_that_is_not_resumed_says_that_it_was_cut():
    reader = thinker().reader(thinker().prepare(messages=QUESTION, thinking_token_budget=2))
    reader.feed(ids_of_text(thinker(), "<think>abcdefgh</think>no"))
    assert (reader.ended, reader.finish().finish_reason, reader.reply.text) == (True, "length", "")


def test_the_second_request_is_one_sequence_with_a_seed_of_its_own():
    fields = {"temperature": 1, "seed": 7, "num_return_sequences": 2, "min_tokens": 30, "thinking_token_budget": 2}
    prompt = thinker().prepare(messages=QUESTION, **fields)
    first, second = (prompt.continued([1] * 20, sequence) for sequence in range(2))
    assert (first.sequences, first.options["min_tokens"]) == (1, 10)
    assert len({7, first.options["seed"], second.options["seed"]}) == 3
    assert first.options == prompt.continued([1] * 20).options


SCHEMA = json.dumps({"type": "object", "properties": {"high": {"type": "boolean"}}})
GUIDE = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": SCHEMA}


@pytest.mark.parametrize(
    ("fields", "answer", "reason"),
    [
        (GUIDE, '{"high": true}', "stop"),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL, "tool_calls"),
        ({"tools": TOOLS, **GUIDE}, CALL, "tool_calls"),
    ],
)
def test_a_guide_that_waited_for_the_reasoning_holds_the_answer_at_once(fields, answer, reason):
    processor = thinker(backend="transformers")
    reply, prompts = generate(processor, ["<think>abcdefgh", answer], thinking_token_budget=2, **fields)
    assert (reply.reasoning, reply.finish_reason) == ("ab", reason)
    first, second = (prompt.options["guided_decoding_guide"] for prompt in prompts)
    assert "</think>" in first and "think" not in second
    assert "high" in second or "tide" in second


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": QUESTION, "beam_width": 2}, "beam_width"),
        ({"messages": QUESTION, "return_log_probs": True}, "return_log_probs"),
        ({"text_input": "<think>"}, "--reasoning-parser"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_is_only_a_default(fields, named):
    with pytest.raises(RequestError, match=f"thinking_token_budget.*{named}"):
        thinker().prepare(thinking_token_budget=5, **fields)
    with_default = thinker(request_defaults='{"thinking_token_budget": 5}')
    assert with_default.prepare(**fields).reply.reasoning_budget is None
    assert with_default.prepare(messages=QUESTION).reply.reasoning_budget == 5


def test_a_budget_that_no_reply_can_reach_changes_nothing(byte_model):
    plain = Processor.from_pretrained(byte_model)
    for processor, budget in ((plain, 5), (thinker(), 64), (thinker(), -1)):
        with_budget = processor.prepare(messages=QUESTION, max_tokens=64, thinking_token_budget=budget)
        assert with_budget.reply == processor.prepare(messages=QUESTION, max_tokens=64).reply


def test_reasoning_ends_early_where_the_engine_would_not_take_the_second_prompt():
    processor = thinker(backend="llmapi", runtime_version="1.0.0", max_input_tokens=100)
    reply, prompts = generate(processor, ["<think>" + "a" * 500, "High."], thinking_token_budget=400)
    assert reply.text == "High." and reply.reasoning and len(prompts[1].ids) <= 100
    with pytest.raises(RequestError, match="thinking_token_budget needs room"):
        processor.prepare(messages=[{"role": "user", "content": "a" * 70}], thinking_token_budget=400)


def test_no_effort_is_a_budget_of_nothing_where_the_template_has_only_levels():
    processor = public_processor("openai-gpt-oss-120b")
    turns = ["<|channel|>analysis<|message|>We need tides.", "High."]
    reply, prompts = generate(processor, turns, reasoning_effort="none")
    assert (reply.reasoning, reply.num_reasoning_tokens, reply.text) == ("", 0, "High.")
    assert added_to(processor, prompts).endswith("<|message|><|end|><|start|>assistant<|channel|>final<|message|>")


def test_every_public_format_is_closed_so_that_its_own_answer_follows():
    tried, wrong = 0, []
    for name, rows in public_replies().items():
        for row in rows:
            before, found, after = row["output"].partition(row["reasoning"] or "\0")
            if not found or row["made"] != "template":
                continue
            processor = public_processor(name)
            fields = {key: row[key] for key in ("messages", "tools", "chat_template_kwargs") if row[key]}
            try:
                _, prompts = generate(processor, [row["output"]], 5, thinking_token_budget=6, **fields)
            except RequestError as error:
                # Some templates have no place for tools.
                assert error.cause == "template"
                continue
            forced = added_to(processor, prompts)[len(before) :].removeprefix(found[:6]).removeprefix(found[:5])
            rest = re.sub(r"\s*".join(["^", *map(re.escape, "".join(forced.split()))]), "", after)
            reply, _ = generate(processor, [row["output"], rest], 5, thinking_token_budget=6, **fields)
            tried += 1
            as_written = (reply.text.strip(), len(reply.tool_calls)) == (row["content"].strip(), len(row["calls"]))
            if rest == after or not as_written or reply.num_reasoning_tokens != 6:
                wrong.append((name, row["name"], forced, after[:60], reply))
    assert tried > 50 and not wrong
