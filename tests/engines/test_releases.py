"""Every release, in real Triton with a strict stand-in: tritok's repository, and our two folders in NVIDIA's."""

import json

import numpy as np
import pytest
import requests

from tests.support import nvidia
from tests.support.data import ROOT, ids_of
from tests.support.nvidia import VERSIONS, VOCAB_SIZE, release
from tests.support.tensorrt_llm import TEXT

HALF = np.float16
LOG_PROBS = [-0.5, -1.0, -1.5, -2.0, -2.5]


def texts(reply):
    return [text.strip() for text in np.atleast_1d(reply["text_output"]).tolist()]


def check_unstreamed(server, version):
    """What both forms of our ensemble do alike."""
    reply = server.generate(text_input=TEXT)
    assert (texts(reply), reply["finish_reason"], reply["num_output_tokens"]) == ([TEXT], "stop", 5)
    seen = server.seen()
    assert (seen["runtime_top_k"], seen["end_id"], seen["request_output_len"]) == ([1], [2], [64 - 6])
    reply = server.generate(text_input=TEXT, max_tokens=2)
    assert (texts(reply), reply["finish_reason"]) == (["one two"], "length")
    reply = server.generate(text_input=TEXT, stop_words=[" three four"])
    assert (texts(reply), reply["finish_reason"]) == (["one two"], "stop")

    seed, least = ("seed", "min_tokens") if release(version) >= (0, 20) else ("random_seed", "min_length")
    for names in (("seed", "min_tokens"), ("random_seed", "min_length")):
        server.generate(text_input=TEXT, temperature=0.5, **dict(zip(names, (7, 2), strict=True)))
        assert [server.seen()[name] for name in (seed, least, "runtime_top_p")] == [[7], [2], [1.0]]
    reply = server.generate(prompt_ids=[1, 10, 12, 11, 13, 12, 14], end_id=[12], min_tokens=3)
    assert (reply["finish_reason"], reply["num_output_tokens"]) == ("stop", 4)
    unseeded = [server.generate(text_input=TEXT, temperature=0.5) and server.seen()[seed] for _ in range(2)]
    assert unseeded[0] != unseeded[1]

    assert texts(server.generate(text_input=TEXT, beam_width=2)) == [TEXT, "two three four five"]
    assert "cannot honour min_p" in server.refusal(text_input=TEXT, min_p=0.1)
    assert "at most 3" in server.refusal(text_input=TEXT, beam_width=4)
    assert "40 tokens, over the limit of 32" in server.refusal(text_input=" ".join(["one"] * 39))
    guide = {"guided_decoding_guide_type": "json"}
    if release(version) >= (0, 19):
        server.generate(text_input=TEXT, **guide)
        assert server.seen()["guided_decoding_guide_type"] == [["json"]]
    else:
        assert "guided_decoding_guide" in server.refusal(text_input=TEXT, **guide)

    on = {f"return_{name}": [[True]] for name in ("log_probs", "context_logits", "generation_logits")}
    [reply] = server.call(**on)
    assert reply["output_log_probs"].tolist() == [[LOG_PROBS]] and reply["cum_log_probs"].tolist() == [[-7.5]]
    assert reply["context_logits"].shape == (1, 6, VOCAB_SIZE)
    assert reply["generation_logits"].shape == (1, 1, 5, VOCAB_SIZE)

    lora = {"lora_weights": np.full((1, 2, 4), 0.25, HALF), "lora_config": np.array([[[0, 0, 8]] * 2], np.int32)}
    server.call(lora_task_id=np.array([[2**40]], np.uint64), **lora)
    assert server.seen()["lora_task_id"] == [2**40]
    assert all(server.seen()[name] == array.tolist() for name, array in lora.items())

    extra = {"prompt_table_extra_id": np.array([[9]], np.uint64)} if release(version) >= (0, 13) else {}
    ids, table = [[1, VOCAB_SIZE, VOCAB_SIZE + 1, 624]], np.full((1, 2, 4), 0.5, HALF)
    list(
        server.infer_stream("ensemble", prompt_ids=ids, prompt_embedding_table=table, prompt_vocab_size=[[2]], **extra)
    )
    seen = server.seen()
    assert (seen["input_ids"], seen["prompt_embedding_table"]) == (ids, table.tolist())
    assert seen.get("prompt_table_extra_ids") == ([[0, 9, 9, 0]] if extra else None)


@pytest.mark.parametrize("version", VERSIONS)
def test_our_repository(rig, version):
    server = rig.ours(version)
    check_unstreamed(server, version)
    for options in ({}, {"max_tokens": 4}, {"stop_words": ["wo thr"]}):
        streamed, whole = server.stream(text_input=TEXT, **options), server.generate(text_input=TEXT, **options)
        assert streamed == whole
    events = server.events(text_input=TEXT, return_log_probs=True)
    assert np.concatenate([np.ravel(event.get("output_log_probs", [])) for event in events]).tolist() == LOG_PROBS
    assert texts(server.generate(text_input=[TEXT, "six"])) == [TEXT, "six"]
    several = {"text_input": TEXT, "temperature": 1, "num_return_sequences": 2}
    if release(version) >= (0, 14):
        assert texts(server.generate(**several)) == [TEXT, "two three four five"]
    else:
        assert "num_return_sequences" in server.refusal(**several)


@pytest.mark.parametrize("version", ["0.12.0", "0.14.0", "0.19.0", "1.2.1"])
def test_our_true_ensemble(rig, version):
    check_unstreamed(rig.ours(version, "--no-streaming"), version)


# Each release at which that ensemble's wiring changed.
@pytest.mark.parametrize("version", ["0.12.0", "0.13.0", "0.14.0", "0.15.0", "0.16.0", "0.19.0", "0.20.0", "1.2.1"])
def test_our_folders_in_nvidias_ensemble(rig, mistral, version):
    server = rig.stock(version)
    assert server.generate(text_input=TEXT, max_tokens=2)["text_output"] == f"{TEXT} one two"
    seen = server.seen()
    assert (seen["input_ids"], seen["end_id"]) == ([ids_of(mistral, text_input=TEXT)], [2])
    assert seen["embedding_bias"] == [[]] and "prompt_table_extra_ids" not in seen

    server.generate(text_input=TEXT, max_tokens=2, embedding_bias_words=["two"], embedding_bias_weights=[3.0])
    [bias] = server.seen()["embedding_bias"]
    biased = {token: weight for token, weight in enumerate(bias) if weight}
    assert len(bias) == VOCAB_SIZE and biased == {ids_of(mistral, text_input="two")[1]: 3.0}

    server.generate(text_input=TEXT, max_tokens=2, decoder_text_input="six seven")
    seen = server.seen()
    assert (seen["decoder_input_ids"], seen["decoder_input_lengths"]) == (
        [ids_of(mistral, text_input="six seven")],
        [3],
    )
    if release(version) >= (0, 13):
        server.generate(text_input=TEXT, max_tokens=2, prompt_table_extra_id=5)
        assert server.seen()["prompt_table_extra_ids"] == [[0] * 6]

    table = np.full((1, 2, 4), 0.5, HALF)
    [reply] = server.call(prompt_embedding_table=table, return_log_probs=[[True]], beam_width=[[2]])
    assert server.seen()["prompt_embedding_table"] == table.tolist()
    assert texts(reply) == [f"{TEXT} {TEXT}".encode(), f"{TEXT} two three four five".encode()]
    assert reply["cum_log_probs"].shape == (1, 2)

    replies = server.call(text_input=[[TEXT], ["six"]], max_tokens=[[1], [1]])
    assert {reply["batch_index"].item(): texts(reply) for reply in replies} == {
        0: [f"{TEXT} one".encode()],
        1: [b"six six"],
    }
    events = server.events(text_input=TEXT, max_tokens=3)
    assert "".join(event["text_output"] for event in events) == "one two three"
    assert "40 tokens, over the limit of 32" in server.refusal(text_input=" ".join(["one"] * 39), max_tokens=1)


def test_in_nvidias_ensemble_a_streamed_token_does_not_pass_a_reply_filter_by(rig):
    rig.write_stock("1.2.1", exclude_input_in_output="true")
    listed = json.dumps(json.dumps([str(ROOT / "examples/redact.py")]))
    for model in ("preprocessing", "postprocessing"):
        with (rig.repository / model / "config.pbtxt").open("a") as config:
            config.write(f'parameters {{ key: "plugin" value {{ string_value: {listed} }} }}')
    server, body = rig.start(), {"text_input": TEXT, "max_tokens": 20}
    assert texts(server.generate(**body)) == [TEXT]
    body |= {"stream": True, "max_tokens": 1}
    streamed = requests.post(f"{server.url}/v2/models/ensemble/generate_stream", json=body).text
    assert "reply filter cannot check a stream" in streamed and "text_output" not in streamed


def test_chunked_context_lifts_the_prompt_limit(rig):
    server = rig.stock("1.2.1", enable_chunked_context="true", exclude_input_in_output="true")
    assert texts(server.generate(text_input=" ".join(["one"] * 39), max_tokens=1)) == ["one"]
    assert "64 tokens, over the limit of 63" in server.refusal(text_input=" ".join(["one"] * 63), max_tokens=1)


def test_a_models_own_load_runs_the_guard(rig):
    """The engine changes after `serve` has checked it, as if Triton had been started by hand."""
    rig.command.append("--triton-arg=--model-control-mode=explicit")
    rig.ours("1.2.1")
    nvidia.make_engine(rig.engine, model={"vocab_size": 31000})
    for model in ("preprocessing", "postprocessing", "ensemble"):
        assert "has 32000 ids" in requests.post(f"{rig.url}/v2/repository/models/{model}/load", timeout=120).text
