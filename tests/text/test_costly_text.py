"""The shortcuts for costly text change no id and no verdict."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import SMOLLM, from_hub, user
from tritok import Processor, RequestError
from tritok.checkpoint.tokenizer.ranks import to_nfc
from tritok.support.work_budget import SlowWorkError, quick_work_only

MARKS = "\u0316\u0301\u0323\u0345\u0344\u0f71\u0f73\u0f74\u05b0\u20e3\u200d"


@given(st.lists(st.one_of(st.text("aeα한ᄒ\u1161 ", max_size=3), st.text(MARKS, min_size=60, max_size=90))))
def test_nfc_is_unicodes(parts):
    text = "".join(parts)
    assert to_nfc(text) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("unit", [" tide", "7", "a", " ", "潮", "<|im_end|>", "e\u0301", "=" * 9 + "\n"])
def test_a_long_prompt_is_refused_only_if_it_does_not_fit(unit):
    folder, messages = from_hub(SMOLLM), [user(unit * (150_000 // len(unit)) + "<|im_end|>")]
    ids = Processor.from_pretrained(folder, max_sequence_tokens=500_000).prepare(messages=messages).input_ids
    just_fits = Processor.from_pretrained(folder, max_sequence_tokens=500_000, max_input_tokens=ids.size)
    assert just_fits.prepare(messages=messages).input_ids.tolist() == ids.tolist()
    with pytest.raises(RequestError, match="too long"):
        just_fits.prepare(messages=messages * 3)


def test_the_loop_that_streams_leaves_long_text_for_a_slow_tokenizer_to_others(qwen_chat):
    preprocessor = Processor.from_pretrained(qwen_chat, max_sequence_tokens=99_000).preprocessor
    # Unicode versions disagree on this mark, so the reference tokenizer must take the text.
    short, long = ([{"text_input": "tide " * repeats + "\u1dfb"}] for repeats in (10, 10_000))
    with quick_work_only():
        assert preprocessor.prepare(short)
        with pytest.raises(SlowWorkError):
            preprocessor.prepare(long)
    assert preprocessor.prepare(long)
