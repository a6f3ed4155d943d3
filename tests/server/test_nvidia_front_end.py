"""NVIDIA's own OpenAI front end on `ensemble`: the tensors that it sends, and the way that it reads replies."""

import json

import numpy as np
import pytest

from tests.support.data import ids_of

# It applies the chat template itself.
TEMPLATED = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


def sent(text, stream, **more):
    """It sets no request id and names no outputs."""
    sampling = {"temperature": 0.0, "top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    always = {"text_input": text, "stream": stream, "max_tokens": 16, **sampling, **counts}
    return {name: [[value]] for name, value in always.items()} | more


def read(responses):
    """Each response has exactly one string. The prompt's count is taken, and the reply's counts are summed."""
    text, prompt, reply = "", None, 0
    for response in responses:
        [piece] = response["text_output"].tolist()
        text += piece.decode()
        if "num_input_tokens" in response and "num_output_tokens" in response:
            assert response["num_input_tokens"].dtype == response["num_output_tokens"].dtype == np.int32
            prompt, reply = response["num_input_tokens"].item(), reply + response["num_output_tokens"].item()
    return text, prompt, reply


@pytest.mark.parametrize(("stream", "seed"), [(False, "random_seed"), (True, "seed")])
def test_chat(smollm_server, smollm, stream, seed):
    more = {"stop_words": [[" is", "never"]], seed: np.array([[7]], np.uint64)}
    responses = list(smollm_server.infer_stream("ensemble", **sent(TEMPLATED, stream, **more)))
    assert stream or len(responses) == 1
    assert read(responses) == ("The capital of France", len(ids_of(smollm, text_input=TEMPLATED)), 5)


@pytest.mark.parametrize("exclude", [False, True])
def test_completions_may_echo(smollm_server, exclude):
    tensors = sent("One, two,", True, exclude_input_in_output=[[exclude]], max_tokens=[[2]])
    assert read(smollm_server.infer_stream("ensemble", **tensors)) == ("One, two," * (not exclude) + " three,", 4, 2)


def test_a_forced_tool_choice_gets_its_json_as_text(smollm_server):
    schema = json.dumps(
        {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False, "type": "object"}
    )
    guide = {"guided_decoding_guide_type": [["json_schema"]], "guided_decoding_guide": [[schema]]}
    assert json.loads(read(smollm_server.infer_stream("ensemble", **sent(TEMPLATED, False, **guide)))[0]) == {"a": 1}
