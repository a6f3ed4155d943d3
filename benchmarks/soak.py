"""Many clients for a long time, good and bad mixed: every good reply must be exact, and memory flat."""

import argparse
import asyncio
import io
import json
import random
import statistics
import string
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from benchmarks.conversations import ARGUMENTS, CONTROL_STRING, REPLAYED, AgentConversation
from benchmarks.costly import CHAT, COMPLETIONS, GENERATE, costly_requests
from benchmarks.isolation import megabytes, port_for
from benchmarks.protocols import PROTOCOLS, Responses
from tests.support.server import Served

HANG_SECONDS = 60
# The longest agent conversations need this.
WINDOW = 65_536
# The word caches and the store fill first. The caches empty again, so thirds of the run are compared, not two moments.
ALLOWED_GROWTH_MB = 60
ODD = ["你好", "龘", "🦩", "👩‍💻", "Привет", "é", "\n", "\t", "  ", ",", "1234"]
HANZI = [chr(point) for point in range(0x4E00, 0x9FA5, 9)]
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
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

    def __init__(self, session, server, seed, result, call_tokens):
        """`call_tokens` is the length of an agent's prompt up to the end of its first call."""
        self.call_tokens = call_tokens
        self.session, self.server, self.rng, self.result = session, server, random.Random(seed), result

    def text(self, words):
        rng = self.rng
        fresh = lambda: " " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))  # noqa: E731
        return "x" + "".join(rng.choice(ODD) if rng.random() < 0.15 else fresh() for _ in range(words))

    def chinese(self, phrases):
        rng = self.rng
        return "".join("".join(rng.choices(HANZI, k=rng.randint(2, 12))) + rng.choice("，。") for _ in range(phrases))

    def post(self, path, **content):
        return self.session.post(f"http://127.0.0.1:{port_for(self.server, path)}{path}", **content)

    async def ask(self, path, body, leave_after=None):
        """The status, and the events."""
        if path == GENERATE and body.get("stream"):
            path += "_stream"
        async with self.post(path, json=body) as response:
            if response.status != 200 or not body.get("stream"):
                return response.status, [await response.json()]
            events = []
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.append(json.loads(line.removeprefix(b"data: ")))
                if leave_after and len(events) >= leave_after:
                    response.close()
                    break
            return 200, events

    async def complete(self, text, stream, max_tokens=4000, stop=("\x07never",), leave_after=None):
        """On either route. The reply, and its finish reason."""
        body = {"stream": stream, "max_tokens": max_tokens}
        if self.rng.random() < 0.5:
            status, events = await self.ask(GENERATE, body | {"text_input": text, "stop_words": stop}, leave_after)
            parts = [(event.get("text_output", ""), event.get("finish_reason")) for event in events]
        else:
            status, events = await self.ask(COMPLETIONS, body | {"prompt": text, "stop": stop}, leave_after)
            parts = [(one["text"], one["finish_reason"]) for event in events for one in event.get("choices", ())]
        assert status == 200 and "error" not in events[-1], (status, events[-1])
        return "".join(piece for piece, _ in parts), parts[-1][1]

    async def good(self, text, expected, reason="stop", **fields):
        reply = await self.complete(text, self.rng.random() < 0.5, **fields)
        assert reply == (expected, reason), (reply, expected[:80])

    async def short(self):
        text = self.text(self.rng.randint(1, 30))
        await self.good(text, text)

    async def in_chinese(self):
        text = self.chinese(self.rng.randint(1, 6))
        await self.good(text, text)

    async def call(self):
        """`echo` starts with the system message, so that holds the call, as Qwen writes one."""
        arguments = {"text": self.chinese(2) + self.text(5)}
        call = json.dumps({"name": "note", "arguments": arguments}, ensure_ascii=False)
        system = {"role": "system", "content": f"<tool_call>\n{call}\n</tool_call>\x07"}
        body = {"messages": [system, {"role": "user", "content": "Hi"}], "tools": TOOLS, "stop": "\x07"}
        status, events = await self.ask(CHAT, body | {"stream": self.rng.random() < 0.5})
        choices = [choice for event in events for choice in event.get("choices", ())]
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        written = "".join(call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ()))
        assert (status, choices[-1]["finish_reason"], json.loads(written)) == (200, "tool_calls", arguments), events

    async def agent(self):
        """A conversation of a few turns, on any API. Each gets the call back, and counts more tokens than the last."""
        rng = self.rng
        protocol, stream = rng.choice(PROTOCOLS), rng.random() < 0.7
        conversation = AgentConversation(rng.random(), rng.randint(1, 12), has_strict_tool=rng.random() < 0.3)
        # One in ten is long enough for a worker.
        for _ in range(rng.choice([0, 0, 0, 2, 2, 5, 5, 10, 20, 150])):
            conversation.add_turn(250, CONTROL_STRING * (rng.random() < 0.05))
        earlier = 0
        for _ in range(3):
            conversation.add_turn(250)
            body = protocol.body(conversation, self.call_tokens) | {"stream": stream}
            status, events = await self.ask(protocol.path, body)
            assert status == 200, events
            arguments, tokens = protocol.read(events, stream)
            assert json.loads(arguments) == ARGUMENTS and tokens > earlier, (protocol.path, arguments, tokens)
            earlier = tokens

    async def stored_response(self):
        """`echo` starts with the system message, which only the first request has."""
        secret = self.text(8).strip()
        # So long that the store is full within the first third of the run.
        question = "When is high tide? " * 6000
        first = [{"role": "system", "content": secret + "\x07"}, {"role": "user", "content": question}]
        status, (reply,) = await self.ask(Responses.path, {"input": first, "stop": "\x07"})
        assert status == 200, reply
        body = {"input": "And then?", "previous_response_id": reply["id"], "stop": "\x07", "store": False}
        status, (reply,) = await self.ask(Responses.path, body)
        assert status == 200 and reply["output"][-1]["content"][0]["text"] == f"system\n{secret}", reply

    async def costly(self):
        request = self.rng.choice(costly_requests())
        async with self.post(request.path, data=io.BytesIO(request.body)) as response:
            assert response.status in (200, 400, 413), (request.name, await response.text())
        await asyncio.sleep(1)

    async def long(self):
        text = self.rng.choice([self.text, self.chinese])(self.rng.choice([200, 1000]))
        await self.good(" a" * 5 + " " + text, " a" * 5, "length", max_tokens=5)

    async def stop_string(self):
        text = self.text(60)
        start = self.rng.randrange(1, len(text) - 6)
        stop = text[start : start + self.rng.randint(1, 6)]
        await self.good(text, text[: text.index(stop)], stop=[stop, "\x07never"])

    async def disconnect(self):
        text = self.text(300)
        reply, _ = await self.complete(text, stream=True, leave_after=self.rng.randint(1, 3))
        assert text.startswith(reply), reply

    async def bad(self):
        body = self.rng.choice(BAD) if self.rng.random() < 0.99 else {"text_input": "a " * 1_500_000}
        status, (reply,) = await self.ask(GENERATE, body)
        assert status == 400 and "\n" not in reply["error"] and "internal" not in reply["error"], reply

    async def run(self, deadline, is_costly):
        kinds = {self.short: 20, self.in_chinese: 15, self.long: 15, self.stop_string: 15, self.call: 10}
        kinds |= {self.disconnect: 10, self.bad: 15, self.agent: 8, self.stored_response: 5}
        if is_costly:
            kinds = {self.costly: 1}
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
    """One of the clients sends only costly requests."""
    result = Result()
    deadline = time.monotonic() + seconds
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        url = f"http://127.0.0.1:{server.openai_port}/tokenize"
        async with session.post(url, json={"prompt": REPLAYED}) as response:
            call_tokens = (await response.json())["count"]
        everyone = [Client(session, server, n, result, call_tokens) for n in range(clients)]
        running = asyncio.gather(*(client.run(deadline, client is everyone[0]) for client in everyone))
        while not running.done() and server.process.poll() is None:
            result.megabytes.append(await asyncio.to_thread(megabytes, server))
            await asyncio.wait([running], timeout=1)
        await running
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="Qwen/Qwen2.5-0.5B-Instruct", help="it must write calls as Qwen does"
    )
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()

    with Served(options.model, "--backend", "echo", "--max-sequence-tokens", WINDOW, openai=True) as server:
        result = asyncio.run(soak(server, options.seconds, options.clients))
    levels = result.levels()
    print(f"{result.counts.total()} requests ({dict(result.counts)}), {len(result.failures)} wrong or hung.")
    print("Mean memory in each third of the run: " + ", ".join(f"{level:.0f} MB" for level in levels), end="")
    print(f". Peak: {max(result.megabytes):.0f} MB.", *result.failures[:10], sep="\n")
    return int(bool(result.failures) or levels[2] - levels[1] > ALLOWED_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
