"""Finds, starts and watches a Triton server."""
