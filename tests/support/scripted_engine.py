"""The Triton model behind `Scripted`."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

HERE = Path(__file__).parent
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def chunk_of(ids):
    tensors = {"output_ids": [[ids]], "sequence_length": [[len(ids)]]}
    return pb_utils.InferenceResponse([pb_utils.Tensor(k, np.array(v, dtype=np.int32)) for k, v in tensors.items()])


class OneResponse:
    """Stands in for the sender of a model that is not decoupled."""

    def is_cancelled(self):
        return False

    def send(self, response, flags):
        self.response = response


class TritonPythonModel:
    def initialize(self, args):
        self.is_decoupled = json.loads(args["model_config"]).get("model_transaction_policy", {}).get("decoupled")

    def execute(self, requests):
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
            inputs["id"] = request.request_id()
            script = json.loads((HERE / "script.json").read_text())
            if self.is_decoupled:
                threading.Thread(target=self.reply, args=(request.get_response_sender(), inputs, script)).start()
            else:
                self.reply(sender := OneResponse(), inputs, script)
                responses.append(sender.response)
        return responses or None

    def reply(self, sender, inputs, script):
        [prompt] = inputs["input_ids"]
        ids = next((reply for end, reply in script["after"] if prompt[-len(end) :] == end), script["ids"])
        ids, size = ids[: inputs["request_output_len"][0]], script["chunk"]
        streaming = inputs.get("streaming", [False])[0]
        sent, cancelled, last = 0, False, None
        while sent < len(ids) and not (cancelled := sender.is_cancelled()):
            if sent == script["fail_after"]:
                last = pb_utils.InferenceResponse(error=pb_utils.TritonError("expected 2 dims, provided 1 dims"))
                break
            if streaming:
                sender.send(chunk_of(ids[sent : sent + size]))
            sent += size
            time.sleep(script["step"])
        with (HERE / "seen.jsonl").open("a") as seen:
            seen.write(json.dumps({**inputs, "sent": sent, "cancelled": cancelled}, default=bytes.decode) + "\n")
        sender.send(last or chunk_of([] if streaming else ids[:sent]), flags=FINAL)
