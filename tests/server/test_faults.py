"""Whatever fails inside a real Triton, a request ends in a reply or an error, and the next one is served."""

import json
import queue
import shutil
import subprocess
import time

import numpy as np
import pytest
import requests
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.data import ROOT, unavailable
from tests.support.server import TRITOK, Served, tritok, triton_inputs

WORDS = " ".join(["tide"] * 60)
# Too long for `ensemble` to prepare by itself, and for the main thread of `preprocessing`.
LONG = " ".join(["tide"] * 8000)


class Faulty(Served):
    MODELS = ("preprocessing", "tensorrt_llm", "ensemble", "ensemble_unary")

    def __init__(self, repository, model):
        assert tritok("init", model, "-o", repository, "--backend", "echo", "--echo-step-ms", 10).returncode == 0
        self._repository = repository
        for name in self.MODELS:
            shutil.copy(ROOT / "tests/support/faulty_model.py", repository / name / "1/model.py")
        self.fault("")
        super().__init__("--model-repository", repository)

    def fault(self, model, **faults):
        """Sets one model's faults, and cures the others."""
        for name in self.MODELS:
            (self._repository / name / "1/faults.json").write_text(json.dumps(faults if name == model else {}))

    def answer(self, model="ensemble", **body):
        """The body of the reply, or of the error. A request that hangs fails the test."""
        return requests.post(f"{self.url}/v2/models/{model}/generate", json=body, timeout=20).json()


@pytest.fixture(scope="module")
def server(tmp_path_factory, mistral):
    with Faulty(tmp_path_factory.mktemp("faulty"), mistral) as served:
        # Each asks who is at its gRPC port before its first request.
        for front in ("ensemble", "ensemble_unary"):
            assert served.answer(front, text_input="tide")["text_output"] == "tide"
        yield served


def test_a_stop_that_arrives_during_a_poll_is_not_lost(server):
    server.fault("tensorrt_llm", poll_seconds=0.4)
    results = queue.SimpleQueue()
    prompt = {"input_ids": [[5] * 30], "input_lengths": [[30]], "request_output_len": [[30]]}
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("output_ids")))
        for switch in ("streaming", "stop"):
            inputs = triton_inputs(tritonclient.grpc, prompt | {switch: [[True]]})
            client.async_stream_infer("tensorrt_llm", inputs, request_id="one")
            results.get(timeout=20)
            time.sleep(0.1)
        client.stop_stream()
    assert results.qsize() < 10


@pytest.mark.parametrize("model", Faulty.MODELS)
def test_a_last_response_that_cannot_be_sent_becomes_an_error(server, model):
    front = "ensemble_unary" if model == "ensemble_unary" else "ensemble"
    server.fault(model, fail_last_send=True)
    assert "MemoryError" in server.answer(front, text_input=LONG, max_tokens=2)["error"]
    server.fault("")
    assert server.answer(front, text_input=LONG, max_tokens=2)["text_output"] == "tide"


@pytest.mark.parametrize("model", ["tensorrt_llm", "ensemble"])
def test_a_stream_that_loses_a_response_ends_in_an_error(server, model):
    server.fault(model, fail_first_send=True)
    assert "MemoryError" in list(server.events(text_input=WORDS))[-1]["error"]


@pytest.mark.parametrize("model", ["tensorrt_llm", "ensemble"])
def test_a_poll_that_fails_ends_no_loop(server, model):
    server.fault(model, fail_polls=True)
    assert server.answer(text_input=WORDS)["text_output"] == WORDS
    server.fault("")
    assert server.answer(text_input="tide")["text_output"] == "tide"


def test_with_a_full_dev_shm_a_large_response_is_an_error_that_names_the_fix(mistral):
    small_shm = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"', "sh")
    if not shutil.which("unshare") or subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        unavailable("needs the right to mount a /dev/shm of its own")
    with Served(mistral, "--backend", "echo", command=(*small_shm, *TRITOK, "serve")) as server:
        # Each row's bias is 128 KB. The longer prompts are answered from a thread.
        for text in ("tide", "tide " * 100):
            rows = {"QUERY": [[text]] * 128, "LOGIT_BIAS": [['{"5": 1}']] * 128}
            with pytest.raises(InferenceServerException, match="--shm-size"):
                server.infer("preprocessing", **rows)
        # 32 copies of the prompt, in each of 128 rows.
        wide = {"text_input": [[WORDS * 20]] * 128, "exclude_input_in_output": [[False]] * 128}
        wide |= {"max_tokens": [[1]] * 128, "beam_width": np.full((128, 1), 32, np.int32)}
        with pytest.raises(InferenceServerException, match="--shm-size"):
            server.infer("ensemble_unary", **wide)
        with pytest.raises(InferenceServerException, match="--shm-size"):
            list(server.infer_stream("ensemble", **wide))
        assert server.generate(text_input=LONG, max_tokens=2)["text_output"] == "tide"
        # This one fits, and takes the way of a large response.
        fits = server.infer("preprocessing", QUERY=[["tide"]], LOGIT_BIAS=[['{"5": 1}']])
        assert (fits["EMBEDDING_BIAS"].shape, fits["EMBEDDING_BIAS"][0, 5]) == ((1, 32000), 1)


def test_ensemble_never_answers_from_another_tritons_engine(echo, mistral):
    with Served(mistral, "--backend", "echo", "--grpc-address", echo.grpc_url, "--skip-version-check") as stray:
        assert "The first generation failed" in stray.log
        for model in ("ensemble", "ensemble_unary"):
            error = stray.post(model=model, text_input="tide").json()["error"]
            assert echo.grpc_url in error and "another server" in error and "--enable-kserve-frontends" in error
