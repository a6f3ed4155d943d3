"""Writes a Triton model repository."""
