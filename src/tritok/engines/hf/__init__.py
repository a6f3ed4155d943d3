"""The `transformers` backend. It is imported only in the engine's process, since it needs torch."""
