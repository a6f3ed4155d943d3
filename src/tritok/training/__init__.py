"""Batches for fine-tuning and evaluation, from the server's own preprocessing."""
