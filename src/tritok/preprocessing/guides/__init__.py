"""Structured output: checks a request's guide, and writes the grammars for forced and strict calls."""
