"""Compares tritok with NVIDIA Dynamo's Rust front end: the same tokenizer, client, text and pace of the engine."""

import contextlib
import fcntl
import json
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import agents, streams
from benchmarks.contenders import ENGINE, dynamo_on, tritok_on
from benchmarks.conversations import library_source
from benchmarks.paced.pace import STEP_SECONDS
from benchmarks.streams import median_cost
from tritok import Processor

_ENVIRONMENT = Path(__file__).parent.parent / ".venv-dynamo"
# Without their own requirements, which include torch.
_PACKAGES = ("ai-dynamo==1.6.1", "ai-dynamo-runtime==1.6.1")
_IMPORTED = ("aiohttp", "msgspec", "packaging", "prometheus-client", "pydantic<=2.13.5", "pyyaml", "pyzmq", "uvloop")
_IMPORTED += ("zstandard",)
_STREAM_COUNTS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_WINDOW = 1 << 18
_HEADER = "| Work | Ratio | tritok | Dynamo | tritok's CPU by process, ms |\n|---|--:|--:|--:|---|"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def report(model, rounds, part):
    """Prints the table of one of `PARTS`. Returns, for each row about CPU, our milliseconds and Dynamo's."""
    _install()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _copy_tokenizer(model, scratch / "checkpoint")
        # In a network namespace of its own, no default of Dynamo's can reach another machine.
        command = ["unshare", "--net", "--map-root-user", sys.executable, "-m", __name__, name, str(rounds), part]
        subprocess.run(command, check=True)
        return json.loads((scratch / "costs.json").read_text())


def _install():
    if not (_ENVIRONMENT / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        for arguments in (_IMPORTED, ("--no-deps", *_PACKAGES)):
            subprocess.run([_ENVIRONMENT / "bin/pip", "install", "--quiet", *arguments], check=True)
        (_ENVIRONMENT / ".installed").touch()


def _copy_tokenizer(model, folder):
    """Dynamo needs a `tokenizer.json`, which not every checkpoint has. An agent needs a long window."""
    from transformers import AutoTokenizer

    source = Processor.from_pretrained(model).preprocessor.checkpoint.folder.path
    folder.mkdir()
    for path in [*source.glob("*.json"), *source.glob("*.jinja")]:
        (folder / path.name).write_bytes(path.read_bytes())
    for name, key in (("config.json", "max_position_embeddings"), ("tokenizer_config.json", "model_max_length")):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {key: _WINDOW}))
    if not (folder / "tokenizer.json").exists():
        AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(folder / "tokenizer.json"))


class Chats:
    """Cut from Python's manual and its library's source, each passage once."""

    def __init__(self, checkpoint):
        text = "".join([*topics.values(), library_source()])
        self._tokenizer = Processor.from_pretrained(checkpoint).preprocessor.tokenizer
        self._ids = self._tokenizer.encode(text.encode("ascii", "ignore").decode()).tolist()

    def make(self, tokens, count):
        roles = ["user"] if tokens < 500 else ["user", "assistant", "user"]
        system = {"role": "system", "content": "You are a helpful assistant."}
        each = (tokens - 20) // len(roles)
        return [[system, *({"role": role, "content": self._cut(each)} for role in roles)] for _ in range(count)]

    def _cut(self, tokens):
        passage, self._ids[-tokens:] = self._ids[-tokens:], []
        assert passage, "The text has run out. Ask for fewer rounds."
        return self._tokenizer.decode(passage)


class Comparison:
    def __init__(self, chats, rounds):
        self._chats, self._rounds = chats, rounds
        self.costs = {}

    def cpu(self, title, ours, theirs, tokens_in, tokens_out, count, clients=1):
        """They take turns on the same chats, and each one's median round counts."""
        rounds = []
        for _ in range(self._rounds):
            chats = self._chats.make(tokens_in, count)
            rounds.append([streams.run(contender, chats, tokens_out, clients) for contender in (ours, theirs)])
            if not ours.more_fields:
                assert rounds[-1][0].texts == rounds[-1][1].texts, "The replies differ."
        our_ms, their_ms = (median_cost([outcome.cpu_ms for outcome in own]) for own in zip(*rounds, strict=True))
        self.costs[title] = _print_cpu(title, our_ms, their_ms)

    def most_tokens_a_second(self, contender):
        reached = 0
        for count in _STREAM_COUNTS:
            if not (self._keeps_up(contender, count) or self._keeps_up(contender, count)):
                break
            reached = count
        return reached / STEP_SECONDS

    def _keeps_up(self, contender, count, steps=100):
        outcome = streams.run(contender, self._chats.make(50, count), steps, count)
        return outcome.median_seconds < 1.1 * steps * STEP_SECONDS and outcome.long_gap_seconds < 2 * STEP_SECONDS


def _print_cpu(title, our_ms, their_ms):
    """Returns the two totals."""
    large = [f"{name} {ms:.1f}" for name, ms in our_ms.most_common() if ms > our_ms.total() / 20]
    _print_row(title, our_ms.total(), their_ms.total(), "{:.1f} ms", ", ".join(large))
    return our_ms.total(), their_ms.total()


def _print_row(title, ours, theirs, form, parts=""):
    print(f"| {title} | **{ours / theirs:.2f}** | {form.format(ours)} | {form.format(theirs)} | {parts} |", flush=True)


def _compare_agents(scratch, rounds):
    checkpoint = scratch / "checkpoint"
    tokenizer = Processor.from_pretrained(checkpoint).preprocessor.tokenizer
    rows = agents.compare(checkpoint, tokenizer, _ENVIRONMENT / "bin/python", scratch, rounds)
    return {title: _print_cpu(title, *costs) for title, *costs in rows}


def _compare_chats(scratch, rounds):
    checkpoint = scratch / "checkpoint"
    chats = Chats(checkpoint)
    comparison = Comparison(chats, rounds)
    with contextlib.ExitStack() as stack:
        own, _ = stack.enter_context(tritok_on(checkpoint, scratch / "own", stand_in=False))
        whole_dynamo = stack.enter_context(dynamo_on(checkpoint, _ENVIRONMENT / "bin/python", scratch))
        dynamo = whole_dynamo.without(ENGINE)
        _print_row("CPU to start", own.cpu_seconds().total(), whole_dynamo.cpu_seconds().total(), "{:.1f} s")
        for contender in (own, dynamo):
            streams.run(contender, chats.make(1000, 20), 2)
        comparison.cpu("Chat on tritok's own engine, engines counted", own, whole_dynamo, 1000, 200, 32, 32)
        most = [comparison.most_tokens_a_second(contender) for contender in (own, dynamo)]
        _print_row("Most tokens a second, tritok's own engine", *most, "{:,.0f}")

        routes = stack.enter_context(tritok_on(checkpoint, scratch / "stand-in", stand_in=True))
        gateway, direct = (contender.without(ENGINE) for contender in routes)
        streams.run(gateway, chats.make(1000, 20), 2)
        comparison.cpu("Chat on NVIDIA's contract", gateway, dynamo, 1000, 200, 32, 32)
        for tokens, count in ((50, 200), (1000, 40), (8000, 12)):
            comparison.cpu(f"{tokens:,} tokens in, one out", gateway, dynamo, tokens, 1, count)
        _print_row(
            "Most tokens a second, NVIDIA's contract", comparison.most_tokens_a_second(gateway), most[1], "{:,.0f}"
        )
        _print_row("Memory", gateway.megabytes(), dynamo.megabytes(), "{:.0f} MB")
        streams.run(direct, chats.make(1000, 20), 2)
        comparison.cpu("Chat on NVIDIA's contract, on `/generate_stream`", direct, dynamo, 1000, 200, 32, 32)
        _print_row("Memory, once both routes have served", gateway.megabytes(), dynamo.megabytes(), "{:.0f} MB")
    return comparison.costs


PARTS = {"agents": _compare_agents, "chats": _compare_chats}


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    print(_HEADER, flush=True)
    costs = PARTS[sys.argv[3]](Path(sys.argv[1]), int(sys.argv[2]))
    Path(sys.argv[1], "costs.json").write_text(json.dumps(costs))
