"""The llmapi backend in real Triton, against a double of `tensorrt_llm`."""

import math

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.data import ids_of, make_folder
from tests.support.server import tritok, wait_for
from tests.support.tensorrt_llm import BROKEN, SLOW, SLOW_TO_SUBMIT, STALLS, TEXT, WithDouble
from tritok.checkpoint.model import Checkpoint
from tritok.engines.llmapi.arguments import llm_arguments
from tritok.errors import TritokError
from tritok.repository.deployment import resolve
from tritok.settings import Settings

ARGUMENTS = "max_num_tokens: 32\nmax_seq_len: 64\nkv_cache_config:\n  enable_block_reuse: false\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, mistral):
    with WithDouble(tmp_path_factory.mktemp("llmapi"), mistral, ARGUMENTS) as served:
        yield served


def test_auto_starts_llm_with_the_yaml_and_with_guides(server, mistral):
    [start] = server.calls("start")
    assert "Backend: llmapi" in server.log
    assert (start["model"], start["kv_cache_config"]) == (str(mistral), {"enable_block_reuse": False})
    assert (start["guided_decoding_backend"], start["skip_tokenizer_init"]) == ("xgrammar", False)


@pytest.mark.parametrize(
    ("options", "text", "reason", "count"),
    [
        ({}, TEXT, "stop", 5),
        ({"max_tokens": 3}, "one two three", "length", 3),
        ({"stop_words": [" three four"]}, "one two", "stop", 4),
        ({"ignore_eos": True, "max_tokens": 7}, TEXT, "length", 7),
    ],
)
def test_streamed_and_whole_replies(server, options, text, reason, count):
    reply = server.generate(text_input=TEXT, **options)
    assert (reply["text_output"].strip(), reply["finish_reason"], reply["num_output_tokens"]) == (text, reason, count)
    assert server.stream(text_input=TEXT, **options) == reply


def test_ids_go_in_and_sampling_is_explicit(server, mistral):
    greedy = server.asked(temperature=0)
    assert (greedy["prompt"], greedy["top_k"], greedy["end_id"]) == (ids_of(mistral, text_input=TEXT), 1, 2)
    assert not greedy["detokenize"] and not greedy["streaming"]
    sampled = server.asked(temperature=0.5, random_seed=7, min_length=2, repetition_penalty=1.5)
    names = ("temperature", "top_k", "top_p", "seed", "min_tokens", "repetition_penalty")
    assert [sampled[name] for name in names] == [0.5, 0, 1.0, 7, 2, 1.5]


@pytest.mark.parametrize("end_id", [2, -1])
@pytest.mark.parametrize("word", [[12], [11, 12]])
def test_a_stop_word_stays_in_as_with_an_engine(server, word, end_id):
    words = [[word, [len(word), *[-1] * (len(word) - 1)]]]
    tensors = {"input_ids": [[1, 10, 11, 12, 13, 14, 15]], "input_lengths": [[7]], "request_output_len": [[9]]}
    [reply] = server.infer_stream("tensorrt_llm", stop_words_list=words, end_id=[[end_id]], **tensors)
    assert reply["output_ids"].tolist() == [[[1, 10, 11, 12, 13, 14, 15, 10, 11, 12]]]


def test_min_tokens_holds_back_a_second_stop_id(server):
    reply = server.generate(prompt_ids=[1, 10, 12, 11, 13, 12, 14], end_id=[12], min_tokens=3)
    assert (reply["finish_reason"], reply["num_output_tokens"]) == ("stop", 4)


def test_sequences_and_log_probs(server):
    assert len(server.generate(text_input=TEXT, temperature=1, seed=5, num_return_sequences=2)["text_output"]) == 2
    assert [call["seed"] for call in server.calls()[-2:]] == [5, 6]
    assert server.generate(text_input=TEXT, return_log_probs=True)["output_log_probs"] == [-0.25] * 5


@pytest.mark.parametrize(
    ("kind", "guide", "field"),
    [
        ("json", "", "json_object"),
        ("json_schema", '{"type": "string"}', "json"),
        ("regex", "a+", "regex"),
        ("ebnf_grammar", 'root ::= "a"', "grammar"),
    ],
)
def test_guides(server, kind, guide, field):
    asked = server.asked(guided_decoding_guide_type=kind, guided_decoding_guide=guide)
    assert {name: value for name, value in asked["guided_decoding"].items() if value} == {field: guide or True}


def test_a_guide_that_only_llm_finds_bad_is_a_refusal(server):
    tensors = {"input_ids": [[1, 10]], "input_lengths": [[2]], "request_output_len": [[1]], "end_id": [[2]]}
    guide = {"guided_decoding_guide_type": [["regex"]], "guided_decoding_guide": [[r"\p{L}"]]}
    with pytest.raises(InferenceServerException, match=r"invalid request: .*Guided decoding error"):
        list(server.infer_stream("tensorrt_llm", **tensors, **guide))


def test_bad_words_are_also_biased_away_since_the_sampler_may_ignore_them(server):
    asked = server.asked(bad_words=["one"], logit_bias={"7": 2})
    assert len(asked["bad_token_ids"]) == 2
    assert asked["embedding_bias"] == {"size": 32000, "7": 2, **{str(n): -math.inf for n in asked["bad_token_ids"]}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bad_words": ["one two"]}, "bad_words"),
        ({"lora_task_id": 1}, "lora_task_id"),
        ({"return_context_logits": True}, "return_context_logits"),
        ({"beam_width": 3}, "max_beam_width"),
        ({"text_input": " ".join(["one"] * 39)}, "40 tokens, over the limit of 32"),
    ],
)
def test_refusals(server, options, words):
    assert words in server.refusal(**{"text_input": TEXT, **options})


def test_llms_own_refusal_and_failure_reach_only_their_client(server):
    tensors = {"input_ids": np.ones((1, 40), np.int32), "input_lengths": [[40]], "request_output_len": [[1]]}
    with pytest.raises(InferenceServerException, match=r"invalid request: .*max_num_tokens"):
        list(server.infer_stream("tensorrt_llm", **tensors))
    assert "the executor failed" in list(server.events(text_input=TEXT, seed=BROKEN))[-1]["error"]
    assert server.generate(text_input=TEXT)["finish_reason"] == "stop"


def test_a_client_that_leaves_aborts_even_while_llm_is_silent(server):
    before = len(server.calls("abort"))
    stream = server.infer_stream("ensemble", text_input=[[TEXT]], stream=[[True]], seed=np.array([[SLOW]], np.uint64))
    next(stream)
    stream.close()
    wait_for(lambda: len(server.calls("abort")) == before + 1)


@pytest.mark.timeout(30, func_only=True)
def test_tokens_that_wait_for_the_next_step_still_come_when_there_is_none(server):
    asked = {"text_input": "one two three four five six seven eight nine ten " * 2, "temperature": 1}
    expected, text = server.generate(**asked, max_tokens=10)["text_output"], ""
    stream = server.events(**asked, seed=STALLS)
    while text != expected:
        text += next(stream)["text_output"]
        assert expected.startswith(text)
    stream.close()


def test_running_requests_go_on_while_llm_takes_in_another(server):
    reply = server.generate(text_input=[TEXT] * 2, seed=[SLOW_TO_SUBMIT] * 2, max_tokens=[4] * 2)
    assert reply["finish_reason"] == ["length"] * 2


def test_init_needs_no_tensorrt_llm_but_serve_does(tmp_path, mistral):
    assert tritok("init", mistral, "--backend", "llmapi", "-o", tmp_path).returncode == 0
    with pytest.raises(TritokError, match="needs TensorRT-LLM"):
        resolve(Settings(model=str(mistral), backend="llmapi"), serving=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"llm_args": "a: [1"}, "not valid YAML"),
        ({"llm_args": "- 1"}, "names and values"),
        ({"llm_args": "triton_config: {}"}, "triton_config"),
        ({"llm_args": "max_seq_len: long"}, "max_seq_len"),
        ({"llm_args": "max_num_tokens: 8", "max_input_tokens": 9}, "max_num_tokens in --llm-args is 8"),
        ({"engine": "somewhere"}, "not an engine"),
        ({"llm_args": "a: 1", "backend": "echo"}, "is for --backend llmapi"),
    ],
)
def test_bad_settings(mistral, settings, words):
    with pytest.raises(TritokError, match=words):
        resolve(Settings(**{"model": str(mistral), "backend": "llmapi", **settings}), serving=False)


@pytest.mark.parametrize(("text", "limit"), [("", 8192), ("enable_chunked_prefill: true", 0), ("max_seq_len: 99", 0)])
def test_the_prompt_limit_is_llms(mistral, text, limit):
    assert resolve(Settings(model=str(mistral), backend="llmapi", llm_args=text), False).max_input_tokens == limit


def test_without_guides_llm_loads_no_tokenizer(tmp_path, mistral):
    custom = {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "auto_map": {}}}
    for model, text in ((make_folder(tmp_path, custom, mistral), ""), (mistral, "guided_decoding_backend: null")):
        settings = Settings(model=str(model), llm_args=text)
        arguments = llm_arguments(settings, Checkpoint.load(settings))
        assert arguments["skip_tokenizer_init"] and not arguments.get("guided_decoding_backend")
