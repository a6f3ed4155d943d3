"""One line for each request. It never holds a prompt, a reply, or the words of an error, which may quote them."""

import atexit
import contextlib
import json
import os
import queue
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone

VARIABLE = "TRITOK_ACCESS_LOG"
FORMS = ("text", "json", "off")
# In Triton's own log, this starts each such line.
MARK = "tritok-access: "
# The status of a request whose client left, as nginx has it.
CLIENT_LEFT = 499
_MOST_WAITING_LINES = 10_000


@dataclass
class AccessRecord:
    id: str
    route: str
    model: str = ""
    status: int = CLIENT_LEFT
    # The finish reason, or why there is none.
    cause: str = "cancelled"
    input_tokens: int = 0
    output_tokens: int = 0
    arrived: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    ended: float = 0.0
    # The name of the client's API key.
    key_name: str = ""
    # The rest is only for the gateway's metrics.
    method: str = ""
    base_model: str = ""
    is_stream: bool = False
    cached_tokens: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    seconds_per_token: float | None = None

    def note_token(self) -> None:
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()

    def line(self, form: str) -> str:
        first_token_ms = None
        if self.first_token_at is not None:
            first_token_ms = round(1000 * (self.first_token_at - self.arrived), 1)
        time_of_day = time.time() - (time.monotonic() - self.ended)
        values = {
            "time": datetime.fromtimestamp(time_of_day, timezone.utc).isoformat(timespec="milliseconds"),
            "id": self.id,
            "route": self.route,
            "model": self.model,
            "key_name": self.key_name,
            "status": self.status,
            "cause": self.cause,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "first_token_ms": first_token_ms,
            "total_ms": round(1000 * (self.ended - self.arrived), 1),
        }
        if form == "json":
            return json.dumps(values)
        return " ".join(f"{key}={value}" for key, value in values.items() if value not in (None, ""))


class AccessLog:
    """Writes to standard error from a thread. If nobody reads that, lines are dropped, and no request waits."""

    def __init__(self, form: str, prefix: str = "") -> None:
        self._form, self._prefix = form, prefix
        self._lines: queue.SimpleQueue[AccessRecord | str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="access-log", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, entry: AccessRecord) -> None:
        if self._form != "off":
            entry.ended = time.monotonic()
            self.add_line(entry)

    def add_line(self, line: AccessRecord | str) -> None:
        if self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            if isinstance(line, AccessRecord):
                line = line.line(self._form)
            # One write a line, so that the lines of several processes do not mix.
            with contextlib.suppress(OSError):
                os.write(2, f"{self._prefix}{line}\n".encode(errors="replace"))
