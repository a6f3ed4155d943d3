"""Checkpoint folders as people have them."""

import io
import json

import pytest
import sentencepiece

from tests.support.data import checkpoint, edited, ids_of, make_folder, prepare, preprocessor, user
from tests.support.server import tritok
from tritok import CheckpointError, RequestError
from tritok.checkpoint.files import check_weights
from tritok.checkpoint.model import Checkpoint
from tritok.settings import Settings

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 2561218\n"


def load(folder, **settings):
    return Checkpoint.load(Settings(model=str(folder), **settings))


def resolved(folder):
    ids = load(folder).ids
    return ids.end.value, ids.pad.value, [stop.value for stop in ids.stops]


def test_qwen1_by_its_chat_format(qwen_chat, qwen_base, tmp_path):
    assert resolved(qwen_chat) == (151645, 151645, [151643, 151644, 151645])
    assert resolved(qwen_base) == (151643, 151643, [151643])
    with pytest.raises(CheckpointError, match=r'chat_format .* is \'alpaca\'\. Use "raw" or "chatml"'):
        load(make_folder(tmp_path, edited(qwen_chat, "generation_config.json", chat_format="alpaca"), qwen_chat))


def test_chatml_needs_its_token(mistral, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no <\|im_end\|>"):
        load(make_folder(tmp_path, {"generation_config.json": {"chat_format": "chatml"}}, mistral))


@pytest.mark.parametrize("eos", [7, "7", [7], ["7", 2], 7.0, "<0x04>", {"content": "<0x04>"}])
def test_an_id_may_be_written_in_many_ways(mistral, tmp_path, eos):
    files = {"generation_config.json": {"eos_token_id": eos, "pad_token_id": 0}, "config.json": {"eos_token_id": 2}}
    assert resolved(make_folder(tmp_path, files, mistral)) == (7, 0, [2, 7])


@pytest.mark.parametrize("key", ["eos_token_id", "pad_token_id"])
@pytest.mark.parametrize("value", [32000, -2, "<|im_end|>", True, 1.5, [[2]]])
def test_an_id_outside_the_vocabulary_is_refused(mistral, tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"{key} in .*generation_config\.json .* 0 to 31999"):
        load(make_folder(tmp_path, {"generation_config.json": {key: value}}, mistral))


def test_pad_falls_back_to_the_end_id(mistral, tmp_path):
    assert (
        resolved(make_folder(tmp_path, {"config.json": {"pad_token_id": -1, "eos_token_id": [2, 9]}}, mistral))[1] == 2
    )


@pytest.mark.parametrize(
    ("name", "keep", "stops"),
    [
        ("qwen-7b-chat", ["qwen.tiktoken"], {151643, 151644, 151645}),
        ("glm-4-9b-chat", ["tokenizer.model"], {151329, 151336, 151338}),
        ("chatglm3-6b", ["tokenizer.model"], {2, 64795, 64797}),
        ("llama-3-instruct", ["tokenizer.json", "tokenizer_config.json"], {128001, 128009}),
        ("qwen2.5-instruct", ["vocab.json", "merges.txt", "tokenizer_config.json"], {151643, 151645}),
    ],
)
def test_a_family_is_recognised_without_its_configs(tmp_path, name, keep, stops):
    base = checkpoint(name)
    folder = make_folder(tmp_path, {path.name: None for path in base.iterdir() if path.name not in keep}, base)
    assert ids_of(folder, messages=[user("Hi 12345")]) == ids_of(base, messages=[user("Hi 12345")])
    assert set(prepare(folder, text_input="Hi").reply.stop_ids) >= stops


def test_configs_as_windows_saves_them(tmp_path):
    base = checkpoint("qwen2.5-instruct")
    files = {path.name: b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") for path in base.iterdir()}
    files["generation_config.json"] = (base / "generation_config.json").read_text().encode("utf-16")
    folder = make_folder(tmp_path / "model", files)
    assert resolved(folder) == resolved(base)
    request = tmp_path / "request.json"
    request.write_bytes(
        b"\xef\xbb\xbf" + json.dumps({"messages": [user("Hi\r\n")]}, indent=1).replace("\n", "\r\n").encode()
    )
    done = tritok("encode", folder, "--request", request, "--json")
    assert json.loads(done.stdout)["input_ids"] == [ids_of(base, messages=[user("Hi\r\n")])]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("qwen-7b", "qwen.tiktoken"),
        ("glm-4-9b-chat", "tokenizer.model"),
        ("chatglm3-6b", "tokenizer.model"),
        ("llama-2-chat", "tokenizer.json"),
        ("llama-2-chat", "config.json"),
        ("qwen3", "vocab.json"),
        ("qwen3", "merges.txt"),
    ],
)
def test_a_pointer_or_a_cut_file_is_named(tmp_path, name, file):
    data = (checkpoint(name) / file).read_bytes()
    half = len(data) // 2
    damaged = [
        (LFS_POINTER, "git lfs pull"),
        (b"", "again"),
        (data[:half], "again"),
        (data[: data.rfind(b"\n", 0, half) % half], "again"),
    ]
    for n, (content, fix) in enumerate(damaged):
        with pytest.raises(CheckpointError, match=f"{file}.*{fix}"):
            load(make_folder(tmp_path / str(n), {file: content}, checkpoint(name)))


def test_folders_that_hold_no_tokenizer(tmp_path):
    adapter = make_folder(tmp_path / "lora", {"adapter_config.json": {"base_model_name_or_path": "Qwen/Qwen3-8B"}})
    with pytest.raises(CheckpointError, match=r"adapter_config\.json.*Qwen/Qwen3-8B.*merge"):
        load(adapter)
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        load(make_folder(tmp_path / "empty"))
    named = {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}, "vocab.json": {}}
    with pytest.raises(CheckpointError, match=r"no merges\.txt"):
        load(make_folder(tmp_path / "half", named))
    with pytest.raises(CheckpointError, match="There is no folder"):
        load(tmp_path / "missing")


def test_damaged_weights_are_named(smollm, tmp_path):
    with (smollm / "model.safetensors").open("rb") as file:
        start = file.read(100_000)
    check_weights(smollm)
    for n, (content, words) in enumerate([(LFS_POINTER, "git lfs pull"), (start, "cut off")]):
        with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{words}"):
            check_weights(make_folder(tmp_path / str(n), {"model.safetensors": content}))


def test_an_ordinary_token_used_for_padding_stays_ordinary(smollm, tmp_path):
    files = edited(smollm, "tokenizer_config.json", pad_token="!") | {"generation_config.json": None}
    folder = make_folder(tmp_path, files, smollm)
    assert ids_of(folder, messages=[user("Hi!!! !")]) == ids_of(smollm, messages=[user("Hi!!! !")])
    tokenizer = preprocessor(folder).tokenizer
    assert tokenizer.decode([resolved(folder)[1]], skip_special=True) == "!"


def test_added_tokens_keep_their_ids_across_a_gap(tmp_path):
    folder = make_folder(tmp_path, {"added_tokens.json": {"<mine>": 151700}}, checkpoint("qwen3"))
    assert ids_of(folder, text_input="<mine></think>") == [151700, 151668]


class TestSentencePieceWithoutADummySpace:
    """Baichuan 2, InternLM 2 and Yi, on a small vocabulary trained the way that theirs were."""

    @pytest.fixture
    def model(self):
        written = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the tide is low at the ferry port today", "你好 user assistant"] * 20),
            model_writer=written,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=["[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]"],
            minloglevel=2,
        )
        return written.getvalue()

    def folder(self, path, model, name, **config):
        config["auto_map"] = {"AutoTokenizer": [f"tokenization.{name}", None]}
        return make_folder(path, {"tokenizer.model": model, "tokenizer_config.json": config})

    @pytest.mark.parametrize(("name", "bos"), [("BaichuanTokenizer", False), ("InternLM2Tokenizer", True)])
    def test_no_space_is_added_or_lost(self, tmp_path, model, name, bos):
        folder = self.folder(tmp_path, model, name, add_bos_token=bos, pad_token={"content": "<unk>"})
        plain = sentencepiece.SentencePieceProcessor(model_proto=model).encode
        assert ids_of(folder, text_input="the tide</s>is") == [1] * bos + plain("the tide") + [2] + plain("is")
        assert not preprocessor(folder).tokenizer.detokenizer.dummy_space
        assert resolved(folder) == (2, 0, [2])

    @pytest.mark.parametrize("piece", ["\0", "\0\0"])
    def test_a_piece_may_have_a_nul(self, tmp_path, model, piece):
        plain = sentencepiece.SentencePieceProcessor(model_proto=model)
        # One more entry in `pieces`, with the id 310.
        with_nul = model + bytes([10, len(piece) + 2, 10, len(piece)]) + piece.encode()
        folder = self.folder(tmp_path, with_nul, "InternLM2Tokenizer", add_bos_token=False)
        private = "\U0010fffd"
        text = f"the{piece}tide{private}"
        ids = ids_of(folder, text_input=text)
        assert ids == [*plain.encode("the"), 310, *plain.encode("tide" + private)]
        tokenizer = preprocessor(folder).tokenizer
        assert (tokenizer.decode(ids), tokenizer.token_id(piece)) == (text, 310)
        if len(piece) > 1:
            assert ids_of(folder, text_input="\0") == [plain.piece_to_id("<0x00>")]

    def test_a_whole_file_that_the_library_refuses_is_not_called_damaged(self, tmp_path, model):
        repeated = model + (bytes([10, 5, 10, 3]) + b"the") * 2
        with pytest.raises(CheckpointError, match=r"sentencepiece \S+ cannot load .*already defined"):
            preprocessor(self.folder(tmp_path, repeated, "InternLM2Tokenizer"))

    def test_chatglm_with_another_vocabulary_keeps_its_prefix(self, tmp_path, model):
        assert ids_of(self.folder(tmp_path, model, "ChatGLMTokenizer"), text_input="the")[:2] == [311, 313]

    def test_undeclared_markers_are_control_tokens(self, tmp_path, model):
        template = "{% for m in messages %}{{ m.content }}[UNUSED_TOKEN_145]{% endfor %}"
        folder = self.folder(tmp_path, model, "BaichuanTokenizer", chat_template=template)
        ids = ids_of(folder, messages=[user("the [UNUSED_TOKEN_145] tide")])
        assert (ids[-1], ids.count(3), resolved(folder)[0]) == (3, 1, 3)

    def test_internlm_renames_spare_pieces_as_its_control_tokens(self, tmp_path, model):
        template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
        added = {"3": {"content": "<|im_end|>", "special": True}, "4": {"content": "<|im_start|>", "special": True}}
        folder = self.folder(tmp_path, model, "InternLM2Tokenizer", added_tokens_decoder=added, chat_template=template)
        ids = ids_of(folder, messages=[user("[UNUSED_TOKEN_145]<|im_end|>")])
        assert (ids[0], ids[-1], ids.count(3), resolved(folder)[0]) == (4, 3, 1, 3)
        assert preprocessor(folder).tokenizer.decode(ids[1:-1]) == "[UNUSED_TOKEN_145]<|im_end|>"


LETTERS = """
from transformers import PreTrainedTokenizer

class LetterTokenizer(PreTrainedTokenizer):
    def __init__(self, **options):
        self.letters = {chr(n): n for n in range(128)}
        super().__init__(**options)
    vocab_size = 128
    def get_vocab(self): return {**self.letters, **self.added_tokens_encoder}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return self.letters.get(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def test_an_unknown_tokenizer_class_needs_trust_remote_code(tmp_path, mistral):
    config = {
        "auto_map": {"AutoTokenizer": ["letters.LetterTokenizer", None]},
        "tokenizer_class": "LetterTokenizer",
        "eos_token": "<end>",
        "chat_template": "{% for m in messages %}{{ m.content }}<end>{% endfor %}",
    }
    code = LETTERS + f"\nopen({str(tmp_path / 'ran')!r}, 'w')"
    folder = make_folder(tmp_path / "model", {"letters.py": code, "tokenizer_config.json": config}, mistral)
    refused = tritok("encode", folder, "Hi")
    assert (refused.returncode, "--trust-remote-code" in refused.stderr) == (1, True)
    assert not (tmp_path / "ran").exists()

    trusted = {"trust_remote_code": True}
    assert ids_of(folder, trusted, text_input="Hi<end>") == [72, 105, 128]
    assert ids_of(folder, trusted, messages=[user("<end>")]) == [*b"<end>", 128]
    assert prepare(folder, trusted, text_input="Hi").options["end_id"] == 128


def test_a_missing_template_is_a_clear_error(mistral):
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        ids_of(mistral, messages=[user("Hi")])
