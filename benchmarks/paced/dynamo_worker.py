"""`python dynamo_worker.py CHECKPOINT`: the same stand-in, as a worker of Dynamo. It runs in Dynamo's environment."""

import asyncio
import sys
import time

import uvloop
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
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


async def serve(checkpoint):
    engine = Engine()
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    await register_model(
        ModelInput.Tokens, ModelType.Chat, endpoint, checkpoint, "model", worker_type=WorkerType.Aggregated
    )
    await asyncio.gather(engine.step_by_the_clock(), endpoint.serve_endpoint(engine.generate))


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
