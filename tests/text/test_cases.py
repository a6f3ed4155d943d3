"""Recorded requests and ids for real checkpoints, through the command line."""

import io
import json
from functools import cache

import pytest

from tests.support.data import checkpoint, make_folder, shared
from tritok import Processor
from tritok.cli import main

CHECKPOINTS = [
    *("chatglm3-6b", "glm-4-9b-chat", "llama-2-chat", "llama-3-instruct", "mistral-7b-instruct-v0.2", "qwen-7b"),
    *("qwen-7b-chat", "qwen-7b-chat-finetuned", "qwen2-audio", "qwen2-vl", "qwen2.5-instruct", "qwen3"),
]


def test_no_recorded_checkpoint_is_left_out():
    cases = [json.loads(line) for line in shared("cases/encode.jsonl").read_text().splitlines()]
    names = {case["checkpoint"] for case in cases} | set(json.loads(shared("cases/special_ids.json").read_text()))
    assert names == set(CHECKPOINTS)


@pytest.mark.parametrize("renamed", [False, True], ids=["as-named", "renamed"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_recorded_cases(name, renamed, tmp_path, capsys, monkeypatch):
    folder = str(make_folder(tmp_path / "llama-glm4-out", base=checkpoint(name)) if renamed else checkpoint(name))
    load_once = cache(Processor)
    for command in ("inspect", "encode"):
        monkeypatch.setattr(f"tritok.cli.commands.{command}.Processor", load_once)

    assert main(["inspect", folder, "--json"]) == 0
    resolved = json.loads(capsys.readouterr().out)
    expected = json.loads(shared("cases/special_ids.json").read_text())[name]
    assert set(expected.pop("stop_ids")) <= set(resolved["stop_ids"])
    assert {key: resolved[key] for key in expected} == expected

    for case in map(json.loads, shared("cases/encode.jsonl").read_text().splitlines()):
        if case["checkpoint"] == name:
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(case["request"]).encode())))
            status = main(["encode", folder, "--request", "-", "--json"])
            out, err = capsys.readouterr()
            if "input_ids" in case:
                assert json.loads(out)["input_ids"] == [case["input_ids"]], case["name"]
            else:
                assert status == 1
                assert case["error_mentions"] in err, case["name"]
