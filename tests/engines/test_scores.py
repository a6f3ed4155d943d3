"""What each TensorRT-LLM backend gives of `logprobs`, `cache_salt` and cached tokens, and what it refuses."""

import json
import math

import pytest

from tests.support import nvidia
from tests.support.data import prepare
from tests.support.gateway import Gateway
from tests.support.nvidia import VOCAB_SIZE
from tests.support.tensorrt_llm import TEXT, WithDouble
from tritok import RequestError

ECHO = {"logprobs": True, "exclude_input_in_output": False}


def test_an_engine_gives_its_own_and_works_the_rest_out_from_logits(rig):
    server = rig.ours("1.2.1", gather_context_logits=True, gather_generation_logits=True)
    events = server.events(text_input=TEXT, logprobs=True, top_logprobs=1, stop_words=["ur f"])
    tokens = [token for event in events for token in json.loads(event.get("logprobs", "[]"))]
    assert [(t["token"], t["logprob"]) for t in tokens] == [(" one", -0.5), (" two", -1), (" three", -1.5), (" fo", -2)]
    assert "return_generation_logits" not in server.seen() and tokens[0]["top_logprobs"][0]["logprob"] == -0.5

    # The stand-in's logits are all equal.
    reply = server.generate(text_input=TEXT, top_logprobs=2, max_tokens=2, **ECHO)
    first, *others = json.loads(reply["logprobs"])
    assert first["logprob"] is None and not any("logits" in name for name in reply)
    assert [token["logprob"] for token in others] == pytest.approx([-math.log(VOCAB_SIZE)] * 7)
    assert {len(token["top_logprobs"]) for token in others} == {2}


def test_llm_gives_the_likeliest_on_its_pytorch_sampler_and_takes_a_salt(tmp_path, mistral):
    with WithDouble(tmp_path, mistral, "sampler_type: TorchSampler", openai=True) as server:
        reply = Gateway(server.openai_port).complete(TEXT, logprobs=3, max_tokens=2, extra_body={"cache_salt": "mine"})
        assert [sorted(top.values()) for top in reply.choices[0].logprobs.top_logprobs] == [[-2.25, -1.25, -0.25]] * 2
        assert server.calls()[-1]["cache_salt"] == "mine" and reply.usage.prompt_tokens_details.cached_tokens == 0
        again = Gateway(server.openai_port).complete(TEXT, extra_body={"cache_salt": "mine"})
        assert again.usage.prompt_tokens_details.cached_tokens == 4


@pytest.mark.parametrize(
    ("backend", "fields", "words"),
    [
        ("engine", ECHO, "--gather_context_logits"),
        ("engine", {"logprobs": True, "top_logprobs": 2}, "top_logprobs.*--gather_generation_logits"),
        ("engine", {"logprobs": True, "top_logprobs": 1, "presence_penalty": 1}, "top_logprobs"),
        ("engine", {"cache_salt": "a"}, "cache_salt"),
        ("1.2.1", {"logprobs": True, "top_logprobs": 2}, "top_logprobs.*TorchSampler"),
        ("1.2.1", ECHO, "logprobs for the prompt"),
        ("1.0.0", {"cache_salt": "a"}, "cache_salt.*1.1"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, byte_model, backend, fields, words):
    settings = {"backend": "llmapi", "runtime_version": backend}
    if backend == "engine":
        settings = {"engine": str(nvidia.make_engine(tmp_path))}
    with pytest.raises(RequestError, match=words):
        prepare(byte_model, settings, text_input="a", **fields)
