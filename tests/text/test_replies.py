"""Ids -> text: decoding and stops."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import checkpoint, preprocessor
from tritok.contract.prompt import ReplyPlan
from tritok.formats.stop_strings import Scanner
from tritok.postprocessing.reader import Reader, whole_reply

ATOMS = [
    "the",
    " tide",
    " is",
    " ",
    "\n",
    ".",
    "龘",
    "你好",
    "，",
    "🦩",
    "👩‍💻",
    "é",
    "Привет",
    "<",
    "END",
    ">",
    "\ufffd",
]
texts = st.lists(st.sampled_from(ATOMS), min_size=1, max_size=25).map("".join)
stop_lists = st.lists(
    st.lists(st.sampled_from(sorted(set("".join(ATOMS)))), min_size=1, max_size=3).map("".join), max_size=4
)
cut_lists = st.lists(st.integers(0, 120), max_size=30)


@pytest.fixture(scope="module", params=["qwen_chat", "mistral", "smollm"])
def tokenizer(request):
    return preprocessor(request.getfixturevalue(request.param)).tokenizer


def streamed(tokenizer, plan, ids, cuts):
    reply = Reader(tokenizer.detokenizer, plan)
    deltas = [reply.feed(ids[a:b]) for a, b in pairwise([0, *sorted(cuts), max([len(ids), *cuts])])]
    last = reply.finish()
    return [delta.text for delta in [*deltas, last]], last


def one_by_one(tokenizer, ids, **plan):
    return streamed(tokenizer, ReplyPlan(**plan), ids, range(1, len(ids)))[0]


@given(texts, stop_lists, cut_lists, st.booleans())
def test_any_chunking_gives_the_text_up_to_the_first_stop(tokenizer, text, stops, cuts, include):
    ids = tokenizer.encode(text).tolist()
    plan = ReplyPlan(stop_strings=stops, include_stop_string=include, max_tokens=len(ids))
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected = text
    if ends:
        longest = max(len(stop) for stop in stops if text[: ends[0]].endswith(stop))
        expected = text[: ends[0] - (0 if include else longest)]

    pieces, last = streamed(tokenizer, plan, ids, cuts)
    whole = whole_reply(tokenizer.detokenizer, plan, ids)
    assert "".join(pieces) == whole.text == expected
    assert last.finish_reason == whole.finish_reason == ("stop" if ends else "length")
    assert last.num_output_tokens == whole.num_output_tokens


@given(st.lists(st.one_of(st.integers(-2, 300), st.integers(0, 160_000)), max_size=30), stop_lists, cut_lists)
def test_chunking_never_matters_even_for_ids_that_are_no_text(tokenizer, ids, stops, cuts):
    plan = ReplyPlan(stop_strings=stops, stop_ids=[2])
    pieces, last = streamed(tokenizer, plan, ids, cuts)
    whole = whole_reply(tokenizer.detokenizer, plan, ids)
    assert ("".join(pieces), last.num_output_tokens) == (whole.text, whole.num_output_tokens)


@given(st.lists(st.text("ab<", max_size=3), max_size=12), st.lists(st.text("ab<", min_size=1, max_size=4), max_size=3))
def test_only_what_could_begin_a_stop_is_held_back(chunks, stops):
    scanner, fed, given_out = Scanner(stops), "", ""
    for chunk in chunks:
        text, stop, _ = scanner.feed(chunk)
        fed, given_out = fed + chunk, given_out + text
        if stop:
            assert fed.startswith(given_out + stop)
            return
        first = min(n for n in range(len(fed) + 1) if n == len(fed) or any(s.startswith(fed[n:]) for s in stops))
        assert given_out == fed[:first]


def test_a_character_waits_for_its_last_byte(qwen_chat):
    tokenizer = preprocessor(qwen_chat).tokenizer
    assert one_by_one(tokenizer, [82912, 246]) == ["", "龘", ""]
    assert one_by_one(tokenizer, [13048, 82912]) == ["Hi", "", "\ufffd"]
    assert one_by_one(preprocessor(checkpoint("glm-4-9b-chat")).tokenizer, [9281, 99, 102]) == ["", "", "🦩", ""]


def test_ids_without_text_are_passed_over(qwen_chat):
    assert "".join(one_by_one(preprocessor(qwen_chat).tokenizer, [13048, 151900, -1, 2**31 - 1])) == "Hi"


def test_nothing_after_an_end_id_counts(qwen_chat):
    table = preprocessor(qwen_chat).tokenizer.detokenizer
    for ids in ([13048, 151645, 151645, 151645], [13048, 151645, 0, 0]):
        reply = whole_reply(table, ReplyPlan(stop_ids=[151645], max_tokens=4), ids)
        assert (reply.text, reply.num_output_tokens, reply.finish_reason) == ("Hi", 1, "stop")


def test_the_first_space_is_kept_only_when_the_reply_continues_a_text(mistral):
    tokenizer = preprocessor(mistral).tokenizer
    ids = tokenizer.encode("the tide").tolist()
    assert one_by_one(tokenizer, ids, continues_text=True)[:2] == [" the", " tide"]
    assert one_by_one(tokenizer, ids)[:2] == ["the", " tide"]
    assert "".join(one_by_one(tokenizer, [1, *ids], continues_text=True)) == "the tide"


def test_special_tokens_can_be_shown(qwen_chat):
    tokenizer = preprocessor(qwen_chat).tokenizer
    assert "".join(one_by_one(tokenizer, [151646, 13048], skip_special_tokens=False)) == "<|extra_0|>Hi"


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_other_decoders_stream_what_they_decode_whole(name):
    from tests.support.data import from_hub
    from tritok.checkpoint.files import Folder
    from tritok.checkpoint.tokenizer.load import load_tokenizer

    tokenizer = load_tokenizer(Folder(from_hub(name)))
    text = "the unbelievable tokenization of tides"
    assert "".join(one_by_one(tokenizer, tokenizer.encode(text).tolist())) == text
