"""Sharing a parsed vocabulary, and encoding in stretches, change no id."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import checkpoint, make_folder
from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer import hf
from tritok.checkpoint.tokenizer.load import load_tokenizer
from tritok.contract.messages import NOTICES_VARIABLE
from tritok.support.work_budget import SlowWorkError, quick_work_only

WORDS = [
    "",
    " ",
    "\n",
    "\n\n",
    "tide",
    " tide",
    "潮",
    "e\u0301",
    "<",
    "|>",
    "7",
    "\u0338",
    "'s",
    "!\n",
    "<|im_",
    " " * 90,
]


@pytest.fixture(scope="module", params=["qwen3", "llama-3-instruct", "llama-2-chat", "stripping"])
def tokenizer(request, byte_model, tmp_path_factory):
    if request.param == "stripping":
        spec = json.loads((byte_model / "tokenizer.json").read_text())
        spec["added_tokens"][0]["rstrip"] = spec["added_tokens"][1]["lstrip"] = True
        path = make_folder(tmp_path_factory.mktemp("stripping"), {"tokenizer.json": spec}, byte_model)
    else:
        path = checkpoint(request.param)
    loaded = load_tokenizer(Folder(path))
    loaded.accelerate()
    assert loaded.fast_encoder
    return loaded


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(["token", "hidden", "none"]), st.integers(0, 1))))
def test_stretches_give_the_ids_of_the_whole_text(tokenizer, parts):
    controls = [text for text, token in tokenizer.added.items() if token.is_control][-2:]
    mask = tokenizer.control_mask()
    text = mask.hide(controls[0]) if len(parts) % 2 else ""
    for word, kind, number in parts:
        text += word + {"token": controls[number], "hidden": mask.hide(controls[number]), "none": ""}[kind]
    assert tokenizer.encode(text, mask).tolist() == tokenizer._encode_masked(text, mask).tolist()


def test_a_hidden_control_string_needs_no_reference():
    tokenizer = load_tokenizer(Folder(checkpoint("qwen3")))
    text = 'EOS = "<|im_end|>"\n<tool_call>'
    expected = tokenizer.encode_plain(text).tolist()
    tokenizer.accelerate()
    tokenizer.drop_reference()
    with quick_work_only():
        assert tokenizer.encode_plain(text).tolist() == expected


def test_a_servers_processes_share_one_parse_until_a_file_changes(byte_model, tmp_path, monkeypatch):
    scratch, folder = make_folder(tmp_path / "scratch"), make_folder(tmp_path / "model", base=byte_model)
    monkeypatch.setenv(NOTICES_VARIABLE, str(scratch))
    load_tokenizer(Folder(folder))
    monkeypatch.setattr(hf, "from_tokenizer_json", None)
    second = load_tokenizer(Folder(folder))
    monkeypatch.undo()
    second.accelerate_on_use()
    with quick_work_only():
        assert (second.encode("a").tolist(), second.fast_encoder) == ([*b"a"], None)
        assert second.encode("low<|im_end|>").tolist() == [*b"low", 257]
        assert second.fast_encoder
        with pytest.raises(SlowWorkError):
            second.encode("\u1dfb")
    assert second.encode_plain("<|im_end|>").tolist() == list(b"<|im_end|>")
    assert second.encode("\u1dfb").tolist() == [*"\u1dfb".encode()]

    monkeypatch.setenv(NOTICES_VARIABLE, str(scratch))
    (folder / "added_tokens.json").write_text('{"<new>": 258}')
    assert load_tokenizer(Folder(folder)).encode("<new>").tolist() == [258]
