"""The `model.py` of a tritok model whose real response senders misbehave as `faults.json`, beside it, says."""

import importlib
import json
import time
from pathlib import Path

HERE = Path(__file__).parent
ADAPTER = {"tensorrt_llm": "engine", "ensemble_unary": "ensemble"}.get(HERE.parent.name, HERE.parent.name)


class Wrapper:
    def __init__(self, real, faults):
        self._real, self._faults = real, faults

    def __getattr__(self, name):
        return getattr(self._real, name)


class Sender(Wrapper):
    def send(self, response=None, flags=0):
        if self._faults.pop("fail_last_send" if flags else "fail_first_send", False):
            raise MemoryError
        self._real.send(response, flags=flags)

    def is_cancelled(self):
        if self._faults.get("fail_polls"):
            raise MemoryError
        answer = self._real.is_cancelled()
        time.sleep(self._faults.get("poll_seconds", 0))
        return answer


class Request(Wrapper):
    def get_response_sender(self):
        return Sender(self._real.get_response_sender(), self._faults)


class TritonPythonModel(importlib.import_module(f"tritok.triton.models.{ADAPTER}").TritonPythonModel):
    def execute(self, requests):
        return super().execute([Request(one, json.loads((HERE / "faults.json").read_text())) for one in requests])
