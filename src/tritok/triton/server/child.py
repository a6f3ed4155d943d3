"""`python child.py STACK_BYTES COMMAND...` prepares its own process, and then becomes the command.

The launcher has threads, so it cannot safely run Python between fork and exec. Standard library only.
"""

import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_OPEN_FILES = 1 << 16


def _raise_limit(limit: int, wanted: int) -> None:
    hard = resource.getrlimit(limit)[1]
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    resource.setrlimit(limit, (wanted, hard))


def _become(stack_bytes: int, command: list[str]) -> None:
    # The child ends with its parent, even when that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _raise_limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    if stack_bytes:
        _raise_limit(resource.RLIMIT_STACK, stack_bytes)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"error: Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
