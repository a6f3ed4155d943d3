"""Compares tritok with Dynamo and with a baseline that works as NVIDIA's stock models do, and times costly requests."""

import argparse
import http.client
import json
import os
import platform
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tritonclient.grpc

from benchmarks import batching, dynamo, isolation
from benchmarks.rig import BASELINE, NEEDED, OURS, TEN, FreshText, write_rig
from tests.support.server import Served, triton_inputs


@dataclass
class Cost:
    """Milliseconds: CPU for one unit of work, and a request's latency."""

    cpu: float
    p50: float
    p99: float
    # The CPU time by process.
    parts: dict


class Bench:
    def __init__(self, server, text, scale, rounds):
        self.server, self.text, self.scale, self.rounds = server, text, scale, rounds
        self._processes = server.processes()
        self._names = [p.cmdline()[1].split("/")[-3] if "stub" in p.exe() else "Triton" for p in self._processes]
        self._grpc = tritonclient.grpc.InferenceServerClient(server.grpc_url)
        self._local = threading.local()

    def cpu_seconds(self):
        """Of Triton and every model's process, from each one's CPU clock."""
        return np.array([time.clock_gettime(~process.pid << 3 | 2) for process in self._processes])

    def compare(self, contenders, requests, clients=1, units=1):
        """Each contender makes a call from nothing. They alternate, and each one's median round counts."""
        runs = {name: [] for name in contenders}
        latencies = {name: [] for name in contenders}
        count = max(clients, round(requests * self.scale))
        with ThreadPoolExecutor(clients) as pool:
            for round_ in range(-1, self.rounds):
                for name, make in contenders.items():
                    calls = [make() for _ in range(count if round_ >= 0 else max(clients, count // 4))]
                    before = self.cpu_seconds()
                    seconds = list(pool.map(_timed, calls))
                    if round_ >= 0:
                        runs[name].append((self.cpu_seconds() - before) / count / units)
                        latencies[name] += seconds
        costs = {}
        for name in contenders:
            median = 1000 * sorted(runs[name], key=sum)[self.rounds // 2]
            parts = {process: cpu for process, cpu in zip(self._names, median, strict=True) if cpu > median.sum() / 50}
            costs[name] = Cost(median.sum(), *(1000 * np.percentile(latencies[name], [50, 99])), parts)
        return costs

    def infer(self, model, outputs, expected_tokens, **tensors):
        inputs = triton_inputs(tritonclient.grpc, tensors)
        wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs]

        def call():
            length = self._grpc.infer(model, inputs, outputs=wanted).as_numpy("INPUT_ID").shape[1]
            assert abs(length - expected_tokens) <= 2 + expected_tokens / 10, (model, length)

        return call

    def stream(self, model, text, tokens_out, **fields):
        body = json.dumps({"text_input": text, "max_tokens": tokens_out, "stream": True, **fields}).encode()

        def call():
            if not hasattr(self._local, "connection"):
                self._local.connection = http.client.HTTPConnection("127.0.0.1", self.server.http_port, timeout=300)
            self._local.connection.request("POST", f"/v2/models/{model}/generate_stream", body)
            events = self._local.connection.getresponse().read().replace(b"data: ", b"").split(b"\n\n")[:-1]
            reply = "".join(event["text_output"] for event in json.loads(b"[" + b",".join(events) + b"]"))
            assert len(reply) >= tokens_out and text.startswith(reply), (model, reply[:80])

        return call

    def preprocessing(self, tokens, requests, outputs=NEEDED, clients=1):
        def contender(model):
            return lambda: self.infer(
                model, outputs, tokens, QUERY=[[self.text(tokens)]], REQUEST_OUTPUT_LEN=[[tokens]]
            )

        models = {"ours": "preprocessing", "baseline": "baseline_preprocessing", "floor": "floor"}
        return self.compare({name: contender(model) for name, model in models.items()}, requests, clients)

    def ensemble(self, tokens_in, tokens_out, requests, clients=1):
        def contender(model):
            return lambda: self.stream(model, self.text(tokens_in), tokens_out)

        contenders = {"ours": contender("ensemble"), "baseline": contender("baseline_ensemble")}
        return self.compare(contenders, requests, clients, tokens_out)

    def chat(self, messages, tokens_each=45):
        """A chat against plain text of the same length in tokens."""
        length = messages * (tokens_each + 5) + 24

        def as_chat():
            roles = ["user", "assistant"] * messages
            turns = [{"role": role, "content": self.text(tokens_each)} for role in roles[: messages + 1]][-messages:]
            return self.infer("preprocessing", NEEDED, length, MESSAGES=[[json.dumps(turns)]])

        plain = lambda: self.infer("preprocessing", NEEDED, length, QUERY=[[self.text(length)]])  # noqa: E731
        return self.compare({"chat": as_chat, "plain": plain}, 150)

    def growth(self):
        """The CPU time of a token at two sizes, in and out."""
        stops = [f"{word}#" for word in self.text(16).split()]
        sizes = {
            "8,000 in": (8000, lambda: self.stream("ensemble", self.text(8000), 1), 48),
            "128,000 in": (128_000, lambda: self.stream("ensemble", self.text(128_000), 1), 3),
            "1,000 out": (1000, lambda: self.stream("ensemble", self.text(1000), 1000, stop_words=stops), 8),
            "16,000 out": (16_000, lambda: self.stream("ensemble", self.text(16_000), 16_000, stop_words=stops), 1),
        }
        return {name: self.compare({name: make}, n, units=size)[name] for name, (size, make, n) in sizes.items()}

    def memory(self, models):
        """Megabytes resident in these models' processes, with shared pages divided among their users."""
        return sum(self.server.stub(model).memory_full_info().pss for model in models) / 1e6


ROWS = {
    "`preprocessing`, 50 tokens": lambda bench: bench.preprocessing(50, 500),
    "`preprocessing`, 1,000 tokens": lambda bench: bench.preprocessing(1000, 150),
    "`preprocessing`, 8,000 tokens": lambda bench: bench.preprocessing(8000, 40),
    "`ensemble`, 8,000 tokens in, one out": lambda bench: bench.ensemble(8000, 1, 40),
    "`ensemble`, 50 tokens in, one out": lambda bench: bench.ensemble(50, 1, 250),
    "`ensemble`, 32 streams, per token": lambda bench: bench.ensemble(200, 200, 32, clients=32),
    "`preprocessing`, 50 tokens, 16 clients": lambda bench: bench.preprocessing(50, 500, clients=16),
    "`preprocessing`, 50 tokens, all ten outputs": lambda bench: bench.preprocessing(50, 500, TEN.values()),
    "`ensemble`, one stream, per token": lambda bench: bench.ensemble(200, 200, 10),
}


def report(bench, only):
    print("| Work | Ratio | CPU, ours | CPU, baseline | CPU, floor | p50 / p99, ours | p50 / p99, baseline |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    results = {}
    for name, measure in ROWS.items():
        if only in name:
            costs = results[name] = measure(bench)
            ours, baseline = costs["ours"], costs["baseline"]
            cells = [name, f"**{baseline.cpu / ours.cpu:.2f}**"]
            cells += [f"{costs[who].cpu:.2f}" if who in costs else "" for who in ("ours", "baseline", "floor")]
            cells += [f"{cost.p50:.1f} / {cost.p99:.1f}" for cost in (ours, baseline)]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()
    if only in "memory":
        ours, baseline = bench.memory(OURS), bench.memory(BASELINE)
        print(f"Memory of the models' processes: ours {ours:.0f} MB, baseline {baseline:.0f} MB.")
    for messages in (41, 81) if only in "chat" else ():
        costs = bench.chat(messages)
        print(f"A chat of {messages} messages costs {costs['chat'].cpu / costs['plain'].cpu:.2f} times plain text.")
    if only in "growth":
        print(
            "CPU a token: " + ", ".join(f"{1000 * cost.cpu:.2f} µs at {name}" for name, cost in bench.growth().items())
        )
    return {name: (costs["ours"].cpu, costs["baseline"].cpu) for name, costs in results.items()}


def plot(comparisons, path):
    """`comparisons` has, for each peer, our CPU time and the peer's on each row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2 * len(comparisons)), layout="constrained")
    panels = figure.subplots(len(comparisons), squeeze=False)[:, 0]
    for axes, (title, rows) in zip(panels, comparisons.items(), strict=True):
        peer = title.partition(",")[0]
        ours, theirs = zip(*rows.values(), strict=True)
        for label, costs, colour, shift in (
            (peer, theirs, "#9aa0a6", -0.2),
            ("tritok", ours, "#1a73e8", 0.2),
        ):
            bars = axes.barh(np.arange(len(rows)) + shift, costs, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
        axes.set_yticks(range(len(rows)), [name.replace("`", "") for name in rows])
        axes.set(xlabel="Server CPU time (ms); less is better")
        axes.margins(x=0.08)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    figure.savefig(path, dpi=110)


def _timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-0.5B-Instruct", help="only its tokenizer is used")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the requests in a round")
    parser.add_argument("--made-up", type=float, default=0.1, help="the share of words that no cache has seen")
    parser.add_argument(
        "--only",
        default="",
        help="rows with this text; or agents, chats, dynamo (both), memory, chat, growth, isolation, batching",
    )
    parser.add_argument("--plot", type=Path, help="where to write a picture")
    options = parser.parse_args()

    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}.", flush=True)
    comparisons = {}
    for part in dynamo.PARTS:
        if options.only in ("", "dynamo", part):
            print(f"\n{part.capitalize()}, against Dynamo. The ratio is tritok's over Dynamo's.\n", flush=True)
            comparisons[f"Dynamo, {part}"] = dynamo.report(options.model, min(options.rounds, 3), part)
    if options.only not in ("dynamo", *dynamo.PARTS, "isolation", "batching"):
        print("\nAgainst the baseline, in ms. The ratio is the baseline's CPU time over ours.\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_rig(Path(folder), options.model)
            with Served("--model-repository", folder) as server:
                bench = Bench(server, FreshText(options.model, options.made_up), options.scale, options.rounds)
                comparisons["baseline"] = report(bench, options.only)
    if options.only in ("", "isolation"):
        print("\nCostly requests.\n", flush=True)
        isolation.report(options.model)
        isolation.report_many_sequences()
    if options.only in ("", "batching"):
        batching.report()
    if options.plot:
        plot({peer: rows for peer, rows in comparisons.items() if rows}, options.plot)


if __name__ == "__main__":
    main()
