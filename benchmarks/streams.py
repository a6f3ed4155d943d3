"""A load of streamed chats. The client shares the server's cores, so it parses nothing until the load is over."""

import asyncio
import http.client
import io
import itertools
import json
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

_LAST_CHUNK = b"\r\n0\r\n\r\n"


@dataclass(frozen=True)
class Outcome:
    # For one request, by process.
    cpu_ms: Counter
    texts: list[str]
    median_seconds: float
    # 95% of the pauses within a reply are shorter.
    long_gap_seconds: float


def median_cost(costs):
    """Of several counts by process, the one with the middle total."""
    return sorted(costs, key=Counter.total)[len(costs) // 2]


def run(contender, chats, tokens, clients=1):
    return asyncio.run(asyncio.wait_for(_run(contender, chats, tokens, clients), 120))


async def _run(contender, chats, tokens, clients):
    requests = []
    for chat in chats:
        body = json.dumps(contender.body(chat, tokens)).encode()
        head = f"POST {contender.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        requests.append(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    connections = [await asyncio.open_connection("127.0.0.1", contender.port) for _ in range(clients)]
    replies = {}

    async def take_turns(client):
        # Clients arrive over half a second, and not all in one step.
        await asyncio.sleep(0.5 * client / clients)
        for number in range(client, len(requests), clients):
            replies[number] = await _ask(*connections[client], requests[number])

    with contender.counting_cpu() as spent:
        await asyncio.gather(*map(take_turns, range(clients)))
    for _, writer in connections:
        writer.close()
    gaps = [later - earlier for times, _ in replies.values() for earlier, later in itertools.pairwise(times[1:])]
    return Outcome(
        cpu_ms=Counter({name: 1000 * seconds / len(chats) for name, seconds in spent.items()}),
        texts=[_text_of(replies[number][1]) for number in range(len(chats))],
        median_seconds=statistics.median(times[-1] - times[0] for times, _ in replies.values()),
        long_gap_seconds=sorted(gaps)[int(0.95 * len(gaps))] if gaps else 0.0,
    )


async def _ask(reader, writer, request):
    """When the request was sent and when each part of the response came, and the response."""
    times, response = [time.monotonic()], bytearray()
    writer.write(request)
    while not response.endswith(_LAST_CHUNK):
        data = await reader.read(1 << 16)
        times.append(time.monotonic())
        response += data
        assert data and response.startswith(b"HTTP/1.1 200"), response[:500]
    return times, response


def _text_of(response):
    parsed = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(response)))
    parsed.begin()
    pieces = []
    for line in parsed.read().splitlines():
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            assert "error" not in event, event
            pieces.append(event.get("text_output", ""))
            pieces += [choice["delta"].get("content") or "" for choice in event.get("choices", ())]
    return "".join(pieces)
