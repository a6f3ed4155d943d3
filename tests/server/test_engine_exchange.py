"""What passes between `ensemble` and the engine."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.data import checkpoint, ids_of, user
from tests.support.scripted import Scripted
from tests.support.server import Served, tritok
from tritok.serving.engine_client.triton import as_type, infer_request

FOUNDING_REPORT = {
    "text_input": "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n你好，请问你叫什么？<|im_end|>\n<|im_start|>assistant\n",
    "max_tokens": 50,
    "bad_words": "",
    "stop_words": "",
    "end_id": [151643],
    "pad_id": [151643],
}
HI, USER, IM_START, IM_END, END_OF_TEXT = 13048, 872, 151644, 151645, 151643


@pytest.fixture(scope="module")
def engine(tmp_path_factory, qwen_chat):
    with Scripted(tmp_path_factory.mktemp("scripted"), qwen_chat) as server:
        yield server


def test_a_wrong_end_id_cannot_make_a_turn_run_on(echo):
    for reply in (echo.generate(**FOUNDING_REPORT), echo.stream(**FOUNDING_REPORT)):
        assert (reply["text_output"], reply["finish_reason"]) == ("system\nYou are a helpful assistant.", "stop")


def test_the_same_on_the_real_folder_in_a_true_ensemble():
    with Served(checkpoint("qwen-7b-chat"), "--backend", "echo", "--no-streaming") as server:
        assert server.generate(**FOUNDING_REPORT)["text_output"] == "system\nYou are a helpful assistant."


def test_the_engine_gets_integer_ids_and_the_checkpoints_defaults(engine):
    engine.say([HI])
    engine.generate(text_input="Hi")
    (seen,) = engine.seen()
    assert (seen["input_ids"], seen["input_lengths"], seen["request_output_len"]) == ([[HI]], [1], [8191])
    assert (seen["end_id"], seen["pad_id"]) == ([IM_END], [IM_END])
    assert seen["stop_words_list"] == [[[END_OF_TEXT, IM_START], [1, 2]]]
    assert seen["runtime_top_p"] == [pytest.approx(0.8)]
    assert seen["seed"] != [0]


def test_a_raw_checkpoint_ends_at_the_end_of_text(tmp_path, qwen_base):
    with Scripted(tmp_path, qwen_base) as server:
        server.generate(text_input="Hi", temperature=0)
        (seen,) = server.seen()
    assert (seen["end_id"], seen["pad_id"], seen["runtime_top_k"]) == ([END_OF_TEXT], [END_OF_TEXT], [1])


@pytest.mark.parametrize("stop", [IM_END, IM_START, END_OF_TEXT])
@pytest.mark.parametrize("chunk", [1, 3])
def test_every_stop_id_ends_the_reply(engine, stop, chunk):
    engine.say([HI, stop, USER], chunk)
    for reply in (engine.generate(messages=[user("Hi")]), engine.stream(messages=[user("Hi")])):
        assert (reply["text_output"], reply["finish_reason"], reply["num_output_tokens"]) == ("Hi", "stop", 1)
    engine.seen(2)


def test_the_engine_stops_within_a_few_tokens_of_a_disconnect(engine):
    engine.say([HI] * 200, step=0.05)
    events = engine.events(text_input="Hi")
    received = "".join(next(events)["text_output"] for _ in range(3))
    events.close()
    (seen,) = engine.seen()
    assert seen["cancelled"]
    assert seen["sent"] <= received.count("Hi") + 6


def test_a_cancelled_grpc_request_stops_the_engine(engine):
    engine.say([HI] * 200, step=0.05)
    events = engine.infer_stream("ensemble", text_input=[["Hi"]], stream=[[True]])
    next(events)
    events.close()
    (seen,) = engine.seen()
    assert seen["cancelled"]
    assert seen["sent"] <= 8


@pytest.mark.parametrize("route", ["generate", "stream"])
def test_a_stop_string_inside_a_token_cancels_the_engine(engine, route):
    engine.say([17453, 624] + [HI] * 200, step=0.05)  # "Done", ".\n"
    reply = getattr(engine, route)(text_input="Hi", stop_words=["\n"])
    assert (reply["text_output"], reply["finish_reason"], reply["num_output_tokens"]) == ("Done.", "stop", 2)
    (seen,) = engine.seen()
    assert seen["cancelled"]
    assert seen["sent"] <= 6


def test_an_engine_error_in_mid_stream_reaches_the_client_with_its_cause(engine):
    engine.say([HI] * 9, fail_after=3)
    *texts, last = engine.events(text_input="Hi")
    assert "".join(event["text_output"] for event in texts) == "HiHiHi"
    assert "expected 2 dims" in last["error"]
    assert "tritok check" in last["error"]
    engine.say([HI])
    assert engine.generate(text_input="Hi")["text_output"] == "Hi"


def test_stock_options_are_carried_to_the_engine(engine):
    engine.say([HI])
    table, weights = np.ones((1, 2, 4), np.float16), np.full((1, 1, 6), 2, np.float16)
    engine.infer(
        "ensemble_unary",
        prompt_ids=[[HI, 151936, 151937]],
        prompt_embedding_table=table,
        prompt_vocab_size=[[2]],
        prompt_table_extra_id=np.array([[9]], np.uint64),
        lora_task_id=np.array([[5]], np.uint64),
        lora_weights=weights,
        lora_config=[[[0, 1, 8]]],
        length_penalty=[[0.5]],
        min_length=[[1]],
        random_seed=np.array([[2**64 - 1]], np.uint64),
    )
    (seen,) = engine.seen()
    assert (seen["prompt_embedding_table"], seen["lora_weights"]) == (table.tolist(), weights.tolist())
    assert (seen["prompt_table_extra_ids"], seen["prompt_vocab_size"]) == ([[0, 9, 9]], [2])
    assert (seen["lora_task_id"], seen["lora_config"], seen["len_penalty"]) == ([5], [[[0, 1, 8]]], [0.5])
    assert (seen["min_tokens"], seen["seed"]) == ([1], [2**64 - 1])


def test_a_prompt_table_is_converted_for_a_bfloat16_engine():
    import torch

    table = np.random.default_rng(0).normal(size=(1, 50, 8)).astype(np.float16)
    request = infer_request("tensorrt_llm", {"prompt_embedding_table": as_type(table, "BF16")})
    assert request.inputs[0].datatype == "BF16"
    assert request.raw_input_contents[0] == torch.tensor(table).bfloat16().view(torch.int16).numpy().tobytes()


def test_exclude_input_in_output_may_be_written_as_1(tmp_path, byte_model):
    tritok("init", byte_model, "-o", tmp_path, "--backend", "echo")
    with (tmp_path / "tensorrt_llm/config.pbtxt").open("a") as config:
        config.write('parameters { key: "exclude_input_in_output" value { string_value: "1" } }')
    with Served("--model-repository", tmp_path) as server:
        [reply] = server.infer_stream("tensorrt_llm", input_ids=[[5]], input_lengths=[[1]], request_output_len=[[9]])
    assert reply["output_ids"].tolist() == [[[5]]]


def test_usage_and_length(echo, qwen_chat):
    text = "one two three four five"
    assert len(ids_of(qwen_chat, text_input=text)) == 5
    for reply in (echo.generate(text_input=text, max_tokens=3), echo.stream(text_input=text, max_tokens=3)):
        assert (reply["num_input_tokens"], reply["num_output_tokens"], reply["finish_reason"]) == (5, 3, "length")
    assert echo.generate(text_input=text, max_tokens=1, exclude_input_in_output=False)["text_output"] == text + "one"


class TestEchoKeepsNvidiasContract:
    def ask(self, server, **tensors):
        base = {"input_ids": [[5, 6, 7, 8]], "input_lengths": [[4]], "request_output_len": [[9]]}
        return list(server.infer_stream("tensorrt_llm", **base | tensors))

    def test_a_whole_reply_starts_with_the_prompt(self, echo):
        (reply,) = self.ask(echo, end_id=[[7]])
        assert (reply["output_ids"].tolist(), reply["sequence_length"].tolist()) == ([[[5, 6, 7, 8, 5, 6]]], [[6]])

    def test_a_stop_word_stays_in_and_one_row_is_taken_whole(self, echo):
        chunks = self.ask(echo, streaming=[[True]], input_lengths=[[1]], stop_words_list=[[[6, 7], [2, -1]]])
        assert [chunk["output_ids"].tolist() for chunk in chunks] == [[[[5]]], [[[6]]], [[[7]]]]

    def test_rows_are_trimmed_and_tagged(self, echo):
        batch = {"input_ids": [[5, 6], [7, 0]], "input_lengths": [[2], [1]], "request_output_len": [[9], [9]]}
        replies = self.ask(echo, **batch, exclude_input_in_output=[[True], [True]])
        assert {r["batch_index"].item(): r["output_ids"].tolist() for r in replies} == {0: [[[5, 6]]], 1: [[[7]]]}

    @pytest.mark.parametrize(
        ("tensors", "words"),
        [
            ({"input_ids": [5]}, "unexpected shape|batch"),
            ({"input_ids": np.array([[5]], np.int64)}, "INT32"),
            ({"input_ids": [[151936]]}, "outside the vocabulary"),
            ({"end_id": [[1, 2]]}, "unexpected shape"),
            ({"stop_words_list": [[[6, 7], [2, 1]]]}, "offsets"),
            ({"embedding_bias": [[0.5, 0.5]]}, "vocabulary of 151936"),
            ({"runtime_top_p": [[1.5]]}, "runtime_top_p"),
            ({"return_context_logits": [[True]]}, "cannot honour"),
            ({"stop": [[True]]}, "id of the request"),
        ],
    )
    def test_what_the_real_engine_refuses(self, echo, tensors, words):
        with pytest.raises(InferenceServerException, match=words):
            self.ask(echo, **tensors)
