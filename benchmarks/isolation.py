"""How long an ordinary request waits beside a costly one, and how much the server grows."""

import contextlib
import http.client
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.costly import CHAT, GENERATE, costly_requests
from tests.support.server import Served
from tests.support.tensorrt_llm import WithDouble

_MESSAGES = [{"role": "user", "content": "When is high tide?"}]
_TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
_ORDINARY = (
    (CHAT, {"messages": _MESSAGES, "max_tokens": 4}),
    (CHAT, {"messages": _MESSAGES, "max_tokens": 4, "tools": _TOOLS, "tool_choice": "auto"}),
    (GENERATE, {"text_input": "When is high tide?", "max_tokens": 4}),
)


def port_for(server, path):
    if path.startswith("/v1"):
        return server.openai_port
    return server.http_port


def megabytes(server):
    """Of all its processes, with shared pages divided among their users."""
    total = 0
    for process in server.processes():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def _post(server, path, body):
    """The status, and the seconds that it took."""
    started = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port_for(server, path), timeout=120)) as connection:
        connection.request("POST", path, body, {"content-type": "application/json"})
        response = connection.getresponse()
        response.read()
    return response.status, time.monotonic() - started


def _longest_ordinary_wait(server):
    longest = 0.0
    for path, body in _ORDINARY:
        status, seconds = _post(server, path, json.dumps(body))
        assert status == 200, (path, body, status)
        longest = max(longest, seconds)
    return longest


def _peak_megabytes(server, until):
    peak = megabytes(server)
    while not until.done():
        time.sleep(0.05)
        peak = max(peak, megabytes(server))
    return peak


def _waits(server):
    """For each costly request: its status and seconds, the longest wait beside it, and the server's growth."""
    with server, ThreadPoolExecutor(2) as pool:
        _longest_ordinary_wait(server)
        # The double imports xgrammar for its first guide, which `LLM` does at its start. tritok loads nothing for this.
        server.post(text_input="Hi", guided_decoding_guide_type="json", max_tokens=1)
        for request in costly_requests():
            before = megabytes(server)
            answer = pool.submit(_post, server, request.path, request.body)
            peak = pool.submit(_peak_megabytes, server, answer)
            longest = _longest_ordinary_wait(server)
            while not answer.done():
                time.sleep(0.02)
                longest = max(longest, _longest_ordinary_wait(server))
            status, seconds = answer.result()
            yield f"{status} | {seconds:.2f} | {1000 * longest:.0f} | {max(peak.result() - before, 0):.0f}"


def report(model):
    on_echo = list(_waits(Served(model, "--backend", "echo", openai=True)))
    with tempfile.TemporaryDirectory() as folder:
        on_double = list(_waits(WithDouble(Path(folder), model, "max_num_tokens: 16384", openai=True)))
    columns = "Status | Takes, s | Longest wait, ms | Growth, MB"
    print(f"| Request | `echo`: {columns} | `llmapi`: {columns} |\n|---|{'--:|' * 8}")
    for request, *cells in zip(costly_requests(), on_echo, on_double, strict=True):
        print(f"| {request.name} | {' | '.join(cells)} |", flush=True)


def report_many_sequences():
    """On the default deployment, whose model takes a while for each step."""
    one_token = json.dumps({"messages": _MESSAGES, "max_tokens": 1})
    many = json.dumps({"messages": _MESSAGES, "max_tokens": 8, "min_tokens": 8, "n": 32, "temperature": 1})

    def timed_chat():
        # Without a pause, a chat would always come just as a step begins.
        time.sleep(random.uniform(0, 0.3))
        status, seconds = _post(server, CHAT, one_token)
        assert status == 200, status
        return 1000 * seconds

    with Served(openai=True) as server, ThreadPoolExecutor(1) as pool:
        timed_chat()
        alone = [timed_chat() for _ in range(10)]
        before = megabytes(server)
        answer = pool.submit(_post, server, CHAT, many)
        beside, peak = [], before
        while not answer.done():
            beside.append(timed_chat())
            peak = max(peak, megabytes(server))
        status, seconds = answer.result()
    print(f"\nn of 32 on transformers: status {status} after {seconds:.0f} s, growth {peak - before:.0f} MB.")
    for name, times in (("alone", alone), ("beside it", beside)):
        print(f"A chat of one token {name}: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms.")
