"""`tritok encode --api ... --text` shows the prompt of a request to the gateway."""

import json

import pytest

from tritok.cli import main

HI = [{"role": "user", "content": "Hi 潮"}]
SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi 潮<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def encode(byte_model, tmp_path, capsys):
    def run(body, *flags):
        (tmp_path / "body.json").write_text(json.dumps(body))
        code = main(["encode", str(byte_model), "--request", str(tmp_path / "body.json"), *flags])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"model": "m", "messages": [SYSTEM, *HI], "stream": True}),
        ("completions", {"prompt": PROMPT}),
        ("responses", {"instructions": "Be brief.", "input": "Hi 潮"}),
        ("messages", {"system": "Be brief.", "messages": HI, "max_tokens": 9}),
    ],
)
def test_each_api_gives_exactly_its_prompt(encode, api, body):
    assert encode(body, "--api", api, "--text")[:2] == (0, PROMPT)
    as_generate = json.loads(encode({"messages": [SYSTEM, *HI]}, "--json")[1])
    assert json.loads(encode(body, "--api", api, "--json")[1])["input_ids"] == as_generate["input_ids"]


@pytest.mark.parametrize(
    ("api", "body", "said"),
    [
        ("chat", {"input": "Hi"}, "messages is missing"),
        ("chat", [], "a JSON object"),
        ("completions", {"prompt": "a" * 99}, "prompt is too long"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_a_refusal_is_one_line_in_the_words_of_that_api(encode, api, body, said):
    code, out, err = encode(body, "--api", api, "--text", "--max-input-tokens", "50")
    assert (code, out) == (1, "") and said in err.splitlines()[-1]
