"""`python dynamo_worker.py CHECKPOINT SECONDS`: the same stand-in, as a worker of Dynamo, in Dynamo's environment.

Unless SECONDS is empty, it works as `echo` at that pace, and Dynamo reads the calls in its replies.
"""

import asyncio
import sys
import time
from functools import partial

import uvloop
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime
from pace import STEP_SECONDS, reply_to


class Engine:
    def __init__(self):
        self._step = asyncio.Event()

    async def step_by_the_clock(self):
        due = time.monotonic()
        while True:
            due = max(due + STEP_SECONDS, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            self._step.set()
            self._step.clear()

    async def generate(self, request):
        reply = reply_to(request["token_ids"], request["stop_conditions"]["max_tokens"])
        for place, token in enumerate(reply, 1):
            if len(reply) > 1:
                await self._step.wait()
            if place < len(reply):
                yield {"token_ids": [token]}
            else:
                yield {"token_ids": [token], "finish_reason": "length"}


async def echo(step_seconds, request):
    *others, last = request["token_ids"][: request["stop_conditions"]["max_tokens"]]
    for token in others:
        await asyncio.sleep(step_seconds)
        yield {"token_ids": [token]}
    await asyncio.sleep(step_seconds)
    yield {"token_ids": [last], "finish_reason": "stop"}


async def serve(checkpoint, echo_step_seconds):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint, config = runtime.endpoint("dynamo.backend.generate"), ModelRuntimeConfig()
    if echo_step_seconds:
        config.tool_call_parser = "hermes"
    options = {"worker_type": WorkerType.Aggregated, "runtime_config": config}
    await register_model(ModelInput.Tokens, ModelType.Chat, endpoint, checkpoint, "model", **options)
    if echo_step_seconds:
        await endpoint.serve_endpoint(partial(echo, float(echo_step_seconds)))
    else:
        engine = Engine()
        await asyncio.gather(engine.step_by_the_clock(), endpoint.serve_endpoint(engine.generate))


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
