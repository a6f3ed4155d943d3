"""Log-probabilities from SmolLM2, against transformers' own."""

import json

import pytest
import torch
import transformers

from tests.support.data import ids_of, served_dtype, user
from tests.support.gateway import gateway_for

QUESTION = [user("What is the capital of France?")]


@pytest.fixture(scope="module")
def gateway(smollm_server):
    with gateway_for(smollm_server.grpc_url) as running:
        yield running


@pytest.fixture(scope="module")
def reference(smollm):
    """Ids -> for each but the first, its log-probability and the three highest in its place.

    In 16 bits, a step on the cache and a pass over the whole text differ by tenths. So a reply goes step by step.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=served_dtype(smollm))

    def scores(prompt, reply=()):
        with torch.inference_mode():
            output = model(torch.tensor([prompt]), use_cache=True)
            rows = list(output.logits[0])
            for token in reply[:-1]:
                output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
                rows.append(output.logits[0, -1])
        rows = [row.float().log_softmax(-1) for row in rows]
        tokens = [*prompt[1:], *reply]
        return [(float(row[token]), row.topk(3).values.tolist()) for row, token in zip(rows, tokens, strict=False)]

    return scores


def test_a_sampled_chat_on_generate_and_the_gateway(gateway, smollm_server, smollm, reference):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 6, "temperature": 1.5, "seed": 4}
    reply = smollm_server.generate(messages=QUESTION, **options)
    tokens = json.loads(reply["logprobs"])
    assert len(tokens) == reply["num_output_tokens"] and "output_log_probs" not in reply
    expected = reference(ids_of(smollm, messages=QUESTION), [token["id"] for token in tokens])[-len(tokens) :]
    streamed = [
        t for e in smollm_server.events(messages=QUESTION, **options) for t in json.loads(e.get("logprobs", "[]"))
    ]
    assert streamed == tokens
    for ask in (gateway.chat, gateway.streamed_chat):
        listed = ask(QUESTION, **options).choices[0].logprobs.content
        assert "".join(token.token for token in listed) == reply["text_output"]
        for token, (value, top) in zip(listed, expected, strict=True):
            assert token.logprob == pytest.approx(value, abs=0.01)
            assert [other.logprob for other in token.top_logprobs] == pytest.approx(top, abs=0.01)


@pytest.mark.parametrize(("max_tokens", "more"), [(1, 1), (0, 0)])
def test_echo_scores_the_prompt_and_lists_even_an_end_token(gateway, smollm, reference, max_tokens, more):
    ids = ids_of(smollm, messages=[*QUESTION, {"role": "assistant", "content": "The capital of France is Paris."}])
    options = {"echo": True, "logprobs": 3, "temperature": 0, "max_tokens": max_tokens, "logit_bias": {"2": 100}}
    reply = gateway.complete([ids, ids[:5]], **options)
    assert reply.usage.completion_tokens == 0
    for choice, own in zip(reply.choices, (ids, ids[:5]), strict=True):
        listed = choice.logprobs
        assert len(listed.tokens) == len(own) + more and "".join(listed.tokens) == choice.text
        assert (listed.token_logprobs[0], listed.top_logprobs[0]) == (None, None)
        expected = reference(own, [2] * more)
        assert listed.token_logprobs[1:] == pytest.approx([value for value, _ in expected], abs=0.01)
        best = [max(top.values()) for top in listed.top_logprobs[1:]]
        assert best == pytest.approx([top[0] for _, top in expected], abs=0.01)


def test_a_stop_string_cuts_the_tokens_with_the_text(gateway):
    choice = gateway.complete("One, two,", logprobs=0, temperature=0, max_tokens=9, stop="ur,").choices[0]
    assert (choice.text, choice.logprobs.tokens) == (" three, fo", [" three", ",", " fo"])
    assert choice.logprobs.text_offset == [0, 6, 7]
