"""Finds, starts and monitors a Triton server."""
