"""Finds what is wrong with a deployment: in its files, on a running server, or in a log."""
