"""The remote backend in real Triton, against a double of `trtllm-serve`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import tokenizers

from tests.support.data import edited, make_folder, user
from tests.support.gateway import Gateway
from tests.support.server import Served, tritok, wait_for
from tests.support.tensorrt_llm import BROKEN, DROPPED, SILENT, SLOW, TEXT, ServeDouble, WithDouble, write_adapter
from tritok.engines import start_backend
from tritok.engines.job import read_jobs
from tritok.errors import NotReadyError, TritokError
from tritok.repository.deployment import resolve
from tritok.settings import Settings

START, END = 256, 257
GUIDES = "--guided-decoding-backend"


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_model):
    generation = {"eos_token_id": [END, START], "repetition_penalty": 1.05}
    return make_folder(tmp_path_factory.mktemp("model"), {"generation_config.json": generation}, byte_model)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    double = ServeDouble(tmp_path_factory.mktemp("engine"))
    yield double
    double.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, engine):
    engine.start(model, GUIDES, "--cache-tokens=400")
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), "self_attn.q_proj")
    options = [
        "--backend=remote",
        f"--engine-url={engine.url}/v1",
        f"--lora=sql={adapter}",
        "--max-sequence-tokens=400",
    ]
    with Served(model, *options, openai=True) as served:
        served.adapter = adapter
        yield served


@pytest.fixture(scope="module")
def llmapi(tmp_path_factory, model):
    with WithDouble(tmp_path_factory.mktemp("llmapi"), model, "max_seq_len: 400", release="1.3.0") as served:
        yield served


def health(server):
    return requests.get(f"http://127.0.0.1:{server.openai_port}/health", timeout=30).status_code


def complete(server, **body):
    """On the gateway, since Triton 2.51 gives every error the status 400."""
    return Gateway(server.openai_port).post("/v1/completions", model="ensemble", prompt=TEXT, **body)


def restart(server, engine, *arguments, **options):
    engine.stop()
    wait_for(lambda: health(server) == 503)
    engine.start(*arguments, **options)
    wait_for(lambda: health(server) == 200)


def slow_stream(server, **tensors):
    seed = np.array([[SLOW]], np.uint64)
    sampled = {"temperature": [[1.0]], "seed": seed, **tensors}
    stream = server.infer_stream("ensemble", text_input=[[TEXT]], stream=[[True]], **sampled)
    next(stream)
    return stream


REQUESTS = [
    {"text_input": TEXT},
    {"text_input": "a潮水🦩", "max_tokens": 7},
    {"text_input": TEXT, "stop_words": ["three f"]},
    {"text_input": TEXT, "stop_words": ["w"], "include_stop_str_in_output": True},
    {"text_input": "abc", "ignore_eos": True, "max_tokens": 9},
    {"text_input": "a"},
    {"prompt_ids": [1, 65, 66, 67, 66, 68], "end_id": [66], "min_tokens": 3},
    {"prompt_ids": [1, 65, START, 66], "min_tokens": 2, "max_tokens": 2},
    {"messages": [user("Hi")]},
    {"text_input": TEXT, "temperature": 2, "seed": 4, "max_tokens": 12, "return_log_probs": True},
    {"text_input": TEXT, "temperature": 2, "seed": 4, "max_tokens": 5, "num_return_sequences": 3},
    {"text_input": "abbcca", "presence_penalty": 1},
    {"text_input": [TEXT, "b c"], "max_tokens": [4, 9]},
]


@pytest.mark.parametrize("body", REQUESTS, ids=range(len(REQUESTS)))
def test_a_request_gets_the_reply_that_llmapi_gives(server, llmapi, body):
    def without_cache(reply):
        return {name: value for name, value in reply.items() if "cached" not in name}

    expected = llmapi.generate(**body)
    assert without_cache(server.generate(**body)) == without_cache(expected)
    if isinstance(expected["text_output"], str):
        streamed = server.stream(**body)
        for name in ("text_output", "finish_reason", "num_output_tokens"):
            assert streamed[name] == expected[name]


def test_a_reply_goes_on_where_the_server_stops_before_min_tokens(server, engine):
    reply = server.generate(prompt_ids=[1, 65, START, 66], min_tokens=3, max_tokens=9)
    assert (reply["text_output"], reply["num_output_tokens"]) == ("AA", 3)
    assert (engine.last_body()["prompt"], engine.last_body()["max_tokens"]) == ([1, 65, START, 66, 65, START], 7)


def test_the_gateway_streams_and_counts_cached_tokens(server, model):
    gateway = Gateway(server.openai_port)
    body = {"model": model.name, "prompt": "xlow tide", "logprobs": 0}
    whole = gateway.post("/v1/completions", **body).json()
    *chunks, last = gateway.events("/v1/completions", stream_options={"include_usage": True}, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"] == "low tide"
    assert len(chunks) > 2 and last["usage"]["prompt_tokens_details"]["cached_tokens"] == 4
    assert whole["choices"][0]["logprobs"]["token_logprobs"] == [-0.25] * 8


def test_sampling_biases_and_adapters_are_passed_on(server, engine):
    server.generate(text_input="ab", temperature=0.5, top_k=5, min_p=0.25, logit_bias={"7": -2}, lora_name="sql")
    body = engine.last_body()
    assert [body[name] for name in ("prompt", "temperature", "top_k", "min_p")] == [[97, 98], 0.5, 5, 0.25]
    assert body["logit_bias"] == {"7": -2} and body["repetition_penalty"] == pytest.approx(1.05)
    assert (body["lora_request"]["lora_name"], body["lora_request"]["lora_path"]) == ("sql", str(server.adapter))
    server.generate(text_input="ab", temperature=0.5)
    assert engine.last_body()["seed"] != body["seed"] and "lora_request" not in engine.last_body()


@pytest.mark.parametrize(
    ("kind", "guide", "expected"),
    [
        ("json", "", {"type": "json_object"}),
        ("json_schema", '{"type": "string"}', {"type": "json", "schema": {"type": "string"}}),
        ("regex", "a+", {"type": "regex", "regex": "a+"}),
        ("ebnf_grammar", 'root ::= "a"', {"type": "ebnf", "ebnf": 'root ::= "a"'}),
    ],
)
def test_guides_are_passed_on(server, engine, kind, guide, expected):
    server.generate(text_input="ab", guided_decoding_guide_type=kind, guided_decoding_guide=guide)
    assert engine.last_body()["response_format"] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a"]},
        {"cache_salt": "a"},
        {"beam_width": 2},
        {"top_logprobs": 2, "logprobs": True},
        {"exclude_input_in_output": False, "logprobs": True},
        {"return_context_logits": True},
        {"lora_task_id": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_the_protocol_lacks_is_refused_by_name(server, fields):
    assert next(iter(fields)) in server.refusal(text_input=TEXT, **fields)


@pytest.mark.parametrize(("seed", "words"), [(BROKEN, "executor failed"), (DROPPED, "broke"), (SILENT, "ended before")])
def test_a_stream_that_breaks_ends_in_an_error(server, seed, words):
    body = {"text_input": TEXT, "temperature": 1, "seed": seed}
    *events, last = server.events(**body)
    assert words in last["error"] and not any("finish_reason" in event for event in events)
    assert complete(server, temperature=1, seed=seed).status_code == 500
    assert server.generate(text_input=TEXT)["finish_reason"] == "stop"


def test_the_engines_load_is_published_and_a_client_that_leaves_aborts(server, engine):
    def load():
        states = [server.metric("tritok_engine_requests", state=state) for state in ("running", "waiting")]
        return [*states, server.metric("tritok_engine_kv_cache_use")]

    aborts = len(engine.calls("abort"))
    # Without max_tokens, it reserves the whole cache.
    first = slow_stream(server)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(server.generate, text_input=TEXT)
        wait_for(lambda: load() == [1, 1, 1])
        first.close()
        assert second.result()["finish_reason"] == "stop"
    wait_for(lambda: load() == [0, 0, 0] and len(engine.calls("abort")) > aborts)


def test_an_engine_that_is_down_is_a_503_until_it_is_back(server, engine, model):
    running = server.events(text_input=TEXT, temperature=1, seed=SLOW)
    assert "error" not in next(running)
    engine.stop()
    assert "error" in list(running)[-1]
    assert "cannot be reached" in server.post(text_input=TEXT).json()["error"]
    wait_for(lambda: health(server) == 503)
    for stream in (False, True):
        answer = complete(server, stream=stream)
        assert answer.status_code == 503 and engine.url not in answer.text
    assert tritok("health", "--url", server.url).returncode == 1

    engine.start(model)
    wait_for(lambda: health(server) == 200)
    assert server.generate(text_input="xyz")["text_output"] == "yz" and server.process.poll() is None
    # This time it has no backend for guides.
    assert "guided_decoding_backend" in server.refusal(text_input="ab", guided_decoding_guide_type="json")


def test_the_router_takes_a_prompt_of_one_token_and_a_reply_that_ends_at_once(server, engine, model):
    restart(server, engine, model, "--router")
    for ask in (server.generate, server.stream):
        assert (ask(text_input="a")["text_output"], ask(text_input="a")["finish_reason"]) == ("", "stop")
        assert ask(text_input="xyz")["text_output"] == "yz"


def test_what_an_older_release_would_ignore_is_refused(server, engine, model):
    restart(server, engine, model, release="1.2.1")
    for fields in ({"seed": 1}, {"presence_penalty": 1}, {"repetition_penalty": 2}, {"return_log_probs": True}):
        assert f"1.2.1 cannot honour {next(iter(fields))}" in server.refusal(text_input=TEXT, temperature=1, **fields)
    # The checkpoint's own penalty is left out.
    assert server.generate(text_input="xyz", temperature=1)["text_output"] == "yz"
    assert engine.last_body()["repetition_penalty"] == 1 and "has no repetition_penalty" in server.log


@pytest.fixture(scope="module")
def other_model(tmp_path_factory, model):
    """Its tokenizer drops spaces."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "")
    return make_folder(tmp_path_factory.mktemp("other"), {"tokenizer.json": tokenizer.to_str()}, model)


def test_an_engine_that_comes_back_with_another_model_is_not_used(server, engine, other_model):
    engine.stop()
    wait_for(lambda: health(server) == 503)
    engine.start(other_model)
    wait_for(lambda: "does not fit the checkpoint" in server.log)
    assert complete(server).status_code == health(server) == 503


@pytest.fixture
def spare(tmp_path):
    double = ServeDouble(tmp_path)
    yield double
    double.stop()


@pytest.mark.parametrize(
    ("is_other", "options", "release", "words"),
    [
        (True, [], "1.3.0", "its tokenizer makes"),
        (True, ["--no-tokenizer"], "1.3.0", "the names differ"),
        (False, ["--vocab-size=200"], "1.3.0", "no id 255"),
        (False, [], "1.0.0", "1.1 or later"),
    ],
)
def test_an_engine_that_does_not_fit_is_refused_at_start(spare, model, other_model, is_other, options, release, words):
    spare.start(other_model if is_other else model, *options, release=release)
    with pytest.raises(TritokError, match=words):
        start_backend(Settings(model=str(model), backend="remote", engine_url=spare.url))


def test_an_adapter_that_would_end_the_engine_is_refused_at_start(tmp_path, spare, model):
    qwen = make_folder(tmp_path / "qwen", edited(model, "config.json", model_type="qwen3"), model)
    spare.start(qwen, release="1.2.1")
    lora = (f"a={write_adapter(tmp_path / 'adapter', 'self_attn.q_proj')}",)
    with pytest.raises(TritokError, match="not known to apply adapters to qwen3"):
        start_backend(Settings(model=str(qwen), backend="remote", engine_url=spare.url, lora=lora))


def test_requests_fail_when_the_engine_falls_silent(spare, model, monkeypatch):
    """As when its machine loses power, no connection is closed."""
    spare.start(model)
    backend, outcomes = start_backend(Settings(model=str(model), backend="remote", engine_url=spare.url)), []
    tensors = {"input_ids": [[1, 2, 3]], "input_lengths": [[3]], "request_output_len": [[2]]}
    [job] = read_jobs({name: np.array(value) for name, value in tensors.items()}, backend)
    sink = SimpleNamespace(send=lambda *_: None, fail=outcomes.append, cancelled=lambda: bool(outcomes))
    with contextlib.closing(backend):
        spare.pause()
        backend.submit(job, sink)
        monkeypatch.setattr("tritok.engines.remote.client._QUESTION_SECONDS", 0.2)
        monkeypatch.setattr("tritok.engines.remote.backend._MOST_DOWN_SECONDS", 0.2)
        assert isinstance(wait_for(lambda: outcomes)[0], NotReadyError)
        wait_for(lambda: not backend.load().open)


def test_serve_waits_for_an_engine_that_is_still_loading(spare, model):
    server = Served(model, f"--engine-url={spare.url}", "--no-streaming", openai=True)

    def start_engine_late():
        wait_for(lambda: getattr(server, "process", None) and "status 503 until" in server.log, 300)
        try:
            wait_for(lambda: gateway_answers(server), 300)
            return health(server), "Ready" in server.log
        finally:
            spare.start(model)

    with ThreadPoolExecutor() as pool:
        meanwhile = pool.submit(start_engine_late)
        with server:
            assert meanwhile.result() == (503, False)
            assert server.generate(text_input="xyz")["text_output"] == "yz" and health(server) == 200


def gateway_answers(server):
    try:
        return health(server)
    except requests.ConnectionError:
        return False


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend": "remote"}, "needs --engine-url"),
        ({"engine_url": "ftp://127.0.0.1"}, "such as http://"),
        ({"engine_url": "127.0.0.1:port"}, "such as http://"),
        ({"engine_url": "http://me:secret@127.0.0.1"}, "user name"),
        ({"engine_url": "127.0.0.1:1", "backend": "echo"}, "is for --backend remote"),
        ({"engine_url": "127.0.0.1:1", "llm_args": "a: 1"}, "is for --backend llmapi"),
        ({"engine_url": "127.0.0.1:1", "engine": "somewhere"}, "loads no engine"),
    ],
)
def test_bad_settings(byte_model, settings, words):
    with pytest.raises(TritokError, match=words):
        resolve(Settings(model=str(byte_model), **settings), serving=False)
