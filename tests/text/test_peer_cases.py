"""Replies from the parser tests of vLLM, SGLang, llama.cpp, Dynamo and TensorRT-LLM."""

import json

from tests.support.data import shared
from tests.support.formats import QUESTION, ids_of_text, public_processor, read

PARTS = ("content", "reasoning", "calls")


def misreads(case):
    processor = public_processor(case["template"])
    fields = {key: case[key] for key in ("tools", "chat_template_kwargs") if case[key]}
    prompt = processor.prepare(messages=QUESTION, **fields)
    answer, reasoning, calls = read(processor, prompt, ids_of_text(processor, case["output"] + case["end"]), 3)
    found = (answer.strip(), reasoning.strip(), [list(call) for call in calls])
    return any(case[part] not in (None, value) for part, value in zip(PARTS, found, strict=True))


def test_each_reply_is_read_as_other_servers_read_it():
    lines = shared("peers/cases.jsonl").read_text(encoding="utf-8").rstrip().split("\n")
    replies = {}
    for case in map(json.loads, lines):
        key = json.dumps([case[key] for key in ("template", "output", "tools", "chat_template_kwargs")])
        replies.setdefault(key, []).append(case)
    assert len(replies) > 500
    # One reply is listed twice, with readings that contradict each other.
    assert [cases[0]["test"] for cases in replies.values() if all(map(misreads, cases))] == []
