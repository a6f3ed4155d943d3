"""Whatever a client sends, the answer is a prompt or a clean refusal; whatever an engine sends, a reply."""

import json
import random
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import checkpoint, preprocessor
from tritok import RequestError
from tritok.checkpoint.tokenizer import fast
from tritok.checkpoint.tokenizer.fast import from_qwen_ranks
from tritok.contract.fields import BY_SPELLING
from tritok.postprocessing.reader import whole_reply
from tritok.preprocessing.request import rows_of_body
from tritok.serving import tensors
from tritok.support.memory import trim_heap

KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "parameters", "id", "tools"]
KEYS += ["metadata", "reasoning_content", "function_call", "image_url", "properties", "$ref", "enable_thinking", "5"]
WORDS = ["user", "assistant", "system", "tool", "text", "function", "auto", "required", "json_schema", "regex", "f", ""]
WORDS += ["<|im_end|>", "<think>", "</s>", "{}", "[", "\ud800", "\x00", " ", "🦩"]
scalars = st.one_of(
    st.sampled_from(WORDS), st.none(), st.booleans(), st.integers(-2, 2**65), st.floats(), st.text(max_size=4)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
GOOD = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "1"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"enable_thinking": True},
}


@st.composite
def mutated(draw):
    """A good request with a few values replaced, added or removed, at any depth."""
    body = json.loads(
        json.dumps(draw(st.sampled_from([GOOD, {"messages": GOOD["messages"][:2]}, {"text_input": "Hi"}])))
    )
    for _ in range(draw(st.integers(0, 3))):
        node = body
        while True:
            keys = range(len(node)) if isinstance(node, list) else list(node)
            key = draw(st.sampled_from(keys)) if keys else None
            if key is None or not isinstance(node[key], (list, dict)) or draw(st.integers(0, 4)) == 0:
                break
            node = node[key]
        action = draw(st.sampled_from(["replace", "add", "remove"]))
        if action == "add" and isinstance(node, dict):
            node[draw(st.sampled_from(sorted(BY_SPELLING) if node is body else KEYS))] = draw(values)
        elif key is not None and action == "remove":
            del node[key]
        elif key is not None:
            node[key] = draw(values)
    return body


@pytest.mark.parametrize("name", ["qwen3", "glm-4-9b-chat", "smollm"])
@settings(max_examples=700)
@given(body=mutated(), ids=st.lists(st.integers(-1, 152_000), max_size=8))
def test_only_clean_refusals(name, smollm, body, ids):
    host = preprocessor(smollm if name == "smollm" else checkpoint(name))
    try:
        prompts = tensors.unpack_prompts(tensors.pack_prompts(host.prepare(rows_of_body(body))).tobytes())
        for prompt in prompts:
            for needed in tensors.needed_inputs(prompt):
                assert len(tensors.engine_input(needed, [prompt])) == 1
            assert tensors.reply_tensors([whole_reply(host.tokenizer.detokenizer, prompt.reply, ids)])["finish_reason"]
    except RequestError as error:
        assert "\n" not in str(error).encode().decode()


def test_other_memory_does_not_count_against_the_fast_encoder():
    builds, kept = [], []
    encoder = fast.FastEncoder("stub", lambda: builds.append(1) or (lambda text: np.zeros(1, np.uint32)), None)
    for _ in range(4):
        assert encoder("a" * 600_000).tolist() == [0]
        kept.append(b"x" * (40 << 20))
    assert builds == [1]


def test_the_fast_encoders_cache_is_bounded_and_ids_survive_its_fresh_start(qwen_chat, monkeypatch):
    tokenizer, rng = preprocessor(qwen_chat).tokenizer, random.Random(0)
    builds = []
    monkeypatch.setattr(fast, "CACHE_BYTES", 2**20)
    encoder = fast.FastEncoder(
        "gigatoken",
        lambda: builds.append(1) or from_qwen_ranks(qwen_chat / "qwen.tiktoken"),
        tokenizer.encode,
    )
    text = "".join(rng.choices(string.ascii_lowercase + "    ", k=300_000))
    # A cache that grew into the heap's free pages would take no new memory.
    trim_heap()
    for shift in range(26):
        alphabet = string.ascii_lowercase
        encoder(text.translate(str.maketrans(alphabet, alphabet[shift:] + alphabet[:shift])))
        if len(builds) > 1:
            break
    assert len(builds) == 2
    assert encoder(text[:999]).tolist() == tokenizer.encode(text[:999]).tolist()
