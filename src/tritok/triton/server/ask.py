"""The questions that `serve` puts to its own Triton, over HTTP."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tritok.triton.server.endpoints import Address

# For the engine's own model.
SHORTEST_REQUEST: dict[str, Any] = {"input_ids": [0], "input_lengths": 1, "request_output_len": 1}
_SERIES = re.compile(r"^(\w+\{.*\}) (\S+)$", re.MULTILINE)


@dataclass(frozen=True)
class Port:
    address: Address

    def get(self, path: str, body: bytes | None = None) -> str | None:
        """None unless the answer is a prompt 200. With a body, it is a POST."""
        try:
            status, text = self._call(path, body, seconds=2)
        except (OSError, http.client.HTTPException):
            return None
        if status != 200:
            return None
        return text

    def generate(self, model: str, body: dict[str, Any], seconds: float) -> str:
        """The error of a request; empty if it got a reply. Raises `TimeoutError`."""
        try:
            status, text = self._call(f"/v2/models/{model}/generate", json.dumps(body).encode(), seconds)
            # A decoupled model can report an error under status 200.
            error = json.loads(text).get("error", "")
        except TimeoutError:
            raise
        except (OSError, http.client.HTTPException, ValueError) as failure:
            return f"Triton gave no answer ({failure})."
        if status != 200 and not error:
            return f"Triton answered with status {status}."
        return str(error)

    def read_metrics(self) -> Metrics | None:
        text = self.get("/metrics")
        if text is None:
            return None
        return Metrics({series: float(value) for series, value in _SERIES.findall(text)})

    def _call(self, path: str, body: bytes | None, seconds: float) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(str(self.address), timeout=seconds)) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@dataclass(frozen=True)
class Metrics:
    # Each series by its name and labels, as Prometheus writes them.
    values: dict[str, float]

    def of_models(self, names: Collection[str]) -> Metrics:
        labels = [f'model="{name}"' for name in names]
        return Metrics({series: n for series, n in self.values.items() if any(label in series for label in labels)})

    def matching(self, family: str, label: str = "") -> list[float]:
        return [value for series, value in self.values.items() if series.startswith(f"{family}{{") and label in series]
