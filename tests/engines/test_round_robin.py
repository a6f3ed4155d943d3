"""Whose step comes next on the `transformers` backend."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from tests.support.server import wait_for
from tritok.engines.hf.round_robin import RoundRobin


def steps_of(jobs, steps):
    """Lines up one call for each of `jobs`, and lists each step: its job and the number that it drew."""
    round_robin = RoundRobin(SimpleNamespace(modules=list, device=torch.device("cpu")))
    taken = []

    def generate(job):
        with round_robin.take(job, seed=7):
            for _ in range(steps):
                taken.append((job, torch.rand(1).item()))
                round_robin.give_way()

    with ThreadPoolExecutor(len(jobs)) as pool, round_robin.take("first in line", seed=0):
        calls = []
        for job in jobs:
            calls.append(pool.submit(generate, job))
            wait_for(lambda: round_robin.calls == len(calls) + 1)
    for call in calls:
        call.result()
    return taken


def test_a_job_of_many_sequences_holds_up_another_for_one_step():
    order = [job for job, _ in steps_of(["many"] * 4 + ["one"], steps=2)]
    assert order[:2] == ["many", "one"]
    assert (order.count("many"), order.count("one")) == (8, 2)


def test_a_call_draws_what_it_would_draw_alone():
    alone = [number for _, number in steps_of(["a"], steps=5)]
    assert [number for job, number in steps_of(["b", "b", "a"], steps=5) if job == "a"] == alone
