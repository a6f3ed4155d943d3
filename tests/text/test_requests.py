"""A request's fields -> the engine's inputs."""

import json
import logging
import subprocess
import sys
import warnings

import pytest

from tests.support.data import assistant, checkpoint, edited, ids_of, make_folder, prepare, preprocessor, system, user
from tests.support.nvidia import make_engine
from tests.support.server import tritok
from tritok import RequestError, TritokError
from tritok.contract.fields import FIELDS, Role
from tritok.preprocessing.request import Request, rows_of_body
from tritok.serving.tensors import engine_input, word_list
from tritok.settings import Settings

HI = {"text_input": "Hi"}


def test_every_field_that_preprocessing_acts_on_is_an_attribute_of_the_request():
    prepared = {name for name, row in FIELDS.items() if row.role is Role.PREPARED}
    assert prepared == vars(Request()).keys() - {"options"}


def test_exactly_one_bos(mistral, qwen_chat):
    assert (
        ids_of(mistral, **HI)
        == ids_of(mistral, text_input="<s>Hi")
        == ids_of(mistral, text_input="<s><s>Hi")
        == [1, 15359]
    )
    assert ids_of(mistral, **HI, add_special_tokens=False) == [15359]
    assert ids_of(qwen_chat, **HI) == [13048]


def test_a_batch_is_padded_on_the_right_with_true_lengths(qwen_chat):
    prompts = preprocessor(qwen_chat).prepare(rows_of_body({"text_input": ["Hi", "Name three rivers"]}))
    ids = engine_input("input_ids", prompts)
    assert (ids.dtype, ids.tolist()) == (
        "int32",
        [[13048, 151645, 151645], ids_of(qwen_chat, text_input="Name three rivers")],
    )
    assert engine_input("input_lengths", prompts).tolist() == [[1], [3]]


def test_word_lists_have_the_engines_layout():
    assert word_list([[[5, 7], [9], [2, 3, 4]]]).tolist() == [[[5, 7, 9, 2, 3, 4], [2, 3, 6, -1, -1, -1]]]
    assert word_list([[[8], [6]], []]).tolist() == [[[8, 6], [1, 2]], [[0, 0], [-1, -1]]]
    assert word_list([[]]).tolist() == [[[0], [-1]]]


def test_a_bad_word_is_banned_with_and_without_its_space(qwen_chat, mistral):
    assert prepare(qwen_chat, **HI, bad_words=["mango", " mango", ""]).bad_words == [[76, 5170], [69268]]
    decode = preprocessor(mistral).tokenizer.decode
    assert [decode(ids) for ids in prepare(mistral, **HI, bad_words=["mango"]).bad_words] == ["mango", " mango"]


def test_stop_words_have_no_bos_and_no_added_space(mistral):
    assert prepare(mistral, **HI, stop_words=["END", "\n", ""]).stop_words == [[5000], [13]]


def test_end_ids_add_to_the_checkpoints_own(qwen_chat):
    prompt = prepare(qwen_chat, **HI, end_id=[13, 151643], stop_words=["<|extra_0|>"])
    assert (prompt.options["end_id"], prompt.stop_words) == (151645, [[151643], [151644], [13], [151646]])
    prompt = prepare(qwen_chat, **HI, end_id=13, ignore_eos=True)
    assert (prompt.options["end_id"], prompt.stop_words) == (-1, [[13]])


def test_bias_has_the_models_size_and_spares_bos(mistral, tmp_path):
    folder = make_folder(tmp_path, {"config.json": {"vocab_size": 32064}}, mistral)
    prompt = prepare(
        folder, **HI, embedding_bias_words=["Hi", "<s>Hi"], embedding_bias_weights=[1, 2], logit_bias={"32063": -4}
    )
    bias = engine_input("embedding_bias", [prompt])
    assert (bias.shape, bias[0, 15359], bias[0, 32063], bias.sum()) == ((1, 32064), 3, -4, -1)


def test_unset_sampling_options_come_from_the_checkpoint(mistral):
    def options(folder, **body):
        return {k: v for k, v in prepare(folder, **HI, **body).options.items() if "id" not in k and "len" not in k}

    qwen = checkpoint("qwen2.5-instruct")
    defaults = {"temperature": 0.7, "runtime_top_p": 0.8, "runtime_top_k": 20, "repetition_penalty": 1.05}
    assert options(qwen, seed=1) == defaults | {"seed": 1}
    assert options(qwen, temperature=0, repetition_penalty=1) == options(mistral) == {"runtime_top_k": 1}
    assert options(mistral, temperature=0.5, seed=0) == {
        "temperature": 0.5,
        "runtime_top_p": 1,
        "runtime_top_k": 0,
        "seed": 0,
    }
    assert options(qwen)["seed"] != options(qwen)["seed"]


def test_min_p_asks_for_sampling_and_an_engine_that_lacks_it_refuses_it(mistral, tmp_path, caplog):
    assert prepare(mistral, **HI, min_p=0.1).options.items() >= {("min_p", 0.1), ("runtime_top_k", 0)}
    assert "min_p" not in prepare(mistral, **HI, min_p=0, temperature=1).options

    folder = make_folder(tmp_path / "model", {"generation_config.json": {"do_sample": True, "min_p": 0.05}}, mistral)
    assert prepare(folder, **HI).options["min_p"] == 0.05
    on_engine = {"engine": str(make_engine(tmp_path / "engine"))}
    # The checkpoint's own default must not have every request refused.
    assert "min_p" not in prepare(folder, on_engine, **HI).options
    assert "has no min_p" in caplog.text
    assert prepare(folder, on_engine, **HI, min_p=0.1, temperature=0).options["runtime_top_k"] == 1
    with pytest.raises(RequestError, match="cannot honour min_p"):
        prepare(folder, on_engine, **HI, min_p=0.1)


class TestLength:
    @pytest.fixture
    def small(self, smollm, tmp_path):
        return make_folder(tmp_path, edited(smollm, "config.json", max_position_embeddings=64), smollm)

    def test_too_long_gives_both_numbers(self, small, smollm):
        with pytest.raises(RequestError, match="text_input is too long: 100 tokens, over the limit of 63"):
            ids_of(small, text_input=" a" * 100)
        with pytest.raises(RequestError, match="40 tokens, over the limit of 32"):
            ids_of(smollm, {"max_input_tokens": 32}, text_input=" a" * 40)
        with pytest.raises(RequestError, match=r"about 5000\d\d tokens, over the limit of 8191"):
            ids_of(smollm, text_input=" a" * 500_050)

    def test_max_tokens_is_clamped_to_the_room_left(self, small):
        for body in ({}, {"max_tokens": 10**9}):
            assert prepare(small, text_input=" a" * 60, **body).options["request_output_len"] == 4

    def test_truncating_text_keeps_bos_and_the_end(self, mistral):
        text = "a " * 98 + "[/INST]"
        ids = ids_of(mistral, {"max_sequence_tokens": 64}, text_input=text, truncate=True, max_tokens=16)
        assert ids == [1, *ids_of(mistral, text_input=text)[-47:]]

    def test_truncating_a_chat_drops_the_fewest_old_turns(self, small, smollm):
        turns = [message for n in range(9) for message in (user(f"Question {n}"), assistant(f"Answer {n}"))]
        messages = [system("Be brief."), *turns, user("Last")]
        ids = ids_of(small, messages=messages, truncate=True, max_tokens=16)
        assert ids == ids_of(smollm, messages=[messages[0], *messages[-3:]])
        assert len(ids) <= 48 < len(ids_of(smollm, messages=[messages[0], *messages[-5:]]))
        with pytest.raises(RequestError, match="Even the last turn"):
            ids_of(small, messages=[*turns, user(" a" * 100)], truncate=True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "exactly one of text_input and messages"),
        ({**HI, "messages": [user("Hi")]}, "has text_input and messages"),
        ({"text_input": ""}, "text_input is empty"),
        ({"text_input": 5}, "text_input is 5, but must be a string"),
        ({"text_input": b"a\xff"}, "text_input is not valid UTF-8 at position 1"),
        ({"text_input": "\udc00"}, "lone surrogate"),
        ({"messages": '[{"role": "user", "content": "\\ud800"}]'}, "messages is not valid UTF-8"),
        ({"messages": "[{"}, "messages is not valid JSON"),
        ({"messages": '{"role": "user"}'}, "a JSON list of messages"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content is None"),
        ({"messages": [user([{"type": "video"}])]}, r"messages\[0\].content\[0\]"),
        ({"messages": [user("Hi")], "tools": [{}]}, r"tools\[0\]"),
        ({"messages": [user("Hi")], "chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({**HI, "tools": [{"name": "f"}]}, "tools applies to messages"),
        ({**HI, "max_tokens": 0}, "max_tokens is 0, but must be a whole number from 1"),
        ({**HI, "max_tokens": 2.5}, "max_tokens is 2.5"),
        ({**HI, "temperature": float("nan")}, "temperature is nan"),
        ({**HI, "temperature": -1}, "temperature is -1"),
        ({**HI, "top_p": 1.100000023841858}, "top_p is 1.1, but must be a finite number from 0 to 1"),
        ({**HI, "presence_penalty": float("inf")}, "presence_penalty is inf"),
        ({**HI, "repetition_penalty": 0}, "above 0"),
        ({**HI, "end_id": [49152]}, "end_id is 49152, but must be an id in the vocabulary, from 0 to 49151"),
        ({**HI, "pad_id": 49152}, "pad_id is 49152"),
        ({**HI, "pad_id": "<|im_end|>"}, "pad_id is '<|im_end|>', but must be a whole number"),
        ({"prompt_ids": [1, 49152]}, "prompt_ids is 49152"),
        ({**HI, "logit_bias": {"49152": 1}}, "logit_bias"),
        ({**HI, "seed": 1, "random_seed": 2}, "one option"),
        ({**HI, "min_tokens": 5, "max_tokens": 4}, "at most max_tokens, 4"),
        ({**HI, "embedding_bias_words": ["a"]}, "one weight for each word"),
        ({**HI, "max_token": 5}, "Did you mean max_tokens"),
        ({**HI, "parameters": {"temprature": 1}}, "Did you mean temperature"),
        ({**HI, "stop": "x"}, "Did you mean stop_words"),
        ({"text_input": "a" * 3_000_000}, "text_input .* 3000000, over the limit of 2097152.*--max-prompt-bytes"),
        ({"text_input": ["a"] * 129}, "129, over the limit of 128"),
        ({"messages": [user("a")] * 4097}, "4097, over the limit of 4096"),
        ({"messages": "[" * 70 + "]" * 70}, "70, over the limit of 64"),
        ({"messages": "[" * 100_000}, "--max-json-depth"),
        ({**HI, "stop_words": ["a"] * 513}, "513, over the limit of 512"),
        ({**HI, "bad_words": ["a" * 1025]}, "1025, over the limit of 1024"),
        ({**HI, "beam_width": 33}, "33, over the limit of 32"),
    ],
)
def test_a_bad_request_names_the_field_the_value_and_the_limit(smollm, body, words):
    with pytest.raises(RequestError, match=words):
        prepare(smollm, **body)


def test_any_other_unknown_key_is_logged_once(smollm, caplog):
    with caplog.at_level(logging.WARNING, "tritok"):
        for _ in range(2):
            prepare(smollm, **HI, tenant_label="a secret")
    assert caplog.messages == ["Requests carry the unknown key 'tenant_label', which has no effect."]


def test_settings_survive_a_repository_and_bad_ones_are_refused():
    settings = Settings(
        model="m", streaming=False, max_words=3, echo_step_ms=0.5, plugin=("é", "b"), chat_template='{{ "é\n" }}'
    )
    assert Settings.from_parameters(settings.to_parameters()) == settings
    assert Settings.from_parameters({"tokenizer_dir": "m", "add_special_tokens": "${add}"}) == Settings(model="m")
    for stored, words in (
        ({"tokenizer_dir": "${tokenizer_dir}"}, "tokenizer_dir"),
        ({"tokenizer_dir": "m", "skip_special_tokens": "maybe"}, "true or false"),
        ({"tokenizer_dir": "m", "max_words": "-1"}, "positive"),
        ({"tokenizer_dir": "m", "tritok_format": "99"}, "Upgrade tritok"),
    ):
        with pytest.raises(TritokError, match=words):
            Settings.from_parameters(stored)


def test_the_command_line(qwen_chat):
    shown = tritok("inspect", qwen_chat).stdout
    assert "151645 <|im_end|>  (from generation_config.json (chat_format chatml))" in shown
    assert "'Hi':13048" in tritok("encode", qwen_chat, "Hi").stdout
    assert json.loads(tritok("encode", qwen_chat, "--json", "Hi").stdout)["input_ids"] == [[13048]]
    assert tritok("encode", qwen_chat).returncode == 2
    failed = tritok("encode", qwen_chat, "--request", "-", input="{")
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)


def test_the_text_path_imports_neither_torch_nor_transformers(smollm):
    code = (
        "import sys; from tritok.cli import main; import tritok.serving.service;"
        f"main(['encode', {str(smollm)!r}, 'Hi']); sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_request_leaves_the_warning_filters_alone(mistral, monkeypatch):
    """Requests are prepared on several threads, and `catch_warnings` swaps the filters of all."""
    preprocessor(mistral)
    monkeypatch.setattr(warnings, "catch_warnings", None)
    assert prepare(mistral, **HI, guided_decoding_guide_type="regex", guided_decoding_guide="a+").options["end_id"] == 2
    monkeypatch.undo()
