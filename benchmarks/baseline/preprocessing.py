"""Works as NVIDIA's preprocessing does: `AutoTokenizer.encode`, then all ten outputs, whatever was asked for."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils
from transformers import AutoTokenizer


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.input_names = [entry["name"] for entry in config["input"]]
        folder = config["parameters"]["tokenizer_dir"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.end_id, self.pad_id = self.tokenizer.eos_token_id, self.tokenizer.pad_token_id

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {name: pb_utils.get_input_tensor_by_name(request, name) for name in self.input_names}
        text = inputs["QUERY"].as_numpy()[0, 0].decode()
        ids = self.tokenizer.encode(text)
        outputs = {
            "INPUT_ID": [ids],
            "REQUEST_INPUT_LEN": [[len(ids)]],
            "DECODER_INPUT_ID": [[self.pad_id]],
            "REQUEST_DECODER_INPUT_LEN": [[1]],
            "BAD_WORDS_IDS": [[[], []]],
            "STOP_WORDS_IDS": [[[], []]],
            "REQUEST_OUTPUT_LEN": inputs["REQUEST_OUTPUT_LEN"].as_numpy(),
            "OUT_END_ID": [[self.end_id]],
            "OUT_PAD_ID": [[self.pad_id]],
        }
        tensors = [pb_utils.Tensor(name, np.array(value, dtype=np.int32)) for name, value in outputs.items()]
        return pb_utils.InferenceResponse([*tensors, pb_utils.Tensor("EMBEDDING_BIAS", np.empty((1, 0), np.float32))])
