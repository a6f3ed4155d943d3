"""Versions, the installed runtime, engine folders, and the findings about them.

Standard library only: `scripts/check_versions.py` runs this on a bare Python.
"""
