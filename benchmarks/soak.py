"""Many clients for a long time, good and bad mixed: every good reply must be exact, and memory flat."""

import argparse
import asyncio
import json
import random
import statistics
import string
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from tests.support.server import Served

HANG_SECONDS = 60
# The word caches fill and empty, so the level is compared between thirds of the run, not between two moments.
ALLOWED_GROWTH_MB = 60
ODD = ["你好", "龘", "🦩", "👩‍💻", "Привет", "é", "\n", "\t", "  ", ",", "1234"]
BAD = [
    {"text_input": "\udc00"},
    {"text_input": ""},
    {"messages": "[{"},
    {"messages": "[" * 5000},
    {"text_input": "a", "max_token": 1},
    {"text_input": "a", "temperature": -1},
    {"text_input": "a", "end_id": 2**31 - 1},
    {"text_input": "a", "stop_words": ["b"] * 1000},
    {"text_input": "a", "lora_task_id": 1},
]


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)

    def levels(self):
        """Mean memory in each third of the run. The first is the warm-up."""
        third = max(len(self.megabytes) // 3, 1)
        return [statistics.mean(self.megabytes[n * third : (n + 1) * third]) for n in range(3)]


class Client:
    """On the `echo` backend, the right reply is the prompt, up to its first stop string."""

    def __init__(self, session, url, seed, result):
        self.session, self.url, self.rng, self.result = session, url, random.Random(seed), result

    def text(self, words):
        rng = self.rng
        fresh = lambda: " " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))  # noqa: E731
        return "x" + "".join(rng.choice(ODD) if rng.random() < 0.15 else fresh() for _ in range(words))

    async def ask(self, body, leave_after=None):
        """The status, and the events."""
        route = "generate_stream" if body.get("stream") else "generate"
        async with self.session.post(f"{self.url}/v2/models/ensemble/{route}", json=body) as response:
            if response.status != 200 or route == "generate":
                return response.status, [await response.json()]
            events = []
            async for line in response.content:
                if line.strip():
                    events.append(json.loads(line.removeprefix(b"data: ")))
                if leave_after and len(events) >= leave_after:
                    response.close()
                    break
            return 200, events

    async def good(self, text, expected, reason="stop", **fields):
        status, events = await self.ask({"text_input": text, "stream": self.rng.random() < 0.5, **fields})
        reply = "".join(event.get("text_output", "") for event in events)
        assert (status, reply, events[-1].get("finish_reason")) == (200, expected, reason), (
            status,
            events[-1],
            expected[:80],
        )

    async def short(self):
        text = self.text(self.rng.randint(1, 30))
        await self.good(text, text)

    async def long(self):
        text = self.text(self.rng.choice([200, 2000]))
        await self.good(" a" * 5 + " " + text, " a" * 5, "length", max_tokens=5)

    async def stop_string(self):
        text = self.text(60)
        start = self.rng.randrange(1, len(text) - 6)
        stop = text[start : start + self.rng.randint(1, 6)]
        await self.good(text, text[: text.index(stop)], stop_words=[stop, "\x07never"])

    async def disconnect(self):
        text = self.text(300)
        status, events = await self.ask({"text_input": text, "stream": True}, leave_after=self.rng.randint(1, 3))
        assert status == 200 and text.startswith("".join(event["text_output"] for event in events)), events

    async def bad(self):
        body = self.rng.choice(BAD) if self.rng.random() < 0.99 else {"text_input": "a " * 1_500_000}
        status, (reply,) = await self.ask(body)
        assert status == 400 and "\n" not in reply["error"] and "internal" not in reply["error"], reply

    async def run(self, deadline):
        kinds = {self.short: 30, self.long: 20, self.stop_string: 20, self.disconnect: 10, self.bad: 20}
        while time.monotonic() < deadline:
            (kind,) = self.rng.choices(list(kinds), list(kinds.values()))
            self.result.counts[kind.__name__] += 1
            try:
                await asyncio.wait_for(kind(), HANG_SECONDS)
            except Exception as error:
                self.result.failures.append(f"{kind.__name__}: {error!r}"[:400])
                if len(self.result.failures) > 100:
                    return


async def soak(server, seconds, clients=64):
    result, processes = Result(), server.processes()
    deadline = time.monotonic() + seconds
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        running = asyncio.gather(*(Client(session, server.url, n, result).run(deadline) for n in range(clients)))
        while not running.done() and server.process.poll() is None:
            result.megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)
            await asyncio.wait([running], timeout=1)
        await running
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-0.5B-Instruct", help="only its tokenizer is used")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()

    with Served(options.model, "--backend", "echo") as server:
        result = asyncio.run(soak(server, options.seconds, options.clients))
    levels = result.levels()
    print(f"{result.counts.total()} requests ({dict(result.counts)}), {len(result.failures)} wrong or hung.")
    print("Mean memory in each third of the run: " + ", ".join(f"{level:.0f} MB" for level in levels), end="")
    print(f". Peak: {max(result.megabytes):.0f} MB.", *result.failures[:10], sep="\n")
    return int(bool(result.failures) or levels[2] - levels[1] > ALLOWED_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
