"""A coding agent's conversation: it reads Python's own library, one file a turn."""

import json
import random
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

# Code and prose have about this many characters to a token.
_TOKEN_CHARS = 3.7
ARGUMENTS = {"path": "tides/tables.py", "reason": "It has the heights for each port.", "lines": 40}
# As Qwen writes one. An engine that replays the prompt sends it, since the system message starts with it.
CALL = f"<tool_call>\n{json.dumps({'name': 'read_0', 'arguments': ARGUMENTS})}\n</tool_call>"
# The start of the prompt, up to the end of that call.
REPLAYED = f"<|im_start|>system\n{CALL}"
CONTROL_STRING = "<|im_end|>"


@cache
def _manual():
    return " ".join("".join(topics.values()).split())


@cache
def library_source():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="ignore") for path in paths)


class AgentConversation:
    """In the form of chat completions. It starts with a task, and `add_turn` adds a call and its result."""

    def __init__(self, seed, tool_count, has_strict_tool=False):
        self._rng = random.Random(seed)
        self.tools = [self._tool(f"read_{n}") for n in range(tool_count)]
        if has_strict_tool:
            self.tools[0]["function"]["strict"] = True
        self.messages = [
            {"role": "system", "content": f"{CALL}\n{self._passage(_manual(), 1500)}"},
            {"role": "user", "content": self._passage(_manual(), 100)},
        ]

    def add_turn(self, result_tokens, ending=""):
        rng, call_id = self._rng, f"call_{len(self.messages)}_{self._rng.getrandbits(32):08x}"
        arguments = {"path": f"lib/{rng.getrandbits(20):x}.py", "reason": self._passage(_manual(), 8), "lines": 40}
        function = {"name": rng.choice(self.tools)["function"]["name"], "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        # Agents mark their results with signs from outside ASCII.
        result = f"→ {self._passage(library_source(), rng.randint(1, 2 * result_tokens))}{ending}"
        self.messages = [
            *self.messages,
            {"role": "assistant", "content": self._passage(_manual(), rng.choice([0, 20, 20])), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]

    def _tool(self, name):
        kinds = {"path": "string", "reason": "string", "lines": "integer"}
        properties = {key: {"type": kind, "description": self._passage(_manual(), 24)} for key, kind in kinds.items()}
        schema = {"type": "object", "properties": properties, "required": [*kinds], "additionalProperties": False}
        function = {"name": name, "description": self._passage(_manual(), 120), "parameters": schema}
        return {"type": "function", "function": function}

    def _passage(self, source, tokens):
        length = int(tokens * _TOKEN_CHARS)
        start = self._rng.randrange(len(source) - length)
        # A text that ends as a control string begins would cost one more render, which is another case.
        return source[start : start + length].strip("< \n")
