"""Tokens for a second of CPU on the default backend, with one client and with eight."""

from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from tests.support.server import Served

_TOKENS_OUT = 64


def _tokens_a_cpu_second(server, prompts, clients):
    def generate(prompt):
        return server.generate(text_input=prompt, max_tokens=_TOKENS_OUT, ignore_eos=True)["text_output"]

    engine = server.stub("tensorrt_llm")
    before = sum(engine.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        texts = list(pool.map(generate, prompts))
    return len(prompts) * _TOKENS_OUT / (sum(engine.cpu_times()[:2]) - before), texts


def report():
    prompts = [" ".join(text.split()[:25]) for text in list(topics.values())[:8]]
    with Served() as server:
        alone, expected = _tokens_a_cpu_second(server, prompts, clients=1)
        together, texts = _tokens_a_cpu_second(server, prompts, clients=8)
    same = sum(text == own for text, own in zip(texts, expected, strict=True))
    print(f"Tokens a CPU second: {alone:.1f} alone, {together:.1f} with eight clients, ratio {together / alone:.2f}.")
    print(f"{same} of {len(prompts)} replies are the same either way.")
