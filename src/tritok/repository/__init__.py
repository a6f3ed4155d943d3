"""Reads and writes Triton model repositories."""
