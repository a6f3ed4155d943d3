"""`tritok chat` on a terminal, and mistakes on the command line."""

import os
import pty
import select
import subprocess

import pytest

from tests.support.server import TRITOK, tritok, wait_for
from tritok.cli import main


@pytest.mark.parametrize("paste", ["\x1b[200~one\rtwo\rthree\x1b[201~\r", "one\rtwo\rthree\r"], ids=["marked", "bare"])
def test_a_paste_is_one_turn(echo, paste):
    ours, theirs = pty.openpty()
    command = [*TRITOK, "chat", "--url", echo.grpc_url]
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    shown = bytearray()

    def shows(text, times=1):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return shown.count(text.encode()) >= times

    try:
        wait_for(lambda: shows("> "))
        before = echo.metric("nv_inference_count", model="ensemble")
        os.write(ours, paste.encode())
        wait_for(lambda: shows("helpful assistant") and shown.rstrip().endswith(b">"))
        os.write(ours, b"/help\r")
        wait_for(lambda: shows("forgets the conversation"))
        os.write(ours, b"/exit\r")
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    assert echo.metric("nv_inference_count", model="ensemble") == before + 1


def test_escape_sequences_are_shown_as_text_and_a_cut_reply_is_marked(echo):
    options = ("--url", echo.grpc_url, "--system", "\x1b[2J\x9b and so on and on and on", "--max-tokens", 12)
    done = tritok("chat", *options, input="Hi\n")
    assert "\\x1b[2J\\x9b" in done.stdout and "\x1b" not in done.stdout
    assert "raise --max-tokens" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve --opnai-port 1", "did you mean --openai-port?"),
        ("serve --max_input_tokens=1", "did you mean --max-input-tokens?"),
        ("serve M --max-model-len 4096", "vLLM's. Here, use --max-sequence-tokens."),
        ("serve --tensor-parallel-size 2", "tensor_parallel_size"),
        ("serve --port 8000", "--openai-port"),
        ("health --generat", "did you mean --generate?"),
        ("health --colour", "See tritok health --help"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert words in capsys.readouterr().err


def test_a_first_run_prints_nothing_that_looks_like_a_fault(smollm_server):
    start = smollm_server.log.partition("Ready:")[0].lower()
    assert not any(word in start for word in ("warn", "error", "fail", "traceback", "deprecat")), start
