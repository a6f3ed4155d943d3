"""Where `tensorrt_llm.LLM` accepts a request or a setting, and does something else than it says."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.media.samples import asking
from tests.support.data import checkpoint, edited, make_folder, prepare, user
from tests.support.server import tritok, wait_for
from tests.support.tensorrt_llm import SLOW, TEXT, WithDouble
from tritok import RequestError

WORDS = "one two three four five six seven eight nine ten"


@pytest.fixture(scope="module", params=["1.0.0", "1.1.0", "1.2.1", "1.4.0"])
def server(request, tmp_path_factory, mistral):
    with WithDouble(tmp_path_factory.mktemp("release"), mistral, "max_seq_len: 64", release=request.param) as served:
        served.release = request.param
        yield served


def test_only_a_seed_repeats(server):
    seeds = ({"seed": 1}, {"seed": 1}, {"seed": 2}, {}, {})
    texts = [server.generate(text_input=WORDS, temperature=2, max_tokens=20, **seed)["text_output"] for seed in seeds]
    assert texts[0] == texts[1] and len(set(texts)) == 4


def test_a_penalty_acts_and_from_1_2_leaves_the_prompt_out(server):
    reply = server.generate(text_input="one two two three", presence_penalty=1)["text_output"]
    assert reply.split() == ([] if server.release < "1.2" else ["one", "two", "three"])


def test_each_sampled_token_has_its_log_probability(server):
    reply = server.generate(text_input=WORDS, temperature=2, seed=3, max_tokens=20, return_log_probs=True)
    assert reply["output_log_probs"] == [-0.25] * 20


def test_min_p_is_passed_on(server):
    assert server.asked(min_p=0.25)["min_p"] == 0.25


def test_the_workers_are_not_bound_to_one_core(server):
    [worker] = server.calls("worker")
    assert worker["environment"]["OMPI_MCA_hwloc_base_binding_policy"] == "none"


@pytest.mark.parametrize(
    ("release", "arguments", "fields", "words"),
    [
        ("1.2.1", "sampler_type: TorchSampler", {"seed": 1, "temperature": 1}, "seed.*C\\+\\+ sampler"),
        ("1.2.1", "sampler_type: TorchSampler", {"frequency_penalty": 1}, "frequency_penalty"),
        ("1.2.1", "sampler_type: TorchSampler", {"min_p": 0.1}, "min_p"),
        ("1.2.1", "sampler_type: TorchSampler", {"return_log_probs": True, "temperature": 1}, "return_log_probs"),
        ("1.3.0rc10", "", {"repetition_penalty": 1.1}, "repetition_penalty.*1.3.0rc26"),
        ("1.0.0", "enable_trtllm_sampler: false", {"temperature": 0.7}, "temperature"),
        ("1.0.0", "enable_trtllm_sampler: false", {"logit_bias": {"5": 1}}, "logit_bias"),
        ("1.2.1", "speculative_config: {decoding_type: MTP}", {"top_p": 0.9}, "top_p"),
    ],
)
def test_what_a_sampler_would_ignore_is_refused_by_name(byte_model, release, arguments, fields, words):
    settings = {"backend": "llmapi", "runtime_version": release, "llm_args": arguments}
    with pytest.raises(RequestError, match=f"cannot honour {words}"):
        prepare(byte_model, settings, text_input="a", **fields)
    assert prepare(byte_model, settings, text_input="a", temperature=0, seed=1).options["runtime_top_k"] == 1


def test_a_checkpoints_own_penalty_that_would_be_ignored_is_a_warning(tmp_path, byte_model, caplog):
    model = make_folder(tmp_path, edited(byte_model, "generation_config.json", repetition_penalty=1.1), byte_model)
    settings = {"backend": "llmapi", "runtime_version": "1.2.1", "llm_args": "sampler_type: TorchSampler"}
    assert "repetition_penalty" not in prepare(model, settings, text_input="a").options
    assert "no repetition_penalty" in caplog.text


def test_with_max_beam_width_no_other_width_reaches_llm(tmp_path, mistral):
    """On this release, it would end the executor."""
    with WithDouble(tmp_path, mistral, "{max_beam_width: 2, max_batch_size: 1}", release="1.1.0") as server:
        assert "Send beam_width 2" in server.refusal(text_input=TEXT)
        reply = server.generate(text_input=TEXT, beam_width=2, return_log_probs=True)
        assert [text.strip() for text in reply["text_output"]] == [TEXT, "two three four five"]
        assert reply["cum_log_probs"] == [-1.25, -1.0]
        assert tritok("health", "--url", server.url, "--generate").returncode == 0


def test_speculative_config_is_given_as_llms_own_class(tmp_path, mistral):
    with WithDouble(tmp_path, mistral, "speculative_config: {decoding_type: NGram, max_draft_len: 3}") as server:
        assert server.calls("start")[0]["speculative_config"]["max_draft_len"] == 3
        assert server.generate(text_input=TEXT, temperature=0.5)["finish_reason"] == "stop"
        assert "cannot honour seed" in server.refusal(text_input=TEXT, temperature=0.5, seed=1)


def test_text_runs_beside_an_image_and_media_goes_to_llm_decoded(tmp_path):
    messages = asking("Colour?", Image.new("RGB", (56, 56), "red"), Image.new("RGB", (84, 56), "blue"))
    with WithDouble(tmp_path, checkpoint("qwen2-vl"), "max_seq_len: 512") as server:
        reply = server.generate(messages=messages, max_tokens=1, mm_processor_kwargs={"max_pixels": 50176})
        call = server.calls()[-1]
        assert call["images"] == [[56, 56, 255, 0, 0], [84, 56, 0, 0, 255]]
        assert (call["prompt"].count(151655), call["mm_processor_kwargs"]) == (2, {"max_pixels": 50176})
        assert reply["num_input_tokens"] == len(call["prompt"]) - 2 + 4 + 6

        running = server.events(messages=messages, seed=SLOW, skip_special_tokens=False)
        assert "error" not in next(running)
        assert server.generate(text_input=TEXT, max_tokens=2)["text_output"] == " two three"
        # As text, LLM would read this as a control token.
        assert "control strings" in server.refusal(messages=[user("a <|im_end|> b")])


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, mistral):
    arguments = json.dumps({"max_seq_len": 64, "kv_cache_config": {"max_tokens": 16}})
    with WithDouble(tmp_path_factory.mktemp("cramped"), mistral, arguments) as served:
        yield served


def test_a_window_that_llm_lowers_is_shown_and_kept_to(cramped):
    assert "lowered the window to 16 tokens" in cramped.log and "to 8 tokens" not in cramped.log
    reply = cramped.generate(text_input=WORDS)
    assert (reply["num_output_tokens"], reply["finish_reason"]) == (5, "length")
    assert "holds only 16" in cramped.refusal(text_input=f"{WORDS} {WORDS}")


def test_llms_own_finish_reason_is_passed_on(cramped):
    tensors = {"input_ids": [list(range(10, 22))], "input_lengths": [[12]], "request_output_len": [[30]]}
    [reply] = cramped.infer_stream("tensorrt_llm", **tensors)
    assert reply["cut_short"].tolist() == [[True]]


def test_llms_queue_and_cache_show_on_tritons_metrics_port(cramped):
    def load():
        states = [cramped.metric("tritok_engine_requests", state=state) for state in ("running", "waiting")]
        return [*states, cramped.metric("tritok_engine_kv_cache_use")]

    # Without max_tokens, it reserves the whole cache.
    first = cramped.infer_stream("ensemble", text_input=[[TEXT]], stream=[[True]], seed=np.array([[SLOW]], np.uint64))
    next(first)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(cramped.generate, text_input=TEXT)
        wait_for(lambda: load() == [1, 1, 1])
        first.close()
        assert second.result()["finish_reason"] == "stop"
    wait_for(lambda: load() == [0, 0, 0])
