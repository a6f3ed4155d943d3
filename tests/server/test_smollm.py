"""A real model through real Triton, against transformers' own `generate`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http

from tests.support.data import ROOT, served_dtype, user
from tests.support.server import Served, tritok, triton_inputs

QUESTIONS = ["What is the capital of France?", "Say hi.", "用中文说你好，并加一个表情。"]
PROMPTS = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS]
PROMPT, LIMIT = PROMPTS[0], 16


@pytest.fixture(scope="module")
def reference(smollm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=served_dtype(smollm))

    def generate(prompt, limit=LIMIT, **options):
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=limit, **options)
        return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    generate.model, generate.tokenizer = model, tokenizer
    return generate


@pytest.fixture(scope="module")
def expected(reference):
    return [reference(prompt) for prompt in PROMPTS]


@pytest.fixture
def server(smollm_server):
    return smollm_server


def test_curl(server, reference):
    body = json.dumps({"text_input": PROMPT, "max_tokens": 50, "bad_words": "", "stop_words": ""})
    done = subprocess.run(["curl", f"{server.url}/v2/models/ensemble/generate", "-d", body], capture_output=True)
    assert json.loads(done.stdout)["text_output"] == reference(PROMPT, 50)


def test_the_readmes_curl(server):
    line = next(line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("curl"))
    done = subprocess.run(line.replace("localhost:8000", server.url), shell=True, capture_output=True)
    assert "Paris" in json.loads(done.stdout)["text_output"]


def test_the_printed_curl_line_works(server):
    line = next(line for line in server.log.splitlines() if line.startswith("  curl"))
    assert "Paris" in json.loads(subprocess.run(line, shell=True, capture_output=True).stdout)["text_output"]
    assert "Backend: transformers" in server.log
    assert "CUDA" not in server.log


@pytest.mark.parametrize("n", range(len(PROMPTS)))
def test_streamed_and_whole_replies_equal_transformers(server, expected, n):
    whole = server.generate(text_input=PROMPTS[n], max_tokens=LIMIT)
    assert whole["text_output"] == expected[n]
    assert server.stream(text_input=PROMPTS[n], max_tokens=LIMIT) == whole


def test_tritonclient(server, expected):
    tensors = {"text_input": [[PROMPT]], "max_tokens": [[LIMIT]]}
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
        over_http = client.infer("ensemble_unary", triton_inputs(tritonclient.http, tensors))
    assert over_http.as_numpy("text_output")[0].decode() == expected[0]
    assert server.infer("ensemble_unary", **tensors)["text_output"][0].decode() == expected[0]
    for stream in (False, True):
        events = list(server.infer_stream("ensemble", **tensors, stream=[[stream]]))
        assert b"".join(event["text_output"][0] for event in events).decode() == expected[0]
        assert (len(events) > 1) == stream


def test_a_batch_gives_each_prompt_its_own_reply(server, expected):
    assert server.generate(text_input=PROMPTS, max_tokens=[LIMIT] * 3)["text_output"] == expected
    texts = [""] * 3
    for event in server.events(text_input=PROMPTS, max_tokens=[LIMIT] * 3, stream=[True] * 3):
        texts[event["batch_index"]] += event["text_output"]
    assert texts == expected


def test_the_true_ensemble_gives_the_same_replies(server, smollm):
    bodies = [
        {"text_input": PROMPTS, "max_tokens": [LIMIT] * 3},
        {"messages": [user("Say hi.")], "max_tokens": 40},
        {"text_input": PROMPT, "max_tokens": LIMIT, "stop_words": ["ris"]},
        {"text_input": PROMPT, "max_tokens": 6, "temperature": 1.5, "random_seed": 3, "num_return_sequences": 2},
        {"text_input": PROMPT, "max_tokens": 4, "beam_width": 2, "return_log_probs": True},
        {"text_input": PROMPT, "max_tokens": 3, "exclude_input_in_output": False, "bad_words": ["The"]},
    ]
    with Served(smollm, "--no-streaming") as plain:
        for body in bodies:
            reply = server.generate(**body)
            assert {key: value for key, value in plain.generate(**body).items() if key in reply} == reply
        assert plain.infer("ensemble", text_input=[[PROMPT]], max_tokens=[[1]])["text_output"][0] == b"The"
        assert "--no-streaming" in plain.refusal(text_input=PROMPT, stream=True)
        assert "max_tokens" in plain.refusal(text_input=PROMPT, max_token=3)


def test_a_turn_ends(server):
    reply = server.generate(messages=[user("Say hi.")])
    assert reply["finish_reason"] == "stop"
    assert "<|" not in reply["text_output"]


def test_a_seed_repeats_whatever_the_neighbours_do(server, reference):
    import torch

    def sample(seed):
        seeded = {} if seed is None else {"seed": seed}
        return server.generate(text_input=PROMPT, max_tokens=10, temperature=2.0, top_k=40, **seeded)["text_output"]

    torch.manual_seed(7)
    alone = reference(PROMPT, 10, do_sample=True, temperature=2.0, top_k=40)
    with ThreadPoolExecutor(5) as pool:
        texts = list(pool.map(sample, [7, 8, 7, None, None]))
    assert texts[0] == texts[2] == alone
    assert len(set(texts)) == 4


def test_min_p_samples_as_transformers_does(server, reference):
    import torch

    def ours(**options):
        return server.generate(text_input=PROMPT, max_tokens=8, temperature=3.0, seed=7, **options)["text_output"]

    torch.manual_seed(7)
    assert ours(min_p=0.3) == reference(PROMPT, 8, do_sample=True, temperature=3.0, top_k=0, min_p=0.3) != ours()


def test_options_reach_the_model(server, reference, expected):
    def text(**options):
        return server.generate(text_input=PROMPT, max_tokens=LIMIT, **options)["text_output"]

    assert "Paris" in expected[0]
    assert "Paris" not in text(bad_words=["Paris"])
    assert text(temperature=0, top_p=0.9) == expected[0]
    assert text(repetition_penalty=1.5) == reference(PROMPT, repetition_penalty=1.5) != expected[0]
    assert text(frequency_penalty=50.0).count(" is") == 1 < expected[0].count(" is")
    assert text(embedding_bias_words=[" cat"], embedding_bias_weights=[100.0]) == " cat" * LIMIT
    assert text(beam_width=2)[0] == reference(PROMPT, num_beams=2)
    assert server.generate(text_input=PROMPT, logit_bias={"2": 100}, min_length=5)["num_output_tokens"] == 5
    assert (
        server.generate(text_input=PROMPT, logit_bias={"2": 100}, ignore_eos=True, max_tokens=3)["finish_reason"]
        == "length"
    )
    assert "lora_task_id" in server.refusal(text_input=PROMPT, lora_task_id=1)


def test_log_probs_and_logits(server, reference):
    switches = {name: [[True]] for name in ("return_log_probs", "return_context_logits", "return_generation_logits")}
    outputs = server.infer("ensemble_unary", text_input=[[PROMPT]], max_tokens=[[3]], **switches)
    logits = reference.model(**reference.tokenizer(PROMPT, return_tensors="pt")).logits.float().detach()
    np.testing.assert_allclose(outputs["context_logits"], logits.numpy(), atol=0.5)
    assert outputs["generation_logits"].shape == (1, 1, 3, 49152)
    assert outputs["output_log_probs"][0, 0, 0] == pytest.approx(float(logits[0, -1].log_softmax(-1).max()), abs=0.05)
    assert outputs["cum_log_probs"][0, 0] == pytest.approx(outputs["output_log_probs"].sum(), abs=1e-4)


def test_streams_advance_together(server):
    events = list(server.events(text_input=[PROMPT] * 4, max_tokens=[8] * 4, stream=[True] * 4))
    first_end = next(n for n, event in enumerate(events) if "finish_reason" in event)
    assert {event["batch_index"] for event in events[:first_end]} == {0, 1, 2, 3}


def test_guided_output(server):
    def text(kind, guide):
        fields = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
        return server.generate(text_input=PROMPT, max_tokens=30, **fields)["text_output"]

    assert text("regex", "(Lyon|Nice), [0-9]{2}")[:6] in ("Lyon, ", "Nice, ")
    assert text("ebnf_grammar", 'root ::= "yes" | "no"') in ("yes", "no")
    assert text("json", "").startswith("{")
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    assert json.loads(text("json_schema", json.dumps(schema)))["ok"] in (True, False)
    fields = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"$ref": "#/nowhere"}'}
    assert "guide" in server.refusal(text_input=PROMPT, **fields)


@pytest.mark.parametrize(("script", "port"), [("client_http.py", "http_port"), ("client_grpc_stream.py", "grpc_port")])
def test_example_clients(server, script, port):
    command = [sys.executable, ROOT / "scripts" / script, "--url", f"127.0.0.1:{getattr(server, port)}"]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_chat_keeps_the_conversation(server):
    done = tritok("chat", "--url", server.grpc_url, "--max-tokens", 12, input="My name is Ingrid.\nWhat is my name?\n")
    assert done.returncode == 0
    assert "Ingrid" in done.stdout.splitlines()[-1]
