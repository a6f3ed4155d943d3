"""The gateway: OpenAI's HTTP API as a host of `serving`. It holds no prompt logic."""
