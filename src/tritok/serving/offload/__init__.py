"""Runs slow work in other processes, where it holds up no stream and can be ended at any moment."""
