"""A real Triton whose `tensorrt_llm` model says what a test tells it to, and records what it was sent."""

import json
import shutil
from pathlib import Path

from tests.support.server import Served, tritok, wait_for


class Scripted(Served):
    """`with Scripted(tmp_path, MODEL) as server: server.say([1, 2, 3])`. `init` holds options for `tritok init`."""

    def __init__(self, folder, model, *init, openai=False, serve=(), **popen):
        """Without a model, `folder` has the repository `models` already. `serve` holds options for `tritok serve`."""
        if model:
            done = tritok("init", model, "-o", folder / "models", "--backend", "transformers", *init)
            assert done.returncode == 0, done.stderr
        self._slot = folder / "models/tensorrt_llm/1"
        shutil.copy(Path(__file__).with_name("scripted_engine.py"), self._slot / "model.py")
        super().__init__("--model-repository", folder / "models", *serve, openai=openai, **popen)
        self.say([])

    def __enter__(self):
        """Forgets the generation that `serve` runs at start."""
        super().__enter__()
        (self._slot / "seen.jsonl").write_text("")
        return self

    def say(self, ids, chunk=1, step=0.0, fail_after=None, after=()):
        """Sets the reply to every later request, and forgets earlier ones. The engine heeds only the length.

        `after` has pairs of ids: the end of a prompt, and the reply that such a prompt gets instead.
        """
        script = {"ids": list(map(int, ids)), "chunk": chunk, "step": step, "fail_after": fail_after}
        script["after"] = list(after)
        (self._slot / "script.json").write_text(json.dumps(script))
        (self._slot / "seen.jsonl").write_text("")

    def seen(self, count=1):
        """Waits until `count` requests have ended. Each has its inputs as lists, `sent` and `cancelled`."""

        def ended():
            lines = (self._slot / "seen.jsonl").read_text().split("\n")[:-1]
            return len(lines) >= count and [json.loads(line) for line in lines]

        return wait_for(ended)
