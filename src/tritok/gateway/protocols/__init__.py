"""Renames each API's request to the fields of `/generate`, and writes events in its shape. It repairs nothing."""
