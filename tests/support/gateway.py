"""Runs `tritok gateway` by itself, and talks to a gateway as OpenAI's clients do."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import openai
import requests
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.server import TRITOK, free_ports, wait_for


class Gateway:
    def __init__(self, port, key="none"):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)
        self.headers = {"Authorization": f"Bearer {key}"}

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=120)

    def post(self, path, **body):
        return requests.post(self.url + path, json=body, headers=self.headers, timeout=120)

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model="ensemble", messages=messages, **options)

    def streamed_chat(self, messages, **options):
        """The chunks, as the `openai` package joins them."""
        options = {"model": "ensemble", "stream_options": {"include_usage": True}, **options}
        state = ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(messages=messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def complete(self, prompt, **options):
        return self.client.completions.create(model="ensemble", prompt=prompt, **options)

    def events(self, path, **body):
        """A stream's events as they are on the wire, without the `[DONE]` that must end it."""
        response = self.post(path, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


@contextlib.contextmanager
def gateway_for(grpc_url, *options, key="none", preexec_fn=None, **environment):
    """It has a `process`, and `log()` gives what that has printed."""
    gateway = Gateway(*free_ports(1), key)
    command = [*TRITOK, "gateway", "--url", grpc_url, "--port", str(gateway.port), *options]
    with tempfile.NamedTemporaryFile() as log:
        gateway.log = Path(log.name).read_text
        gateway.process = process = subprocess.Popen(
            command, stderr=log, env=os.environ | environment, preexec_fn=preexec_fn
        )

        def listening():
            assert process.poll() is None
            with contextlib.suppress(requests.ConnectionError):
                return gateway.get("/health").status_code

        try:
            wait_for(listening, 60)
            yield gateway
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in gateway.log(), gateway.log()


@contextlib.contextmanager
def gateway_without(model, server):
    """A gateway that finds no checkpoint, as on another machine."""
    with contextlib.ExitStack() as stack:
        away = model.rename(model.with_name("away"))
        try:
            gateway = stack.enter_context(gateway_for(server.grpc_url))
        finally:
            away.rename(model)
        yield gateway


def summary(completion):
    """What must not depend on streaming."""
    choices = [
        (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in completion.choices
    ]
    return choices, (completion.usage.prompt_tokens, completion.usage.completion_tokens)
