"""A stand-in that speaks only NVIDIA's tensor contract: one response for each token, as the C++ backend sends."""

import threading
import time

import numpy as np
import triton_python_backend_utils as pb_utils
from pace import STEP_SECONDS, reply_to

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class Running:
    def __init__(self, sender, reply):
        self.sender, self.left = sender, reply

    def send_next(self):
        """False after the last."""
        ids = np.array(self.left.pop(0), np.int32).reshape(1, 1, 1)
        tensors = [pb_utils.Tensor("output_ids", ids), pb_utils.Tensor("sequence_length", np.ones((1, 1), np.int32))]
        self.sender.send(pb_utils.InferenceResponse(tensors), flags=0 if self.left else FINAL)
        return bool(self.left)


class TritonPythonModel:
    def initialize(self, _):
        self._arrived = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._step_by_the_clock)
        self._thread.start()

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            sender = request.get_response_sender()
            if "stop" in inputs:
                # The benchmark lets every reply finish.
                sender.send(flags=FINAL)
                continue
            reply = reply_to(inputs["input_ids"][0].tolist(), inputs["request_output_len"].item())
            if len(reply) == 1:
                Running(sender, reply).send_next()
            else:
                self._arrived.append(Running(sender, reply))

    def finalize(self):
        self._closing.set()
        self._thread.join()

    def _step_by_the_clock(self):
        running, due = [], time.monotonic()
        while not self._closing.wait(max(due - time.monotonic(), 0)):
            while self._arrived:
                running.append(self._arrived.pop())
            running = [request for request in running if request.send_next()]
            due = max(due + STEP_SECONDS, time.monotonic())
