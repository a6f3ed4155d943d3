"""Examines a running Triton over HTTP, for `tritok check --url`. Only reading a checkpoint needs more than the
standard library.
"""
