"""Works as NVIDIA's postprocessing does: one `decode` a chunk, with no state."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils
from transformers import AutoTokenizer


class TritonPythonModel:
    def initialize(self, args):
        folder = json.loads(args["model_config"])["parameters"]["tokenizer_dir"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        ids = pb_utils.get_input_tensor_by_name(request, "TOKENS_BATCH").as_numpy()[0, 0]
        length = pb_utils.get_input_tensor_by_name(request, "SEQUENCE_LENGTH").as_numpy()[0, 0]
        text = self.tokenizer.decode(ids[:length], skip_special_tokens=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", np.array([text.encode()], dtype=object))])
