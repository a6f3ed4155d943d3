"""The backend around `tensorrt_llm.LLM`. Only `backend` imports TensorRT-LLM, and only when it starts."""
