"""Requests that are cheap to send and costly to serve."""

import json
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/v2/models/ensemble/generate"
MB = 1_000_000


@dataclass(frozen=True)
class Costly:
    name: str
    path: str
    body: bytes


def _chat(text, **fields):
    return CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


def _many_prompts(stop):
    return COMPLETIONS, {"prompt": ["Hello"] * 128, "max_tokens": 4, "stop": stop}


def _near_misses():
    """`echo` replies with the prompt, so each stop string matches up to its number, again and again."""
    stop = [f"{' tide' * (count % 200 + 1)} {count}" for count in range(512)]
    return COMPLETIONS, {"prompt": " tide" * 8000, "max_tokens": 8000, "stop": stop}


def _guide(kind, guide):
    return GENERATE, {"text_input": "Hi", "guided_decoding_guide_type": kind, "guided_decoding_guide": guide}


@cache
def costly_requests():
    prose = ("".join(topics.values()).encode("ascii", "ignore").decode() * 9)[: 19 * MB // 10]
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(5000)}}
    tool = {"type": "function", "function": {"name": "moon", "parameters": {"type": "object", "properties": {}}}}
    requests = {
        "128 prompts, and a stop string of 2 MB": _many_prompts("a" * 2 * MB),
        "128 prompts, and a stop string of 20 MB": _many_prompts("a" * 20 * MB),
        "128 prompts, and 512 stop strings of 1 KB": _many_prompts([prose[n * 1000 :][:1000] for n in range(512)]),
        "512 stop strings that nearly match, 8,000 tokens out": _near_misses(),
        "120,000 combining marks": _chat("a" + "\u0316\u0301" * 60_000),
        "2 MB of prose and a control string": _chat(prose + "<think><|im_end|>"),
        "2 MB of digits and a control string": _chat("1234567890" * (MB // 5) + "<think><|im_end|>"),
        "250 KB of control strings": _chat("<think><|im_end|>" * 15_000),
        "2 MB of one letter": _chat("a" * 2 * MB),
        "2 MB of one letter, on /generate": (GENERATE, {"text_input": "a" * 2 * MB, "max_tokens": 4}),
        "A new tool beside json_object": _chat("Hi", tools=[tool], response_format={"type": "json_object"}),
        "A regex of 1,400 wide classes": _guide("regex", "[ -\uffff]" * 1400),
        "A schema of 5,000 properties": _guide("json_schema", json.dumps(schema)),
    }
    listed = [Costly(name, path, json.dumps(body).encode()) for name, (path, body) in requests.items()]
    empty_lists = b'{"messages": [' + b"[]," * (47 * MB // 3) + b"[]]}"
    return [*listed, Costly("47 MB of empty lists", CHAT, empty_lists)]
