"""The gateway beside Triton, and away from it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.data import make_byte_model, make_folder, user
from tests.support.gateway import Gateway, gateway_for, gateway_without
from tests.support.server import Served, tritok, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
THROUGH = "goes through Triton's models"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_byte_model(tmp_path_factory.mktemp("transports") / "model")


@pytest.fixture(scope="module")
def server(model):
    with Served(model, "--backend", "echo", "--echo-step-ms", 5, "--max-requests", 2, openai=True) as served:
        yield served


def text_of(gateway, prompt, **options):
    return gateway.post(COMPLETIONS, prompt=prompt, **options).json()["choices"][0]["text"]


def test_it_calls_only_the_engine_and_still_counts_on_tritons_port(server):
    gateway = Gateway(server.openai_port)
    names = ("ensemble", "preprocessing", "tensorrt_llm")
    before = [server.metric("nv_inference_count", model=name) for name in names]
    assert text_of(gateway, "low tide") == "low tide"
    assert gateway.post(COMPLETIONS, prompt="a", n=99).status_code == 400
    assert wait_for(lambda: server.metric("tritok_refusals_total", model="ensemble", cause="limit") == 1)
    counted = ("input_tokens_total", "output_tokens_total", "finished_total", "time_to_first_token_seconds_count")
    assert wait_for(lambda: [server.metric(f"tritok_{name}") for name in counted] == [8, 8, 1, 1])
    after = [server.metric("nv_inference_count", model=name) for name in names]
    assert [now - then for now, then in zip(after, before, strict=True)] == [0, 0, 1]


def test_max_requests_covers_ensemble_and_every_gateway_together(server):
    first, endless = Gateway(server.openai_port), "a" * 20_000
    with gateway_for(server.grpc_url) as second:
        events = server.events(text_input=endless)
        next(events)
        with second.complete(endless, stream=True):
            assert "calls the engine directly" in second.log()
            assert first.post(COMPLETIONS, prompt="a").json()["error"]["code"] == "overloaded"
            assert "2 prompts are in flight" in server.refusal(text_input="a")
            # A gateway that is killed gives its places back.
            second.process.kill()
            assert wait_for(lambda: first.post(COMPLETIONS, prompt="a").status_code == 200)
        events.close()
    assert wait_for(lambda: first.post(COMPLETIONS, prompt=["a", "b"]).status_code == 200)


def test_without_the_checkpoint_it_goes_through_ensemble_and_says_so_once(server, model):
    with gateway_without(model, server) as gateway:
        cancelled = server.metric("tritok_finished_total", reason="cancelled")
        assert text_of(gateway, "low tide") == text_of(gateway, list(b"low tide")) == "low tide"
        choices = gateway.post(COMPLETIONS, prompt="ab", n=2).json()["choices"]
        assert [(choice["index"], choice["text"]) for choice in choices] == [(0, "ab"), (1, "ab")]
        error = gateway.post(COMPLETIONS, prompt="a" * 40_000, stream=True).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
        with gateway.complete("a" * 20_000, stream=True) as stream:
            next(stream)
        assert wait_for(lambda: server.metric("tritok_finished_total", reason="cancelled") > cancelled)
        assert gateway.log().count(THROUGH) == 1


def test_a_checkpoint_that_changed_since_triton_loaded_it_is_not_used(server, model):
    config = model / "tokenizer_config.json"
    text = config.read_text()
    config.write_text(json.dumps(json.loads(text) | {"chat_template": "another"}))
    try:
        with gateway_for(server.grpc_url) as gateway:
            assert gateway.chat([user("Hi")]).choices[0].message.content == "user\nHi"
            assert "is not the one that they loaded" in gateway.log()
            # The workers would load the new template.
            long = gateway.post(CHAT, messages=[user("a" * 200_000)], truncate=True)
            assert long.status_code == 500 and "have changed" in long.text
    finally:
        config.write_text(text)


SHOUTING = """
import triton_python_backend_utils as pb_utils
from tritok.triton.models.{adapter} import TritonPythonModel as Base

class Shouting:
    def __init__(self, request): self._request = request
    def __getattr__(self, name): return getattr(self._request, name)
    def inputs(self):
        upper = lambda array: array if array.dtype != object else array.astype(bytes).astype(object) + b"!"
        return [pb_utils.Tensor(t.name(), upper(t.as_numpy())) for t in self._request.inputs()]

class TritonPythonModel(Base):
    def execute(self, requests): return super().execute([Shouting(request) for request in requests])
"""


@pytest.mark.parametrize("edited", ["preprocessing", "ensemble"])
def test_it_never_passes_an_edited_model_by(tmp_path, model, edited):
    assert tritok("init", model, "-o", tmp_path, "--backend", "echo").returncode == 0
    make_folder(tmp_path / edited / "1", {"model.py": SHOUTING.format(adapter=edited)})
    with Served("--model-repository", tmp_path, openai=True) as served:
        assert text_of(Gateway(served.openai_port), "Hi") == served.generate(text_input="Hi")["text_output"] == "Hi!"
        assert f"has edits in {edited}" in served.log


def test_it_follows_a_triton_that_comes_back_with_another_model(model, mistral):
    first = Served(model, "--backend", "echo")
    second = Served(mistral, "--backend", "echo")
    second.command[-3:] = first.command[-3:]
    with gateway_for(first.grpc_url) as gateway:
        for served, folder, tokens in ((first, model, 3), (second, mistral, 2)):
            with served:
                reply = gateway.post(COMPLETIONS, prompt="the").json()
                assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("the", tokens)
                assert reply["model"] == folder.name
            assert gateway.post(COMPLETIONS, prompt="Hi").status_code == 503


def test_when_the_engine_dies_its_streams_end_with_an_error(model):
    with Served(model, "--backend", "echo", "--echo-step-ms", 50, openai=True) as served:
        gateway = Gateway(served.openai_port)
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(gateway.events, COMPLETIONS, prompt="a" * 2000)
            wait_for(lambda: served.metric("tritok_time_to_first_token_seconds_count"))
            served.stub("tensorrt_llm").kill()
            assert "tensorrt_llm died" in stream.result()[-1]["error"]["message"]
