"""The CPU time of one turn of a long agent conversation, on tritok and on Dynamo, with their engines counted."""

import contextlib
import json
from collections import Counter

import requests

from benchmarks.contenders import dynamo_on, tritok_on
from benchmarks.conversations import ARGUMENTS, CONTROL_STRING, REPLAYED, AgentConversation
from benchmarks.protocols import Chat
from benchmarks.streams import median_cost

# The tools, the turns so far, and the mean tokens of a result.
_SIZES = {"30,000": (20, 29, 830), "120,000": (40, 199, 560)}
_PLAIN, _CONTROL, _STRICT = "", ", with a control string", ", with a strict tool"
# For each pace of the engines, in seconds a step, the cases that are measured.
_PACES = {0.005: (_PLAIN, _CONTROL, _STRICT), 0.02: (_PLAIN,)}
_WARM_TURNS, _TURNS_A_ROUND = 3, 5


def compare(checkpoint, tokenizer, dynamo_python, scratch, rounds):
    """Yields each row's title, and the milliseconds by process of tritok and of Dynamo."""
    reply_tokens = len(tokenizer.encode(REPLAYED))
    for step_seconds, cases in _PACES.items():
        folder = scratch / f"agents-{step_seconds}"
        folder.mkdir()
        with contextlib.ExitStack() as stack:
            ours, _ = stack.enter_context(tritok_on(checkpoint, folder / "models", False, step_seconds))
            theirs = stack.enter_context(dynamo_on(checkpoint, dynamo_python, folder, step_seconds))
            for size in _SIZES:
                for case in cases:
                    tokens, *costs = measure([ours, theirs], _turns(size, case, rounds), reply_tokens)
                    assert abs(tokens / int(size.replace(",", "")) - 1) < 0.15, f"{size} has {tokens} tokens."
                    yield f"A turn of {size} tokens{case}, {1000 * step_seconds:g} ms a step", *costs


def _turns(size, case, rounds):
    """Yields the bodies of a conversation's last turns."""
    tool_count, turn_count, result_tokens = _SIZES[size]
    conversation = AgentConversation(size + case, tool_count, has_strict_tool=case == _STRICT)
    for turn in range(turn_count):
        conversation.add_turn(result_tokens, f'\nEND = "{CONTROL_STRING}"' if case == _CONTROL and not turn else "")
        if turn >= turn_count - _WARM_TURNS - _TURNS_A_ROUND * rounds:
            yield {"messages": conversation.messages, "tools": conversation.tools}


def measure(contenders, bodies, reply_tokens):
    """They take turns. Returns the last prompt's length, and then each one's median milliseconds by process."""
    costs = [[] for _ in contenders]
    for body in bodies:
        for contender, own in zip(contenders, costs, strict=True):
            with contender.counting_cpu() as spent:
                tokens = _ask(contender, body, reply_tokens)
            own.append(Counter({name: 1000 * seconds for name, seconds in spent.items()}))
    return tokens, *(median_cost(own[_WARM_TURNS:]) for own in costs)


def _ask(contender, body, reply_tokens):
    """Checks the streamed call, and returns the prompt's length."""
    options = {"model": "model", "max_tokens": reply_tokens, "stream": True, "stream_options": {"include_usage": True}}
    source = json.dumps(body | options, ensure_ascii=False).encode()
    url, headers = f"http://127.0.0.1:{contender.port}{contender.path}", {"content-type": "application/json"}
    response = requests.post(url, source, headers=headers, timeout=120)
    assert response.ok, response.text
    lines = response.content.splitlines()
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    arguments, tokens = Chat.read(events, is_stream=True)
    assert json.loads(arguments) == ARGUMENTS, events
    return tokens
