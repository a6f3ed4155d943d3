#!/usr/bin/env python3
"""Streams one answer over gRPC with tritonclient: client_grpc_stream.py [--url HOST:PORT] [QUESTION]."""

import argparse
import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--url", default="127.0.0.1:8001")
    options = parser.parse_args()

    inputs = []
    for name, kind, value in (
        ("messages", "BYTES", json.dumps([{"role": "user", "content": options.question}])),
        ("max_tokens", "INT32", 50),
        ("stream", "BOOL", True),
    ):
        array = np.array([[value]], dtype=triton.triton_to_np_dtype(kind))
        inputs.append(triton.InferInput(name, [1, 1], kind).set_data_from_numpy(array))

    events: queue.SimpleQueue = queue.SimpleQueue()
    with triton.InferenceServerClient(options.url) as client:
        client.start_stream(lambda result, error: events.put((result, error)))
        client.async_stream_infer("ensemble", inputs)
        while True:
            result, error = events.get()
            if error:
                sys.exit(error.message())
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
            # Only the last event has a finish reason.
            if result.as_numpy("finish_reason") is not None:
                break
    print()


if __name__ == "__main__":
    main()
