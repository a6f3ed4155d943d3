"""Truncation removes only what does not fit, and a request wins over the server's defaults."""

import json

import pytest

from tests.support.data import assistant, make_byte_model, user
from tests.support.formats import QUESTION, TOOLS, public_processor
from tritok import Processor
from tritok.gateway.protocols.responses import read_response
from tritok.preprocessing.validate import with_defaults

WINDOW = 4100


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return Processor.from_pretrained(make_byte_model(tmp_path_factory.mktemp("bytes")), max_sequence_tokens=WINDOW)


def chat(turns):
    return [*[user("a" * 40), assistant("b" * 40)] * turns, user("So?")]


@pytest.mark.parametrize("max_tokens", [None, 500, 3200, WINDOW, 10 * WINDOW])
@pytest.mark.parametrize("body", [{"messages": chat(18)}, {"messages": chat(39)}, {"text_input": "a" * 4000}])
def test_a_prompt_that_fits_stays_whole(processor, body, max_tokens):
    prompt = processor.prepare(**body, max_tokens=max_tokens, truncate=True)
    assert prompt.ids.tolist() == processor.prepare(**body).ids.tolist()


def test_responses_truncation_auto_keeps_a_chat_that_fits(processor):
    body = {"input": chat(18), "truncation": "auto", "max_output_tokens": 3200}
    [prompt] = processor.preprocessor.prepare(read_response(json.dumps(body).encode()).rows)
    assert prompt.ids.tolist() == processor.prepare(messages=chat(18)).ids.tolist()


@pytest.mark.parametrize(
    ("fields", "room"),
    [({}, WINDOW // 8), ({"max_tokens": 100}, 100), ({"max_tokens": 3200}, WINDOW // 4), ({"min_tokens": 2000}, 2000)],
)
def test_a_prompt_that_is_cut_leaves_room_for_the_reply(processor, fields, room):
    assert len(processor.prepare(text_input="a" * 5000, truncate=True, **fields).ids) == WINDOW - room
    assert 0 <= WINDOW - room - len(processor.prepare(messages=chat(50), truncate=True, **fields).ids) < 101


def variables(**given):
    return {"chat_template_kwargs": given}


@pytest.mark.parametrize(
    ("name", "defaults", "fields"),
    [
        ("Qwen-Qwen3-0.6B", variables(enable_thinking=False), {"reasoning_effort": "high"}),
        ("Qwen-Qwen3-0.6B", variables(enable_thinking=True), {"reasoning_effort": "none"}),
        ("openai-gpt-oss-120b", variables(reasoning_effort="low"), {"reasoning_effort": "high"}),
        ("Qwen-Qwen3-0.6B", {"reasoning_effort": "none"}, variables(reasoning_effort="high")),
        ("Qwen-Qwen3-0.6B", {"add_generation_prompt": True}, variables(add_generation_prompt=False)),
        ("Qwen-Qwen3-0.6B", variables(add_generation_prompt=True), {"add_generation_prompt": False}),
    ],
)
def test_a_request_wins_over_a_default_that_is_spelt_otherwise(name, defaults, fields):
    ours = public_processor(name, request_defaults=json.dumps(defaults)).prepare(messages=QUESTION, **fields)
    assert ours.ids.tolist() == public_processor(name).prepare(messages=QUESTION, **fields).ids.tolist()


@pytest.mark.parametrize(
    ("defaults", "fields", "added"),
    [
        ({"min_tokens": 50}, {"max_tokens": 5}, {"min_tokens": 5}),
        ({"max_tokens": 5}, {"min_tokens": 50}, {"max_tokens": 50}),
        ({"num_return_sequences": 4}, {"beam_width": 2}, {"num_return_sequences": 2}),
        ({"top_k": 1, "seed": 3}, {"temperature": 0.8}, {"seed": 3}),
        ({"temperature": 0}, {"top_p": 0.5}, {}),
        ({"temperature": 0}, {"top_p": 1}, {"temperature": 0}),
        ({"beam_width": 4}, {"temperature": 0.8}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": False}, {}),
        ({"tool_choice": "required"}, {"tools": TOOLS, "guided_decoding_guide_type": "json"}, {}),
        ({"tool_choice": {"type": "function", "function": {"name": "wind"}}}, {"tools": TOOLS}, {}),
        ({"continue_final_message": True}, {}, {}),
        ({"reasoning_effort": "high"}, variables(enable_thinking=True), {"reasoning_effort": "high"}),
        (variables(thinking=True, style="dry"), {"reasoning_effort": "none"}, variables(style="dry")),
    ],
)
def test_a_default_gives_way_only_where_it_goes_against_the_request(defaults, fields, added):
    request = {"messages": QUESTION, **fields}
    assert with_defaults(request, defaults) == request | added
