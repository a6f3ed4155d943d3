"""Returns preprocessing's tensors and does no work. REQUEST_OUTPUT_LEN says how many ids to return."""

import numpy as np
import triton_python_backend_utils as pb_utils

IDS = np.zeros((1, 200_000), np.int32)
SPECIAL = {
    "BAD_WORDS_IDS": np.zeros((1, 2, 1), np.int32),
    "STOP_WORDS_IDS": np.zeros((1, 2, 1), np.int32),
    "EMBEDDING_BIAS": np.zeros((1, 0), np.float32),
}


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        length = pb_utils.get_input_tensor_by_name(request, "REQUEST_OUTPUT_LEN").as_numpy()[0, 0]
        arrays = {**SPECIAL, "INPUT_ID": IDS[:, :length]}
        names = request.requested_output_names()
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, arrays.get(name, IDS[:, :1])) for name in names])
