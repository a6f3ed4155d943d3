"""tritok against each vocabulary's reference tokenizer, on seeded odd text."""

import base64
import json
import logging
import random
import unicodedata

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers

from tests.support.data import checkpoint, ids_of, make_folder, preprocessor
from tritok.checkpoint.tokenizer import fast

ATOMS = [
    *(" ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x0c", "\x1c", "\x85", "\xa0", "\u2028", "\u3000"),
    *("\u200b", "\u200d", "\ufeff", "\ufffd", "\x00", "\x7f", "▁", "'s", "'S", "'ſ", "'LL", "’t", "\u0301", "\u0323"),
    *("the", "Tide", "HTTPServer", "1", "23", "4567", "١٢", "½", "Ⅳ", "ﬁ", "Å", "İ", "ß", "Ａ", "한", "ᄒ", "ᅡ", "ᆫ"),
    *("你好", "，", "龘", "🦩", "👩‍💻", "🇳🇴", "नमस्ते", "สวัสดี", "...", "<", "|>", "=", "/", "_", "philosophy"),
]
RANGES = [(0x20, 0x7F), (0x80, 0x3400), (0xA000, 0xD800), (0xE000, 0x20000), (0x2A000, 0x34000), (0xE0000, 0xE0200)]
# The makers' split patterns, written out again so that a slip in ours shows.
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GLM = QWEN.replace(r"\p{N}| ?", r"\p{N}{1,3}| ?")


def odd_texts(extra=(), count=1500):
    rng = random.Random(20261225)
    for _ in range(count):
        atoms = (
            rng.choice([*ATOMS, *extra]) if rng.random() < 0.9 else chr(rng.randrange(*rng.choice(RANGES)))
            for _ in range(rng.randint(1, 14))
        )
        yield "x" + "".join(atoms) if rng.random() < 0.5 else "".join(atoms)


def assert_same(folder, reference, extra=()):
    for text in odd_texts(extra):
        if expected := reference(text):
            assert ids_of(folder, text_input=text, add_special_tokens=False) == expected, ascii(text)


def with_tiktoken(path, pattern, specials):
    ranks = {base64.b64decode(line.split()[0]): int(line.split()[1]) for line in path.read_text().splitlines()}
    encoding = tiktoken.Encoding("reference", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    return lambda text: encoding.encode(text, allowed_special="all")


def test_qwen1(qwen_chat):
    specials = {"<|im_end|>": 151645, "<|extra_204|>": 151850}
    encode = with_tiktoken(qwen_chat / "qwen.tiktoken", QWEN, specials)
    assert preprocessor(qwen_chat).tokenizer.encoder == "gigatoken"
    assert_same(qwen_chat, lambda text: encode(unicodedata.normalize("NFC", text)), specials)


def test_glm4():
    folder, specials = checkpoint("glm-4-9b-chat"), {"<|user|>": 151336, "<eop>": 151334}
    assert preprocessor(folder).tokenizer.encoder == "gigatoken"
    assert_same(folder, with_tiktoken(folder / "tokenizer.model", GLM, specials), specials)


@pytest.mark.parametrize("name", ["llama-2-chat", "llama-3-instruct", "mistral-7b-instruct-v0.2", "smollm"])
def test_tokenizer_json(name, smollm):
    folder = smollm if name == "smollm" else checkpoint(name)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    controls = ["<s>", "</s>", "<|eot_id|>", "<|im_end|>"]
    assert preprocessor(folder).tokenizer.encoder == ("fastokens" if name == "smollm" else "gigatoken")
    assert_same(folder, lambda text: reference.encode(text, add_special_tokens=False).ids, controls)


@pytest.mark.parametrize("name", ["qwen2.5-instruct", "qwen3", "qwen2-vl", "qwen2-audio"])
def test_vocab_and_merges(name):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(checkpoint(name))
    assert preprocessor(checkpoint(name)).tokenizer.encoder == "gigatoken"
    assert_same(
        checkpoint(name), reference.encode, ["<|im_end|>", "<think>", "<|vision_start|>", "<|audio_bos|>", "<|0.02|>"]
    )


def test_gpt2_style_vocab_and_merges(tmp_path):
    from tests.support.data import from_hub

    whole = from_hub("openai-community/gpt2")
    reference = tokenizers.Tokenizer.from_file(str(whole / "tokenizer.json"))
    folder = make_folder(tmp_path, {"tokenizer.json": None, "onnx": None}, base=whole)
    assert_same(folder, lambda text: reference.encode(text).ids, ["<|endoftext|>"])


@pytest.mark.parametrize("name", ["chatglm3-6b", "llama-2-chat", "mistral"])
def test_sentencepiece_alone(name, mistral, tmp_path):
    base = mistral if name == "mistral" else checkpoint(name)
    folder = make_folder(tmp_path, {"tokenizer.json": None}, base=base)
    assert name != "chatglm3-6b" or preprocessor(folder).tokenizer.encoder == "gigatoken"
    assert_same(folder, sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode, ["sop", " eop"])


def test_sentencepiece_alone_agrees_with_its_tokenizer_json_around_control_tokens(mistral):
    reference = tokenizers.Tokenizer.from_file(str(checkpoint("mistral-7b-instruct-v0.2") / "tokenizer.json"))
    for text in ("<s>[INST] Hi [/INST]Yes</s>[INST] Why? [/INST]", "a </s> b</s></s>\nc"):
        assert ids_of(mistral, text_input=text, add_special_tokens=False) == reference.encode(text).ids[1:]


@pytest.mark.parametrize("name", ["qwen2.5-instruct", "mistral-7b-instruct-v0.2", "llama-2-chat", "llama-3-instruct"])
def test_the_masked_path_changes_nothing_but_the_hidden_text(name):
    tokenizer = preprocessor(checkpoint(name)).tokenizer
    controls = [text for text in ("</s>", "<|im_end|>", "<|eot_id|>") if text in tokenizer.added]
    for text in odd_texts(controls, 300):
        mask = tokenizer.control_mask()
        mask.hide(controls[0])
        assert tokenizer.encode(text, mask).tolist() == tokenizer.encode(text).tolist(), ascii(text)


def test_a_fast_encoder_that_differs_or_panics_is_passed_over(caplog):
    def reference(text):
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def panic():
        raise BaseException("panicked")

    def build(change):
        return lambda: lambda utf8: reference(change(utf8.decode())).astype(np.uint32)

    unfit = {"differs": build(lambda text: text.replace("\r", "")), "panics": panic}
    with caplog.at_level(logging.INFO, "tritok"):
        assert fast.FastEncoder.checked(unfit | {"fits": build(str)}, reference).name == "fits"
        assert not caplog.records
        assert fast.FastEncoder.checked(unfit, reference) is None
    assert "reference tokenizer" in caplog.text


def test_saved_truncation_padding_and_dropout_are_ignored(smollm, tmp_path):
    spec = json.loads((smollm / "tokenizer.json").read_text())
    spec["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    spec["padding"] = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 2, "pad_type_id": 0, "pad_token": "x"}
    spec["model"]["dropout"] = 0.9
    folder = make_folder(tmp_path, {"tokenizer.json": spec}, base=smollm)
    assert ids_of(folder, text_input="one two three four") == ids_of(smollm, text_input="one two three four")
