"""On the `transformers` backend, requests that share a batch get the replies that they get alone."""

import threading

import numpy as np
import pytest
import torch
import transformers

from tritok.engines.hf.backend import TransformersBackend
from tritok.engines.hf.batching import Batcher
from tritok.engines.job import Job
from tritok.settings import Settings

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SAMPLED = {"runtime_top_p": 1.0, "temperature": 1.0}
# Prompt length, reply length and options. They end at different steps, and one is too long to share a batch.
REQUESTS = [
    (3, 20, {}),
    (40, 5, {"seed": 1, **SAMPLED}),
    (9, 30, {"seed": 2, "frequency_penalty": 0.5, **SAMPLED}),
    (400, 8, {}),
    (17, 12, {"repetition_penalty": 1.5}),
]


class Reply:
    def __init__(self):
        self.done, self.error = threading.Event(), None

    def send(self, chunk, last):
        self.ids, self.log_probs = chunk.beams[0], chunk.extras["output_log_probs"]
        self.done.set()

    def fail(self, error):
        self.error = error
        self.done.set()

    def cancelled(self):
        return False


def start(folder, config):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return TransformersBackend(Settings(str(folder)))


def run(backend, requests):
    replies = [Reply() for _ in requests]
    # No request starts before all have been submitted.
    with backend.round_robin.take("test", 0):
        for (length, limit, options), reply in zip(requests, replies, strict=True):
            ids = np.random.default_rng(length).integers(0, 64, length, dtype=np.int32)
            options = options | {"return_log_probs": True}
            backend.submit(Job(ids, limit, -1, -1, False, True, [], [], 1, 1, options), reply)
    assert all(reply.done.wait(60) for reply in replies)
    return replies


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, **SIZES),
        transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, initializer_range=0.5),
    ],
    ids=["rotary", "learnt"],
)
def test_neighbours_change_no_reply(tmp_path, monkeypatch, config):
    backend, sizes, step = start(tmp_path, config), [], Batcher._step
    monkeypatch.setattr(Batcher, "_step", lambda self, rows: sizes.append(len(rows)) or step(self, rows))
    together = run(backend, REQUESTS)
    assert max(sizes) > 1
    backend.batcher = None
    for request, reply in zip(REQUESTS, together, strict=True):
        [alone] = run(backend, [request])
        assert reply.ids == alone.ids and len(reply.ids) == request[1]
        assert np.allclose(reply.log_probs, alone.log_probs, atol=1e-3)
    backend.close()


def test_a_model_with_a_sliding_window_takes_turns(tmp_path):
    backend = start(
        tmp_path, transformers.MistralConfig(vocab_size=64, sliding_window=8, num_key_value_heads=2, **SIZES)
    )
    assert backend.batcher is None
    assert [len(reply.ids) for reply in run(backend, REQUESTS[:2])] == [20, 5]
    backend.close()
