"""Finds out whether xgrammar takes a guide, before TensorRT-LLM does so in the step that all requests share."""
