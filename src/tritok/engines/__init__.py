"""What can fill the `tensorrt_llm` slot."""
