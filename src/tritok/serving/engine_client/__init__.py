"""Calls the model `tensorrt_llm` over Triton's gRPC port."""
