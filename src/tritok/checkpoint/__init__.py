"""A folder -> tokenizer, special ids, template and limits.

Nothing is imported here, so that the version guard can use `files` on a bare Python.
"""
