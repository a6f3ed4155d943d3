"""One limit for the processes that share a folder."""

import shutil
import subprocess
import sys

import pytest

from tritok import RequestError
from tritok.serving.sharing import Admission

HOLDER = """
import pathlib, sys
from tritok.serving.sharing import Admission
with Admission(9, pathlib.Path(sys.argv[1])).holding(2):
    print(flush=True)
    sys.stdin.read()
"""


def test_another_process_counts_until_it_is_killed(tmp_path):
    ours = Admission(3, tmp_path)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with ours.holding(1), pytest.raises(RequestError, match="3 prompts are in flight, and the limit is 3"):
            ours.holding(1).__enter__()
        holder.kill()
    with ours.holding(3):
        assert ours.own == 3


def test_the_limit_still_holds_in_a_process_whose_folder_was_cleaned_away(tmp_path):
    ours = Admission(1, tmp_path)
    shutil.rmtree(tmp_path)
    with ours.holding(1), pytest.raises(RequestError, match="busy"):
        ours.holding(1).__enter__()
    ours.close()
