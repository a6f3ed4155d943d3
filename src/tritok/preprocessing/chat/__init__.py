"""Turns a conversation into ids. `steps.py` has the list of steps that adapt it to the template."""
