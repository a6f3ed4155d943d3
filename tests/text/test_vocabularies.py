"""Vocabulary files that come without a tokenizer.json, against their makers' code."""

import importlib
import json
from functools import cache

import pytest
import sentencepiece
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tests.support.data import (
    assistant,
    checkpoint,
    edited,
    ids_of,
    make_folder,
    prepare,
    preprocessor,
    shared,
    system,
    user,
    wheel_file,
)
from tests.support.vocabularies import llama_ranks, real_tekken, small_tekken
from tests.text.test_differential import assert_same, odd_texts, with_tiktoken
from tritok import CheckpointError, Processor
from tritok.check.files.tokenizer import read_vocabulary
from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer.load import load_tokenizer

# Kimi's split pattern, written out again so that a slip in ours shows.
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_back(folder, text):
    processor = Processor.from_pretrained(folder)
    prompt = processor.prepare(text_input=text, add_special_tokens=False)
    reader = processor.reader(prompt)
    for token in prompt.input_ids[0].tolist():
        reader.feed([token])
    reader.finish()
    return reader.reply.text


def test_tekken_alone(tmp_path):
    folder = make_folder(tmp_path, {"tekken.json": real_tekken()})
    reference = Tekkenizer.from_file(folder / "tekken.json")
    assert_same(folder, lambda text: reference.encode(text, bos=False, eos=False))
    prompt = prepare(folder, text_input="[INST]Hi[/INST]<SPECIAL_999>")
    assert prompt.ids.tolist() == [1, 3, *reference.encode("Hi", bos=False, eos=False), 4, 999]
    assert (prompt.options["end_id"], prompt.options["pad_id"]) == (reference.eos_id, reference.pad_id)
    tokenizer = preprocessor(folder).tokenizer
    assert tokenizer.size == len(read_vocabulary(folder)) == reference.n_words
    for text in odd_texts(count=200):
        assert tokenizer.decode(reference.encode(text, bos=True, eos=True), skip_special=True) == text


def test_tekken_as_people_save_it(tmp_path):
    text = json.dumps(small_tekken(13), indent=1)
    clean = ids_of(make_folder(tmp_path / "clean", {"tekken.json": text}), text_input="[THINK]the tide")
    assert clean[:2] == [1, 34]
    windows = {"tekken.json": text.replace("\n", "\r\n").encode("utf-8-sig")}
    named = {"tekken.json": text, "tokenizer_config.json": {"tokenizer_class": "MistralCommonBackend"}}
    for n, files in enumerate([windows, named]):
        assert ids_of(make_folder(tmp_path / str(n), files), text_input="[THINK]the tide") == clean
    assert read_back(tmp_path / "clean", "é 🦩 tide") == "é 🦩 tide"


@pytest.mark.parametrize(
    "change",
    [
        lambda tekken: json.dumps(tekken)[:5000],
        lambda tekken: tekken | {"vocab": tekken["vocab"][:300]},
        lambda tekken: tekken | {"special_tokens": None},
        lambda tekken: tekken | {"config": {}},
        lambda tekken: tekken | {"config": tekken["config"] | {"pattern": "("}},
    ],
)
def test_a_damaged_tekken_file_is_named(tmp_path, change):
    with pytest.raises(CheckpointError, match=r"tekken\.json is cut off.*again"):
        load_tokenizer(Folder(make_folder(tmp_path, {"tekken.json": change(small_tekken(13))})))


@pytest.fixture(scope="module")
def native_llama(tmp_path_factory):
    return cache(lambda n: make_folder(tmp_path_factory.mktemp("llama"), {"tokenizer.model": llama_ranks(n)}))


@pytest.mark.parametrize("generation", [3, 4])
def test_llamas_native_file(native_llama, monkeypatch, generation):
    folder = native_llama(generation)
    monkeypatch.syspath_prepend(wheel_file("llama-models==0.3.0"))
    module = importlib.import_module(f"llama_models.llama{generation}.tokenizer")
    reference = module.Tokenizer(folder / "tokenizer.model")
    tokenizer = preprocessor(folder).tokenizer
    assert {text: token.id for text, token in tokenizer.added.items()} == reference.special_tokens
    assert tokenizer.size == len(read_vocabulary(folder)) == reference.n_words
    controls = list(reference.special_tokens)[:10]
    assert_same(folder, lambda text: reference.encode(text, bos=False, eos=False, allowed_special="all"), controls)
    prompt = prepare(folder, text_input="Hi")
    assert prompt.ids.tolist() == reference.encode("Hi", bos=True, eos=False)
    assert set(prompt.reply.stop_ids) == set(reference.stop_tokens)


def test_llama_3s_native_file_chats_as_its_conversion_does(native_llama, tmp_path):
    base = checkpoint("llama-3-instruct")
    messages = [system("Be brief."), user("Hi <|eot_id|> 12345"), assistant("Yes?"), user("Go")]
    prompt = prepare(native_llama(3), messages=messages)
    assert (prompt.ids.tolist(), prompt.options["end_id"]) == (ids_of(base, messages=messages), 128009)

    # Beside the conversion's configs, control tokens have the names that those give them.
    folder = make_folder(tmp_path, {"tokenizer.json": None, "tokenizer.model": llama_ranks(3)}, base)
    text = "<|reserved_special_token_2|>a<|reserved_special_token_250|>"
    assert ids_of(folder, text_input=text) == ids_of(base, text_input=text)


def test_llama_4s_native_file_chats(native_llama):
    prompt = prepare(native_llama(4), messages=[user("Hi")])
    assert preprocessor(native_llama(4)).tokenizer.decode(prompt.ids.tolist()) == (
        "<|begin_of_text|><|header_start|>user<|header_end|>\n\nHi<|eot|><|header_start|>assistant<|header_end|>\n\n"
    )
    assert prompt.options["end_id"] == 200008


class TestKimi:
    """Kimi K2's real configs. Llama 4's first ranks stand in for its own."""

    def folder(self, path, entries=163_584, **files):
        ranks = b"".join(llama_ranks(4).splitlines(keepends=True)[:entries])
        code = "raise SystemExit('This must not run.')"
        files |= {"tiktoken.model": ranks, "tokenization_kimi.py": code}
        return make_folder(path, files, shared("configs_only/kimi-k2"))

    def test_it_needs_no_remote_code(self, tmp_path):
        template = shared("corpus/templates/Kimi-K2-Instruct.jinja").read_text()
        folder = self.folder(tmp_path, **{"chat_template.jinja": template})
        specials = {"<|im_end|>": 163586, "<|tool_call_begin|>": 163597, "<|reserved_token_163589|>": 163589}
        encode = with_tiktoken(folder / "tiktoken.model", KIMI, specials)
        assert_same(folder, encode, specials)
        assert ids_of(folder, text_input="Hi") == encode("Hi")
        assert preprocessor(folder).tokenizer.size == len(read_vocabulary(folder)) == 163_840

        prompt = prepare(folder, messages=[user("<|im_user|><|tool_call_begin|>")])
        assert (prompt.ids.tolist().count(163587), prompt.ids.tolist().count(163597)) == (1, 0)
        assert (prompt.options["end_id"], prompt.options["pad_id"]) == (163586, 163839)

    def test_a_file_cut_to_the_size_of_another_family_is_refused(self, tmp_path):
        with pytest.raises(CheckpointError, match=r"tiktoken\.model is cut off.*128000 entries.*163584"):
            load_tokenizer(Folder(self.folder(tmp_path, 128_000)))

    def test_a_pruned_file_is_known_by_where_its_control_tokens_start(self, tmp_path):
        added = {"1000": {"content": "[BOS]", "special": True}}
        config = edited(shared("configs_only/kimi-k2"), "tokenizer_config.json", added_tokens_decoder=added)
        tokenizer = load_tokenizer(Folder(self.folder(tmp_path, 1000, **config)))
        assert (tokenizer.family.name, tokenizer.encode("[EOS]").tolist()) == ("kimi", [1001])


class TestASentencePieceFileSavedWithoutItsDummyPrefix:
    def folder(self, path, **config):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        base = checkpoint("llama-2-chat")
        model = ModelProto.FromString((base / "tokenizer.model").read_bytes())
        model.normalizer_spec.add_dummy_prefix = False
        files = {"tokenizer.json": None, "tokenizer.model": model.SerializeToString()}
        return make_folder(path, files | edited(base, "tokenizer_config.json", **config), base)

    def test_the_config_puts_it_back(self, tmp_path):
        from transformers import LlamaTokenizer

        folder = self.folder(tmp_path, legacy=False, add_prefix_space=True)
        assert ids_of(folder, text_input="Hi") == [1, 6324]
        reference = LlamaTokenizer.from_pretrained(folder)
        for text in ("Hi", "Hi there\n", "12 你好"):
            assert ids_of(folder, text_input=text) == reference.encode(text)
        assert_same(
            folder, sentencepiece.SentencePieceProcessor(str(checkpoint("llama-2-chat/tokenizer.model"))).encode
        )
        assert ids_of(folder, text_input="Hi</s>Hi") == [1, 6324, 2, 18567]
        assert preprocessor(folder).tokenizer.detokenizer.dummy_space

    def test_an_older_config_without_add_prefix_space(self, tmp_path):
        folder = self.folder(tmp_path, legacy=False)
        assert "add_prefix_space" not in Folder(folder).tokenizer_config
        assert ids_of(folder, text_input="Hi") == [1, 6324]

    @pytest.mark.parametrize(
        "config",
        [
            # As Yi has it.
            {"legacy": True, "add_prefix_space": True},
            {"legacy": False, "add_prefix_space": False},
            {"legacy": False, "add_prefix_space": True, "tokenizer_class": "YiTokenizer"},
        ],
    )
    def test_a_model_that_was_trained_without_one_gets_none(self, tmp_path, config):
        assert ids_of(self.folder(tmp_path, **config), text_input="Hi") == [1, 18567]
