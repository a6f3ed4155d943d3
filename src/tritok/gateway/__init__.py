"""The gateway: OpenAI's HTTP API in front of `ensemble`. It holds no prompt logic and loads no tokenizer."""
