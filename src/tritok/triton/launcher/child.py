"""`python child.py STACK_BYTES COMMAND...` prepares its own process, and then becomes Triton or the gateway.

The launcher has threads, so it cannot safely run Python between fork and exec. Standard library only.
"""

import ctypes
import os
import resource
import signal
import struct
import sys

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
# The number of the system call `fchmod` on each kind of machine.
_FCHMOD = {"x86_64": 91, "aarch64": 52}
_OPEN_FILES = 1 << 16


def _raise_limit(limit: int, wanted: int) -> None:
    hard = resource.getrlimit(limit)[1]
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    resource.setrlimit(limit, (wanted, hard))


def raise_open_file_limit() -> None:
    _raise_limit(resource.RLIMIT_NOFILE, max(_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _keep_files_private() -> None:
    """Lets only this account read the files that the command creates. See `quirks.SHARES_ITS_MEMORY`.

    The umask is not enough, since Triton follows each `shm_open` with `fchmod(file, 0o644)`. A seccomp filter makes
    that one call do nothing. Where the kernel takes no filter, each model sets the mode when it loads.
    """
    os.umask(0o077)
    if os.uname().machine not in _FCHMOD:
        return
    load, skip_unless, answer = 0x20, 0x15, 0x06
    call_number, second_argument = 0, 24
    succeed_without_running, run = 0x00050000, 0x7FFF0000
    # Each instruction is its code, how far to jump if a comparison holds and if it does not, and its operand.
    instructions = [
        (load, 0, 0, call_number),
        (skip_unless, 0, 3, _FCHMOD[os.uname().machine]),
        (load, 0, 0, second_argument),
        (skip_unless, 0, 1, 0o644),
        (answer, 0, 0, succeed_without_running),
        (answer, 0, 0, run),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _become(stack_bytes: int, command: list[str]) -> None:
    # The child ends with its parent, even when that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _keep_files_private()
    raise_open_file_limit()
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
