#!/usr/bin/env python3
"""Asks one question over HTTP with tritonclient: client_http.py [--url HOST:PORT] [QUESTION]."""

import argparse
import json

import numpy as np
import tritonclient.http as triton


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--url", default="127.0.0.1:8000")
    options = parser.parse_args()

    # Every input has the shape [batch, 1], and messages travel as JSON in a string.
    messages = json.dumps([{"role": "user", "content": options.question}])
    inputs = [
        triton.InferInput("messages", [1, 1], "BYTES").set_data_from_numpy(np.array([[messages]], dtype=object)),
        triton.InferInput("max_tokens", [1, 1], "INT32").set_data_from_numpy(np.array([[50]], dtype=np.int32)),
    ]
    with triton.InferenceServerClient(options.url, network_timeout=600) as client:
        # Triton refuses a plain infer on a model that can stream. Under --no-streaming, there is only `ensemble`.
        model = "ensemble_unary" if client.is_model_ready("ensemble_unary") else "ensemble"
        result = client.infer(model, inputs)
    print(result.as_numpy("text_output")[0].decode())


if __name__ == "__main__":
    main()
