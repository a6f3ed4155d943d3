"""On every route, a field is honoured or refused by name, unless its value asks for nothing."""

import json

import pytest

from tests.support.data import assistant, user
from tritok import Processor
from tritok.errors import RequestError
from tritok.gateway.errors import ApiError
from tritok.gateway.protocols.anthropic import read_message
from tritok.gateway.protocols.openai_requests import read_chat, read_completion, read_tokenize
from tritok.gateway.protocols.responses import read_response
from tritok.preprocessing.request import rows_of_body

HI = [user("Hi")]
ROUTES = {
    "chat": (read_chat, {"messages": HI}),
    "completions": (read_completion, {"prompt": "Hi"}),
    "responses": (read_response, {"input": "Hi"}),
    "messages": (read_message, {"messages": HI, "max_tokens": 5}),
    "tokenize": (read_tokenize, {"messages": HI}),
}
every_route = pytest.mark.parametrize("route", [*ROUTES, "generate"])
ASKING = {
    "lora_name": "sql",
    "lora_path": "sql",
    "lora_request": {"lora_name": "sql"},
    "thinking": {"type": "disabled"},
    "reasoning": {"effort": "low"},
    "include_reasoning": False,
    "system": "Be",
    "structural_tag": "{}",
    "json_schema": "{}",
    "regex": "a",
    "ebnf": "root ::= a",
    "guided_json": {},
    "num_beams": 2,
    "beam_width": 2,
    "do_sample": False,
    "top_p_min": 0.5,
    "sampling_seed": 0,
    "end_id": [1],
    "no_stop_trim": True,
    "stop_regex": "a",
    "separate_reasoning": False,
    "prompt_token_ids": [1],
    "priority": 3,
    "thinking_token_budget": 0,
    "logprobs": True,
    "kv_transfer_params": {"do_remote_decode": True},
    "best_of": 2,
    "detokenize": False,
    "return_log_probs": True,
    "extra_key": "a",
    "max_new_tokens": 3,
    "echo": True,
}
DEFAULTS = {
    "no_stop_trim": False,
    "ignore_eos": False,
    "continue_final_message": False,
    "skip_special_tokens": True,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "return_hidden_states": False,
    "logprobs": False,
    "stream": False,
    "echo": False,
    "priority": 0,
    "request_id": "r",
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "include_reasoning": True,
    "use_beam_search": False,
    "spaces_between_special_tokens": True,
    "n": 1,
    "num_beams": 1,
    "lora_name": "",
    "lora_path": None,
    "best_of": 1,
    "top_p_min": 0.0,
    "stop_token_ids": [],
    "early_stopping": False,
    "detokenize": True,
    "add_generation_prompt": True,
    "return_token_ids": False,
}


def rows(route, **fields):
    if route == "generate":
        return rows_of_body({"messages": HI, **fields})
    read, body = ROUTES[route]
    return read(json.dumps(body | fields).encode()).rows


@every_route
def test_a_field_has_an_effect_or_is_refused_by_name(route):
    for key, value in ASKING.items():
        try:
            assert rows(route, **{key: value}) != rows(route), key
        except ApiError as error:
            assert (error.status, error.param) == (400, key) and key in str(error)
        except RequestError as error:
            assert key in str(error)


@every_route
def test_the_defaults_that_routers_insert_pass(route, caplog):
    rows(route, **DEFAULTS)
    assert not caplog.messages


def test_a_refusal_gives_the_name_that_this_route_reads():
    with pytest.raises(ApiError, match=r"Did you mean max_output_tokens\?"):
        rows("responses", max_new_tokens=3)
    with pytest.raises(ApiError, match=r"Did you mean stop\?"):
        rows("chat", stop_words=["a"])


@pytest.mark.parametrize("route", ["chat", "completions", "responses", "messages"])
def test_lora_name_chooses_an_adapter(route):
    assert rows(route, lora_name="sql")[0]["lora_name"] == b"sql"


def test_the_python_api_follows_the_same_table(byte_model):
    processor = Processor.from_pretrained(byte_model)
    processor.prepare(text_input="Hi", num_beams=1, separate_reasoning=True)
    with pytest.raises(RequestError, match="regex is not supported"):
        processor.prepare(text_input="Hi", regex="a")


@pytest.mark.parametrize("route", ["chat", "tokenize"])
def test_a_last_assistant_message_gets_a_new_turn_unless_it_is_to_be_continued(byte_model, route):
    def prompt(route, defaults="", **fields):
        processor = Processor.from_pretrained(byte_model, request_defaults=defaults)
        [row] = rows(route, messages=[*HI, assistant("Hello")], **fields)
        return processor.preprocessor.tokenizer.decode(processor.prepare(**row).ids.tolist())

    continuing = {"continue_final_message": True}
    assert prompt(route).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    assert prompt(route, continuing, add_generation_prompt=True) == prompt(route)
    assert prompt(route, add_generation_prompt=False).endswith("Hello<|im_end|>\n")
    assert prompt("generate").endswith("Hello")
    assert prompt(route, **continuing) == prompt(route, continuing) == prompt("messages") == prompt("generate")
    assert prompt(route, chat_template_kwargs=continuing) == prompt("generate")
