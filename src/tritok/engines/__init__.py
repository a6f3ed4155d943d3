"""What can fill the `tensorrt_llm` slot, and the guard on versions. Nothing is imported here."""
