"""The tokens that `logprobs` lists add up to the reply's text."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import ROOT, preprocessor
from tritok import Processor, RequestError
from tritok.postprocessing.reader import Postprocessor
from tritok.postprocessing.tokens import Score

WORDS = [" tide", "Low", "潮", "🦩", " é", "\n", "  ", "."]
STOPS = ["ide", "🦩", "w t", "潮潮", "\n\n", "é."]


@pytest.fixture(scope="module", params=["byte_model", "mistral", "qwen_chat"])
def model(request):
    return request.getfixturevalue(request.param)


@given(
    words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=12),
    stops=st.lists(st.sampled_from(STOPS), max_size=2),
    keeps_stop=st.booleans(),
    echoes=st.booleans(),
    size=st.integers(1, 4),
    limit=st.integers(1, 30),
)
def test_texts_bytes_and_offsets_agree_with_the_text(model, words, stops, keeps_stop, echoes, size, limit):
    preparer = preprocessor(model)
    fields = {"stop_words": stops, "include_stop_str_in_output": keeps_stop, "exclude_input_in_output": not echoes}
    [prompt] = preparer.prepare([{"text_input": "A 潮", "logprobs": True, "max_tokens": limit, **fields}])
    ids = [*preparer.tokenizer.encode("".join(words)).tolist(), prompt.stop_ids[0]]
    reader = Postprocessor(preparer.tokenizer.detokenizer).reader(prompt.reply)
    if echoes:
        reader.score_prompt(prompt.ids.tolist(), [Score(-1.0)] * len(prompt.ids))
    deltas = []
    for start in range(0, len(ids), size):
        chunk = ids[start : start + size]
        deltas.append(reader.feed(chunk, [Score(-token / 128) for token in chunk]))
        so_far = "".join(token["token"] for delta in deltas for token in delta.logprobs)
        assert reader.reply.text.startswith(so_far)
    tokens = [token for delta in (*deltas, reader.finish()) for token in delta.logprobs]

    text = reader.reply.text
    assert "".join(token["token"] for token in tokens) == text
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode(errors="replace") == text
    lengths = itertools.accumulate((len(token["token"]) for token in tokens), initial=0)
    assert [token["offset"] for token in tokens] == list(lengths)[:-1]
    own = tokens[len(prompt.ids) * echoes :]
    assert [(token["id"], -128 * token["logprob"]) for token in own] == [(token, token) for token in ids[: len(own)]]


def test_a_reply_filter_is_not_passed_by(byte_model):
    processor = Processor.from_pretrained(byte_model, plugin=ROOT / "examples/redact.py")
    with pytest.raises(RequestError, match="reply filter"):
        processor.prepare(text_input="a", logprobs=True)
