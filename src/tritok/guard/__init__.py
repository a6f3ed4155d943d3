"""The guard: whether a runtime, an engine, a tokenizer and a repository fit together.

Standard library only: `scripts/check_versions.py` runs this on a bare Python.
"""
