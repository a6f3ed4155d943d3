"""Runs a real Valkey or Redis on loopback."""

import contextlib
import shutil
import socket
import subprocess
import tempfile

from tests.support.data import unavailable
from tests.support.server import wait_for

PASSWORD = "low-tide-at-noon"


@contextlib.contextmanager
def valkey(port):
    """Yields its URL. It writes nothing to disk."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        unavailable("needs valkey-server or redis-server")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]

    def listening():
        assert process.poll() is None
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        try:
            wait_for(listening)
            yield f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        finally:
            process.kill()
            process.wait()
