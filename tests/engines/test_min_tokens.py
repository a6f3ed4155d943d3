"""On tritok's own backends, `min_tokens` holds back the end id and every stop word."""

import queue

import pytest

from tests.support.data import prepare
from tritok.engines.echo import EchoBackend
from tritok.engines.job import read_jobs
from tritok.serving import tensors
from tritok.settings import Settings


class Sink:
    def __init__(self):
        self.results = queue.SimpleQueue()

    def send(self, chunk, last):
        self.results.put(chunk.beams[0])

    def fail(self, error):
        self.results.put(error)

    def cancelled(self):
        return False


def generate(backend, model, **fields):
    prompt = prepare(model, {"backend": backend.name}, **fields)
    inputs = {name: tensors.engine_input(name, [prompt]) for name in tensors.needed_inputs(prompt)}
    [job], sink = read_jobs(inputs, backend), Sink()
    backend.submit(job, sink)
    return sink.results.get(timeout=120)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 33, 2, 33, 3], [1, 33, 2, 33]),
        ([1, 257, 2, 257, 3], [1, 257, 2]),
        ([1, 2], [1, 2, 1]),
    ],
)
def test_echo(byte_model, ids, expected):
    backend = EchoBackend(258)
    try:
        assert generate(backend, byte_model, prompt_ids=ids, end_id=[33], min_tokens=3) == expected
    finally:
        backend.close()


def test_transformers_chooses_no_stop_id_until_then(byte_model, tmp_path):
    import transformers

    from tritok.engines.hf.backend import TransformersBackend

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=258, **sizes)).save_pretrained(tmp_path)
    backend = TransformersBackend(Settings(str(tmp_path)))
    fields = {"text_input": "Hi", "end_id": [33], "min_tokens": 3, "max_tokens": 9}
    try:
        assert generate(backend, byte_model, logit_bias={"33": 100, "257": 75, "46": 50}, **fields) == [46, 46, 46, 33]
        assert generate(backend, byte_model, logit_bias={"46": 50}, stop_words=["."], **fields)[:4] == [46] * 4
    finally:
        backend.close()
